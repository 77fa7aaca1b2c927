"""The search for each group's scale and offset, in torch. quantise.c gives the same bits.

Every step is one float32 operation that IEEE 754 defines, and every sum runs in input order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_TINY = 2.0**-60


@dataclass(frozen=True)
class Grid:
    """The levels that a group of weights is rounded to, and where the search tries to lay them."""

    bits: int
    group: int  # 16 or 32 inputs
    has_offsets: bool
    # For each try, by how many levels the least and the greatest weight lie beyond the grid's ends.
    # Without offsets the weight of most magnitude takes the low end, and the scale has a sign.
    margins: tuple[tuple[float, float], ...]

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1)

    @property
    def highest(self) -> int:
        return -self.lowest - 1


class TorchGroups:
    """Rows of float32 weights, seen as groups. `importance` weighs each input's squared error."""

    def __init__(self, weights: Tensor, importance: Tensor, grid: Grid) -> None:
        self._weights = weights.view(len(weights), -1, grid.group)
        self._importance = importance.view(-1, grid.group)
        self._grid = grid

    def fit(self) -> tuple[Tensor, Tensor]:
        """Gives the scales and offsets, each [rows, groups].

        Each try rounds the weights to levels, and fits a line to those by least squares. The
        line that explains the most of the weights, and so leaves the least error, is kept.
        """
        grid = self._grid
        x = self._weights.permute(2, 0, 1).contiguous()
        importance = self._importance.t().contiguous()[:, None]
        share = mean = shift = best_scale = best_total = torch.zeros_like(x[0])
        if grid.has_offsets:
            share = _sum(importance).reciprocal()
            mean = _sum(importance * x) * share
        x = x - mean
        low, high = x.amin(0), x.amax(0)
        reach = _inverse(high - low if grid.has_offsets else high.where(high > -low, low))
        best_gain = torch.where(reach == 0, torch.inf, 0.0)  # equal weights need no scale
        for below, above in torch.tensor(grid.margins):
            bottom = grid.lowest - below
            top = grid.highest + above
            slope = reach * (top - bottom if grid.has_offsets else bottom)
            if grid.has_offsets:
                shift = bottom - low * slope
            levels = self._nearest_levels((x * slope).add_(shift))
            weighted = importance * levels
            total = _sum(weighted)
            spread = _sum(levels.mul_(weighted)) - total * total * share
            products = _sum(weighted.mul_(x))
            scale = products / spread.clamp_min(_TINY)
            gain = scale * products
            is_better = gain > best_gain
            best_gain = gain.where(is_better, best_gain)
            best_scale = scale.where(is_better, best_scale)
            best_total = total.where(is_better, best_total)
        return best_scale, best_scale * best_total * share - mean

    def encode(self, scales: Tensor, offsets: Tensor) -> Tensor:
        """Gives the code nearest to each weight."""
        exact = (self._weights + offsets[..., None]) * _inverse(scales)[..., None]
        return self._nearest_levels(exact).sub_(self._grid.lowest).byte().flatten(1)

    def _nearest_levels(self, exact: Tensor) -> Tensor:
        return exact.clamp_(self._grid.lowest, self._grid.highest).round_()


def _inverse(x: Tensor) -> Tensor:
    return x.reciprocal().where(x.abs() > _TINY, 0)


def _sum(terms: Tensor) -> Tensor:
    """Adds in order, where the order of torch's own sum depends on the processor."""
    total = torch.zeros_like(terms[0])
    for term in terms:
        total += term
    return total
