"""Cuts a part out of a quantised matrix, with no weight's value changed."""

from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from specfleet_workers.engine.weights.quantised import Blocks, Factors, QuantisedMatrix

_SMALLEST_GROUP = 16  # that the kernels take


def cut_outputs(matrix: QuantisedMatrix, index: int, count: int) -> QuantisedMatrix:
    """Gives one of `count` equal parts of the outputs."""
    height = len(matrix) // count
    first = index * height
    return replace(
        matrix,
        shape=(height, matrix.shape[1]),
        read=lambda start, stop: matrix.read(first + start, first + stop),
    )


def cut_columns(matrix: QuantisedMatrix, index: int, count: int) -> QuantisedMatrix:
    """Gives one of `count` equal parts of the columns as they are stored, and so without an order.

    Where the cut goes through a group, the part has smaller groups, which repeat the scale.
    """
    width = matrix.shape[1] // count

    def read(start: int, stop: int) -> Blocks | Tensor:
        slab = matrix.read(start, stop)
        columns = slice(index * width, (index + 1) * width)
        return slab[:, columns] if isinstance(slab, Tensor) else _cut(slab, columns)

    return replace(matrix, shape=(len(matrix), width), read=read, order=None)


def smallest_cut(matrix: QuantisedMatrix) -> int:
    """Gives the number of columns of which a part has to have a multiple."""
    slab = matrix.read(0, 1)
    if isinstance(slab, Tensor) or slab.group >= matrix.shape[1]:
        return 1
    return gcd(slab.group, _SMALLEST_GROUP)


def _cut(slab: Blocks, columns: slice) -> Blocks:
    width = columns.stop - columns.start

    def narrowed(size: int) -> int:
        """Gives the most columns that never straddle the cut, or a run of `size`."""
        return width if size >= slab.codes.shape[1] else gcd(size, width)

    def pick(by_run: Tensor, size: int) -> Tensor:
        return by_run[:, torch.arange(columns.start, columns.stop, narrowed(size)) // size]

    def factors(whole: Factors) -> Factors:
        span = slab.group * whole.groups_a_span
        fine = None if whole.fine is None else pick(whole.fine, slab.group)
        return Factors(pick(whole.coarse, span), fine, narrowed(span) // narrowed(slab.group))

    return replace(
        slab,
        codes=slab.codes[:, columns].contiguous(),
        group=narrowed(slab.group),
        scales=factors(slab.scales),
        zeros=pick(slab.zeros, slab.group) if isinstance(slab.zeros, Tensor) else slab.zeros,
        offsets=slab.offsets and factors(slab.offsets),
    )
