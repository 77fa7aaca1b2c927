"""Passes of a few fixed widths, which a GPU replays as graphs without any Python between kernels.

A tier's width counts the rows of the whole pass, however they fall to requests, trees, forced text
and prompts. So draft steps, verify passes and grafting rounds all take the narrowest that fits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from specfleet_workers.engine.backends.cuda.layout import Layout
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.batch import Batch
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.transfer import upload

Forward = Callable[[], Tensor]

# Below this, a GPU's pass costs the same at any width.
_SECOND_WIDTH = 8


def tier_widths(most: int) -> list[int]:
    doubling = (_SECOND_WIDTH << step for step in range(most.bit_length()))
    return [width for width in (1, *doubling) if width < most] + [most]


@dataclass(frozen=True)
class Tier:
    layout: Layout
    numbers: Tensor  # the static input
    forward: Forward

    def __call__(self, batch: Batch) -> Tensor:
        _fill(self.numbers, self.layout, batch)
        # A copy, because tiers share their memory, and the next pass would write over a view.
        return self.forward()[: len(batch.logit_rows)].to(torch.float32, copy=True)


class TieredDecoder:
    def __init__(
        self,
        paged: PagedDecoder,
        cache: KVCache,
        windows: list[int | None],
        max_context: int,
        widths: list[int],
        capture: Callable[[Forward], Forward],
    ) -> None:
        self._wider = paged
        layouts = [paged.attention.layout(width, width) for width in widths]
        size = layouts[-1].max_size(max_context)
        numbers = torch.zeros(size, dtype=torch.long, device=cache.device)
        self.tiers: list[Tier] = []
        for layout in reversed(layouts):  # the others then fit in the memory of the widest
            _fill(numbers, layout, Batch(cache, windows))  # all padding, which harms no KV
            arguments = paged.attention.reading(numbers, layout, windows, layout.max_programs)
            forward = capture(partial(paged.model.forward, *arguments))
            self.tiers.insert(0, Tier(layout, numbers, forward))

    def __call__(self, batch: Batch) -> Tensor:
        for tier in self.tiers:
            if len(batch.tokens) <= tier.layout.width:
                return tier(batch)
        return self._wider(batch)


def _fill(numbers: Tensor, layout: Layout, batch: Batch) -> None:
    host = layout.write(batch)
    numbers[: len(host)].copy_(upload(host, numbers.device))
