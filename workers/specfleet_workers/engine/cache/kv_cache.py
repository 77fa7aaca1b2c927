"""One pool of keys and values, allocated once, and the states of recurrent layers beside it."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from specfleet_common.model.layer_states import LayerState, PagedState, RecurrentState
from specfleet_workers.engine.cache.pages import PAGE_SIZE, Pages
from specfleet_workers.engine.cache.states import States
from specfleet_workers.engine.transfer import upload

Moves = tuple[list[int], list[int]]  # slots: the sources, and their destinations


@dataclass(frozen=True)
class KVShape:
    """The state that each layer declares, and how the backend wants it stored."""

    layers: list[LayerState]
    dtype: torch.dtype
    transposed_keys: bool  # a page's keys lie as [dim, slots], as the native decoder reads them
    head_width: int = 0  # the numbers that a drafting head keeps of a token

    @cached_property
    def paged(self) -> dict[int, PagedState]:
        return {n: state for n, state in enumerate(self.layers) if isinstance(state, PagedState)}

    @cached_property
    def recurrent(self) -> list[RecurrentState]:
        return [state for state in self.layers if isinstance(state, RecurrentState)]

    @property
    def bytes_per_token(self) -> int:
        storing = (state for state in self.paged.values() if state.source is None)
        numbers = 2 * sum(math.prod(state.slot_shape) for state in storing) + self.head_width
        return numbers * self.dtype.itemsize

    @property
    def bytes_per_state(self) -> int:
        """What the recurrent layers keep of one sequence, at the end of a page."""
        numbers = sum(state.size + PAGE_SIZE * state.num_inputs for state in self.recurrent)
        return numbers * torch.float32.itemsize


class _PagedLines(NamedTuple):
    """Memory that moves with the slots. A line is one head's keys or values, in all the pages."""

    pool: Tensor  # [lines * pages, places, dim]
    firsts: Tensor  # [lines, 1]: each line's first page


class KVCache:
    """The keys and values of all layers and sequences, by slot. `pages` says whose a slot is."""

    def __init__(
        self, shape: KVShape, pages: Pages, device: torch.device, states: States | None = None
    ) -> None:
        self.shape = shape
        self.pages = pages
        self.states = states  # if it has recurrent layers
        self.device = device
        self.capacity = len(pages) * PAGE_SIZE
        # One more page, which nobody is lent, takes what the rows that pad a pass write.
        self.num_slots = self.capacity + PAGE_SIZE
        self.pools: dict[int, tuple[Tensor, Tensor]] = {}  # by layer, each [kv heads, slots, dim]
        self._by_page: list[_PagedLines] = []
        self._moves: dict[int, int] = {}  # from a destination to its source
        alike: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for layer, state in shape.paged.items():
            if state.source is None:
                alike[state.slot_shape].append(layer)
        for slot_shape, layers in alike.items():
            self._allocate(layers, *slot_shape)
        for layer, state in shape.paged.items():
            if state.source is not None:
                self.pools[layer] = self.pools[state.source]
        size = self.num_slots, shape.head_width
        self.head_slots = torch.empty(size, dtype=shape.dtype, device=device)
        if shape.head_width:
            self._add_lines(self.head_slots.view(-1, PAGE_SIZE, shape.head_width))

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the rows' keys and values unless another layer has, and gives the two pools.

        A caller that has stored them itself passes the pools.
        """
        keys, values = self.pools[layer]
        if self.shape.paged[layer].source is not None or key is keys:
            return keys, values
        key, value = map(self._narrowed, (key, value))
        return keys.index_copy_(1, slots, key), values.index_copy_(1, slots, value)

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies the keys and values of some slots, each as [kv heads, slots, dim]."""
        keys, values = self.pools[layer]
        if not self.shape.transposed_keys:
            return keys[:, slots], values[:, slots]
        by_page = keys.view(len(keys), -1, keys.shape[2], PAGE_SIZE).mT
        return by_page[:, slots // PAGE_SIZE, slots % PAGE_SIZE], values[:, slots]

    def write_head(self, slots: Tensor, column: int, numbers: Tensor) -> None:
        """Stores a row of a head's numbers in each slot, from `column` on."""
        self.head_slots[slots, column : column + numbers.shape[1]] = self._narrowed(numbers)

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
            # Lines go by index, not by slice: a GPU would take a launch for each 2 GB of the slice.
            indexed = [(pool, pages[:, None] + firsts) for pool, firsts in self._by_page]
            # All are read first: without memory for that, nothing has moved.
            moved = [pool[at[0], places[0]] for pool, at in indexed]
            for (pool, at), contents in zip(indexed, moved, strict=True):
                pool[at[1], places[1]] = contents
            self._moves = {}
        return moves

    def _narrowed(self, x: Tensor) -> Tensor:
        if x.dtype == self.shape.dtype:
            return x
        largest = torch.finfo(self.shape.dtype).max
        return x.float().clamp(-largest, largest).to(self.shape.dtype)

    def _allocate(self, layers: list[int], num_kv_heads: int, dim: int) -> None:
        # On a CPU, memory is taken only as slots are first written.
        size = (2, len(layers), num_kv_heads, self.num_slots, dim)
        keys, values = both = torch.empty(size, dtype=self.shape.dtype, device=self.device)
        self.pools.update(zip(layers, zip(keys, values, strict=True), strict=True))
        if self.shape.transposed_keys:
            self._add_lines(keys.view(-1, dim, PAGE_SIZE).mT)
        self._add_lines((values if self.shape.transposed_keys else both).view(-1, PAGE_SIZE, dim))

    def _add_lines(self, pool: Tensor) -> None:
        firsts = torch.arange(0, len(pool), len(self.pages) + 1, device=self.device)
        self._by_page.append(_PagedLines(pool, firsts[:, None]))
