"""One pool of keys and values, allocated once and lent out in pages."""

from dataclasses import dataclass
from itertools import groupby

import torch

PAGE_SIZE = 16
# Free pages left behind a neighbour, so that both can grow and stay in one run.
_GAP = 16
_FREE = b"\0"


@dataclass(frozen=True)
class KVShape:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * self.dtype.itemsize


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def slot_of(pages: list[int], index: int) -> int:
    return pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE


def runs_of(pages: list[int], num_tokens: int) -> list[slice]:
    """The slots of a sequence's first `num_tokens`, as few unbroken runs."""
    runs = []
    for _, group in groupby(enumerate(pages[: pages_for(num_tokens)]), lambda p: p[1] - p[0]):
        run = list(group)
        start = run[0][1] * PAGE_SIZE
        length = min(len(run) * PAGE_SIZE, num_tokens - run[0][0] * PAGE_SIZE)
        runs.append(slice(start, start + length))
    return runs


class KVCache:
    def __init__(self, shape: KVShape, num_pages: int, device: torch.device) -> None:
        # On a CPU, memory is taken only as slots are first written.
        self._pool = torch.empty(
            (shape.num_layers, 2, shape.num_kv_heads, num_pages * PAGE_SIZE, shape.head_dim),
            dtype=shape.dtype,
            device=device,
        )
        self.layers = [(layer[0], layer[1]) for layer in self._pool]  # [kv heads, slots, dim]
        self._pages = bytearray(num_pages)

    @property
    def capacity(self) -> int:
        return len(self._pages) * PAGE_SIZE

    @property
    def num_free_pages(self) -> int:
        return self._pages.count(_FREE)

    def grow(self, pages: list[int], num_tokens: int) -> bool:
        """Extends `pages` to hold `num_tokens`, or changes nothing and returns False."""
        wanted = pages_for(num_tokens)
        if wanted - len(pages) > self.num_free_pages:
            return False
        while len(pages) < wanted:
            page = pages[-1] + 1 if pages else len(self._pages)
            if self._pages[page : page + 1] != _FREE:
                page = self._start_of_run(wanted - len(pages))
            self._pages[page] = 1
            pages.append(page)
        return True

    def free(self, pages: list[int]) -> None:
        while pages:
            self._pages[pages.pop()] = 0

    def move(self, sources: list[int], destinations: list[int]) -> None:
        if sources != destinations:
            self._pool[:, :, :, destinations] = self._pool[:, :, :, sources]

    def _start_of_run(self, num_pages: int) -> int:
        roomy = self._pages.find(_FREE * (_GAP + num_pages + _GAP))
        if roomy >= 0:
            return roomy + _GAP if roomy else 0
        tight = self._pages.find(_FREE * num_pages)
        return tight if tight >= 0 else self._pages.find(_FREE)
