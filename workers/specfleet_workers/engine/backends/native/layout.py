"""Chooses the native format for a matrix, and lays out its panels. See matrix.h."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_workers.engine.weights.quantised import Blocks, Weight, slab_bounds

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
_CODES4, _CODES5, _CODES6, _CODES8, _TABLE4 = range(len(FLOAT_TYPES), len(FLOAT_TYPES) + 5)
# By the bits of a code: its format, and the bits that it takes there.
_CODE_FORMATS = dict.fromkeys((2, 3, 4), (_CODES4, 4))
_CODE_FORMATS |= {5: (_CODES5, 5), 6: (_CODES6, 6), 8: (_CODES8, 8)}

_BLOCK = 32
_HALF_BLOCK = 16
_WHOLE_ROW = 24  # a shift that takes every group to the first entry


@dataclass(frozen=True)
class Column:
    """Numbers that a matrix has for its groups of inputs, such as their scales."""

    dtype: torch.dtype
    shift: int  # an entry serves 2 ** shift of the kernel's groups
    repeats: int  # entries for each of the file's numbers
    length: int


@dataclass(frozen=True)
class Layout:
    """How the kernels hold a matrix. Matrices of equal layout can be joined."""

    format: int
    weight_bytes: int  # of one output
    columns: tuple[tuple[str, Column], ...] = ()  # by their names in matrix.h
    group: int = 0
    zero: int = 0
    table: tuple[int, ...] = ()

    def arrange(self, slab: Blocks | Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Gives a slab's weights and columns as the kernels take them."""
        if isinstance(slab, Tensor) or not self.columns:
            weights = slab if isinstance(slab, Tensor) else slab.dense()
            return weights.to(FLOAT_TYPES[self.format]).contiguous(), {}
        found = _numbers_of(slab)
        columns = {}
        for name, column in self.columns:
            numbers = found[name][0].to(column.dtype)
            if column.repeats > 1:
                numbers = numbers.repeat_interleave(column.repeats, 1)
            columns[name] = numbers[:, : column.length].contiguous()
        return slab.codes.contiguous(), columns


def layout_of(weight: Weight) -> Layout:
    """Gives the smallest layout that changes no weight."""
    inputs = weight.shape[1]
    if isinstance(weight, Tensor):
        return _float_layout(_narrowest_type(weight), inputs)
    slab = weight.read(0, 1)  # every slab has the same bits, groups and dtypes
    if isinstance(slab, Tensor):
        return _float_layout(slab.dtype, inputs)
    if slab.group % _HALF_BLOCK and slab.group < inputs:
        return _float_layout(torch.float32, inputs)
    if slab.codes.dtype != torch.uint8:
        columns = _columns(slab, _HALF_BLOCK, inputs, torch.float32)
        return Layout(FLOAT_TYPES.index(slab.codes.dtype), inputs, columns)

    format, bits = (_TABLE4, 4) if slab.table else _CODE_FORMATS[slab.bits]
    # The sum of a whole block of six bits would not fit the 16 bits that AVX2 adds in.
    is_halved = format == _CODES6 or (slab.group % _BLOCK and slab.group < inputs)
    group = _HALF_BLOCK if is_halved else _BLOCK
    zero = 0 if isinstance(slab.zeros, Tensor) else slab.zeros
    if format not in (_CODES8, _TABLE4):  # which unfold to their levels, not their codes
        zero += 2 ** (slab.bits - 1)
    padded = inputs + -inputs % _BLOCK
    columns = _columns(slab, group, padded)
    return Layout(format, padded * bits // 8, columns, group, zero, slab.table or ())


def _float_layout(dtype: torch.dtype, inputs: int) -> Layout:
    return Layout(FLOAT_TYPES.index(dtype), inputs * dtype.itemsize)


def _narrowest_type(weight: Tensor) -> torch.dtype:
    if weight.dtype in (torch.bfloat16, torch.float16):
        return weight.dtype
    slabs = [weight[start:stop] for start, stop in slab_bounds(weight.shape)]
    for dtype in (torch.bfloat16, torch.float16):
        if all(slab.eq(slab.to(dtype)).all() for slab in slabs):
            return dtype
    return torch.float32


def _columns(
    slab: Blocks, group: int, inputs: int, dtype: torch.dtype | None = None
) -> tuple[tuple[str, Column], ...]:
    """Fits a slab's numbers to kernels that work in groups of `group` inputs."""
    columns = []
    for name, (numbers, span) in _numbers_of(slab).items():
        ratio = -(-span // group)
        if name.startswith("fine"):
            shift, repeats = 0, ratio
        elif numbers.shape[1] == 1:
            shift, repeats = _WHOLE_ROW, 1
        else:
            shift = (ratio & -ratio).bit_length() - 1
            repeats = ratio >> shift
        length = ((inputs - 1) // group >> shift) + 1
        columns.append((name, Column(dtype or numbers.dtype, shift, repeats, length)))
    return tuple(columns)


def _numbers_of(slab: Blocks) -> dict[str, tuple[Tensor, int]]:
    """Gives each column's numbers, and the inputs that one of them serves."""
    if slab.codes.dtype != torch.uint8:
        return {"scales": (slab.scales.values(), slab.group)}
    found = {"zeros": (slab.zeros, slab.group)} if isinstance(slab.zeros, Tensor) else {}
    for name, factors in (("scales", slab.scales), ("offsets", slab.offsets)):
        if factors:
            found[name] = factors.coarse, slab.group * factors.groups_a_span
            if factors.fine is not None:
                found[f"fine_{name}"] = factors.fine, slab.group
    return found
