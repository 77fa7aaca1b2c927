"""One pool of keys and values, allocated once."""

from dataclasses import dataclass

import torch

from workers.engine.pages import PAGE_SIZE, Pages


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
        self.pages, self.capacity = pages, len(pages) * PAGE_SIZE
        # On a CPU, memory is taken only as slots are first written.
        size = (2, shape.num_layers, shape.num_kv_heads, self.capacity, shape.head_dim)
        keys, values = torch.empty(size, dtype=shape.dtype, device=device)
        self.layers = list(zip(keys, values, strict=True))  # each [kv heads, slots, dim]
        by_page = (-1, len(pages), PAGE_SIZE, shape.head_dim)
        turned = keys.view(-1, len(pages), shape.head_dim, PAGE_SIZE).mT
        self._by_page = turned if shape.turns_keys else keys.view(by_page), values.view(by_page)

    def move(self, sources: list[int], destinations: list[int]) -> None:
        moves = [pair for pair in zip(sources, destinations, strict=True) if pair[0] != pair[1]]
        if moves:
            slots = torch.tensor(moves, device=self._by_page[0].device).T
            pages, places = slots // PAGE_SIZE, slots % PAGE_SIZE
            for pool in self._by_page:
                pool[:, pages[1], places[1]] = pool[:, pages[0], places[0]]
