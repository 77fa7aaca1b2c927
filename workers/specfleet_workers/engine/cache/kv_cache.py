"""One pool of keys and values, allocated once."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_common.model.families import PagedState
from specfleet_workers.engine.cache.pages import PAGE_SIZE, Pages
from specfleet_workers.engine.transfer import upload

Moves = tuple[list[int], list[int]]  # slots: the sources, and their destinations


@dataclass(frozen=True)
class KVShape:
    """The state that each layer declares, and how the backend wants it stored."""

    layers: list[PagedState]
    dtype: torch.dtype
    transposed_keys: bool  # a page's keys lie as [dim, slots], as the native decoder reads them

    @property
    def slot_shape(self) -> tuple[int, int]:
        """One token's keys in one layer: [kv heads, dim]. Only their windows may differ."""
        (shape,) = {(layer.num_kv_heads, layer.head_dim) for layer in self.layers}
        return shape

    @property
    def bytes_per_token(self) -> int:
        return 2 * len(self.layers) * math.prod(self.slot_shape) * self.dtype.itemsize


class KVCache:
    """The keys and values of all layers and sequences, by slot. `pages` says whose a slot is."""

    def __init__(self, shape: KVShape, pages: Pages, device: torch.device) -> None:
        self.shape = shape
        self.pages = pages
        self.device = device
        self.capacity = len(pages) * PAGE_SIZE
        # One more page, which nobody is lent, takes what the rows that pad a pass write.
        self.num_slots = self.capacity + PAGE_SIZE
        num_kv_heads, dim = shape.slot_shape
        # On a CPU, memory is taken only as slots are first written.
        size = (2, len(shape.layers), num_kv_heads, self.num_slots, dim)
        keys, values = torch.empty(size, dtype=shape.dtype, device=device)
        self.pools = list(zip(keys, values, strict=True))  # by layer, each [kv heads, slots, dim]
        by_page = (-1, len(pages) + 1, PAGE_SIZE, dim)
        transposed = keys.view(-1, len(pages) + 1, dim, PAGE_SIZE).mT
        key_pages = transposed if shape.transposed_keys else keys.view(by_page)
        self._by_page = key_pages, values.view(by_page)
        self._moves: dict[int, int] = {}  # from a destination to its source

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the rows' keys and values, and gives the layer's two pools."""
        keys, values = self.pools[layer]
        return keys.index_copy_(1, slots, key), values.index_copy_(1, slots, value)

    def move(self, sources: list[int], destinations: list[int]) -> None:
        """Queues a move of KV between slots. `settle` makes those of all requests in one copy."""
        pairs = zip(sources, destinations, strict=True)
        self._moves |= {to: self._moves.get(slot, slot) for slot, to in pairs if slot != to}

    def settle(self) -> Moves:
        """Makes the queued moves, and gives them. It must come before every pass."""
        moves = list(self._moves.values()), list(self._moves)
        if self._moves:
            slots = upload(moves, self.device)
            pages, places = slots // PAGE_SIZE, slots % PAGE_SIZE
            # Both are read first: without memory for that, nothing has moved.
            moved = [pool[:, pages[0], places[0]] for pool in self._by_page]
            for pool, contents in zip(self._by_page, moved, strict=True):
                pool[:, pages[1], places[1]] = contents
            self._moves = {}
        return moves
