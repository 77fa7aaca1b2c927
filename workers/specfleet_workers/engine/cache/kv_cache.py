"""One pool of keys and values, allocated once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_workers.engine.cache.pages import PAGE_SIZE, Pages
from specfleet_workers.engine.transfer import upload

Moves = tuple[list[int], list[int]]  # slots: the sources, and their destinations


@dataclass(frozen=True)
class KVShape:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    turns_keys: bool  # a page's keys lie as [dim, slots], as the native decoder reads them

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * self.dtype.itemsize


class KVCache:
    def __init__(self, shape: KVShape, pages: Pages, device: torch.device) -> None:
        self.shape, self.pages, self.device = shape, pages, device
        self.capacity = len(pages) * PAGE_SIZE
        # One more page, which nobody is lent, takes what the rows that pad a pass write.
        self.spare_slot, self.num_slots = self.capacity, self.capacity + PAGE_SIZE
        # On a CPU, memory is taken only as slots are first written.
        size = (2, shape.num_layers, shape.num_kv_heads, self.num_slots, shape.head_dim)
        keys, values = torch.empty(size, dtype=shape.dtype, device=device)
        self.layers = list(zip(keys, values, strict=True))  # each [kv heads, slots, dim]
        by_page = (-1, len(pages) + 1, PAGE_SIZE, shape.head_dim)
        turned = keys.view(-1, len(pages) + 1, shape.head_dim, PAGE_SIZE).mT
        self._by_page = turned if shape.turns_keys else keys.view(by_page), values.view(by_page)
        self._moves: dict[int, int] = {}  # from a destination to its source

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Gives all of the layer's keys and values."""
        keys, values = self.layers[layer]
        return keys.index_copy_(1, slots, key), values.index_copy_(1, slots, value)

    def move(self, sources: list[int], destinations: list[int]) -> None:
        """Takes effect at `settle`, so that the moves of all requests are one copy."""
        pairs = zip(sources, destinations, strict=True)
        self._moves |= {to: self._moves.get(slot, slot) for slot, to in pairs if slot != to}

    def settle(self) -> Moves:
        """Comes before every pass. Gives the moves that it made."""
        moves = list(self._moves.values()), list(self._moves)
        if self._moves:
            slots = upload(moves, self.device)
            pages, places = slots // PAGE_SIZE, slots % PAGE_SIZE
            # Both are read first: without memory for that, nothing has moved.
            moved = [pool[:, pages[0], places[0]] for pool in self._by_page]
            for pool, own in zip(self._by_page, moved, strict=True):
                pool[:, pages[1], places[1]] = own
            self._moves = {}
        return moves
