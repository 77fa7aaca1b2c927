"""Adds an adapter's product to a matrix, with the same bits on every machine."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from specfleet_workers.engine.weights.quantised import DeferredMatrix

_FLOAT64_BITS = 53


@dataclass(frozen=True)
class Update:
    """What an adapter adds to a matrix, [outputs, inputs]: `scale * left @ right`."""

    left: Tensor  # [outputs, rank]
    right: Tensor  # [rank, inputs]
    scale: float
    lengths: Tensor | None = None  # with DoRA, that of each output's row afterwards

    def merge(self, weight: Tensor) -> DeferredMatrix:
        """Gives the sum in float32. Nothing is read yet."""
        right = cache(lambda: _for_exact_sums(self.right.T).T)

        def read(start: int, stop: int) -> Tensor:
            rows = (_for_exact_sums(self.left[start:stop]) @ right()).mul_(self.scale)
            rows += weight[start:stop]
            if self.lengths is not None:
                lengths = _for_exact_sums(rows).square_().sum(1).sqrt_()
                rows *= (self.lengths[start:stop] / lengths.clamp_min(1e-30))[:, None]
            return rows.float()

        outputs, inputs = weight.shape
        return DeferredMatrix((outputs, inputs), "merged", read)


def _for_exact_sums(rows: Tensor) -> Tensor:
    """Rounds each row to so few bits that float64 holds the dot product of any two exactly.

    The order of the sum, which varies with the processor and the threads, then changes nothing.
    At rank 16, a row keeps 24 bits below its largest value.
    """
    bits = (_FLOAT64_BITS - (rows.shape[1] - 1).bit_length()) // 2
    rows = rows.double()
    peaks = rows.abs().amax(1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    steps: Tensor = peaks / peaks.frexp().mantissa / 2**bits  # powers of two
    return (rows / steps).round_().mul_(steps)
