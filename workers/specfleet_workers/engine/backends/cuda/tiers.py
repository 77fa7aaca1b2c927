"""Passes of a few fixed widths, which a GPU replays as graphs without any Python between kernels.

A tier's width counts the rows of the whole pass, however they fall to requests, trees, forced text
and prefill. So draft steps, verify passes and grafting rounds all take the narrowest that fits.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from specfleet_workers.engine.backends.cuda.graphs import Capture, Forward
from specfleet_workers.engine.backends.cuda.layout import BatchLayout
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.batch import Batch
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.transfer import upload

# Below this, a GPU's pass costs the same at any width.
_SECOND_WIDTH = 8


def tier_widths(most: int) -> list[int]:
    doubling = (_SECOND_WIDTH << step for step in range(most.bit_length()))
    return [width for width in (1, *doubling) if width < most] + [most]


@dataclass(frozen=True)
class Tier:
    """A `Decoder` for batches up to one width, which it pads to that width."""

    layout: BatchLayout
    numbers: Tensor  # the static input
    forward: Forward
    tapped: list[Tensor]  # its static outputs besides the logits
    run: Forward  # the pass that `forward` replays, for another graph to take in

    def fill(self, batch: Batch) -> None:
        _fill(self.numbers, self.layout, batch)

    def __call__(self, batch: Batch) -> Tensor:
        self.fill(batch)
        # A copy, because tiers share their memory, and the next pass would write over a view.
        logits = self.forward()[: len(batch.logit_rows)].to(torch.float32, copy=True)
        batch.keep_hidden(self.tapped)
        return logits


class TieredDecoder:
    """A `Decoder` that takes the narrowest tier that fits a batch, or else runs it unpadded.

    Its tiers share one pool of memory, so none is ever replaced. After a fault, make another.
    """

    def __init__(self, base: Engine, paged: PagedDecoder, widest: int, capture: Capture) -> None:
        self._unpadded = paged
        self._cache = base.cache
        self._capture = capture
        size = paged.layout(widest, widest).max_size(base.max_context)
        self._numbers = torch.zeros(size, dtype=torch.long, device=base.device)
        self.tiers: list[Tier] = []

    def add_narrower(self, width: int) -> None:
        """Captures one more tier, which fits in the memory of those before it."""
        paged, numbers = self._unpadded, self._numbers
        layout = paged.layout(width, width)
        _fill(numbers, layout, Batch(self._cache))  # all padding, which harms no KV
        tensors, attend = paged.arguments(self._cache, numbers, layout, layout.max_programs)
        run = partial(paged.model, tensors, attend)
        self.tiers.insert(0, Tier(layout, numbers, self._capture(run), tensors.tapped, run))

    def __call__(self, batch: Batch) -> Tensor:
        fitting = (tier for tier in self.tiers if len(batch.tokens) <= tier.layout.width)
        return next(fitting, self._unpadded)(batch)


def _fill(numbers: Tensor, layout: BatchLayout, batch: Batch) -> None:
    host = layout.write(batch)
    numbers[: len(host)].copy_(upload(host, numbers.device))
