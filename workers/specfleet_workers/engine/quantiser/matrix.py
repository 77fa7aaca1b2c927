"""Wraps a dense matrix as a quantised one, whose slabs are quantised as they are read."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from specfleet_workers.engine.backends.native.library import has_library
from specfleet_workers.engine.quantiser.groups import Grid, TorchGroups
from specfleet_workers.engine.quantiser.importance import input_importance
from specfleet_workers.engine.quantiser.native import NativeGroups
from specfleet_workers.engine.weights.quantised import Blocks, DenseMatrix, Factors, QuantisedMatrix

# On SmolLM2, nine times as many tries leave only 4% less error in the outputs.
_MARGINS = (-0.2, 0.3)
_BOTH_ENDS = tuple((below, above) for below in _MARGINS for above in _MARGINS)
_ONE_END = tuple((below, 0.0) for below in (0.0, -0.5, -1.0, -1.5))
GRIDS = {
    4: Grid(4, 32, has_offsets=True, margins=_BOTH_ENDS),
    5: Grid(5, 32, has_offsets=True, margins=_BOTH_ENDS),
    6: Grid(6, 16, has_offsets=False, margins=_ONE_END),
    8: Grid(8, 32, has_offsets=False, margins=_ONE_END),
}

_SPAN = 256  # inputs that share a coarse factor
_SMALLEST = 2.0**-24  # of float16


def can_quantise(weight: DenseMatrix) -> bool:
    return weight.shape[1] % 32 == 0


def quantise(
    weight: DenseMatrix, bits: int, gains: Tensor | None = None, name: str = "a matrix"
) -> QuantisedMatrix:
    """Gives `weight`, [outputs, inputs], in 4, 5, 6 or 8 bits. Nothing is read yet.

    `gains` is a guess at each input's importance, beyond what the weights themselves show.
    """
    outputs, inputs = weight.shape
    if not can_quantise(weight):
        raise ValueError(f"{name} has {inputs} inputs, which is no multiple of 32")
    importance = cache(partial(input_importance, weight, gains, name))

    def read(start: int, stop: int) -> Blocks:
        return _quantise_slab(weight[start:stop].float().contiguous(), importance(), GRIDS[bits])

    return QuantisedMatrix((outputs, inputs), f"int{bits}", read)


def _quantise_slab(slab: Tensor, importance: Tensor, grid: Grid) -> Blocks:
    groups = (NativeGroups if has_library() else TorchGroups)(slab, importance, grid)
    exact_scales, exact_offsets = groups.fit()
    # An int8 factor is too rough for levels of 8 bits.
    scales = Factors(exact_scales.half()) if grid.bits == 8 else _two_levels(exact_scales, grid)
    offsets = _two_levels(exact_offsets, grid) if grid.has_offsets else None
    codes = groups.encode(scales.values(), offsets.values() if offsets else exact_offsets)
    return Blocks(codes, grid.bits, grid.group, scales, offsets=offsets)


def _two_levels(values: Tensor, grid: Grid) -> Factors:
    """Rounds each group's number to an int8, times a float16 for its span."""
    groups_a_span = _SPAN // grid.group
    rows, groups = values.shape
    spans = pad(values, (0, -groups % groups_a_span)).view(rows, -1, groups_a_span)
    coarse = (spans.abs().amax(2) * (1 / 127) + _SMALLEST).half()
    fine = (spans / coarse[..., None]).round_().to(torch.int8)
    return Factors(coarse, fine.flatten(1)[:, :groups].contiguous(), groups_a_span)
