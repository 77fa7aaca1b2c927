"""Keeps a matrix on a device about as small as in its file, and widens any of its outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from specfleet_workers.engine.weights.quantised import Blocks, Factors, Weight, slab_bounds

Outputs = slice | Tensor


class StoredDense:
    """Weights that are not quantised, in the working dtype unless their own is narrower."""

    def __init__(self, weights: Tensor, dtype: torch.dtype) -> None:
        self.weights = weights
        self._dtype = dtype

    def widen(self, outputs: Outputs) -> Tensor:
        return self.weights[outputs].to(self._dtype)


class StoredBlocks:
    """A whole matrix's `Blocks`, whose codes `_compact` has made."""

    def __init__(self, blocks: Blocks, inputs: int, dtype: torch.dtype) -> None:
        self.blocks = replace(blocks, zeros=0)  # they are in the shifts
        self._inputs = inputs
        self._dtype = dtype
        self._group = min(blocks.group, inputs)
        self._groups = -(-inputs // self._group)
        device = blocks.codes.device
        self._table = None
        if blocks.table:
            self._table = torch.tensor(blocks.table, dtype=torch.float32, device=device)
        elif blocks.codes.dtype == torch.float8_e4m3fn and device.type == "cpu":
            # torch's own conversion takes five times as long.
            self._table = torch.arange(256).byte().view(torch.float8_e4m3fn).float()
        self._shifts = _shifts(blocks)

    def widen(self, outputs: Outputs) -> Tensor:
        """Gives the values of `Blocks.dense`, rounded once to the working dtype."""
        levels = self._levels(outputs).view(-1, self._groups, self._group)
        shifts = None if self._shifts is None else self._shifts[outputs]
        scales = _values(self.blocks.scales, outputs)
        offsets = _values(self.blocks.offsets, outputs) if self.blocks.offsets else None
        if self._dtype == torch.float32:  # in place, which stays in a processor's cache
            weights = levels.float() if shifts is None else levels.float().sub_(shifts.float())
            weights = (
                weights.mul_(scales) if offsets is None else weights.mul_(scales).sub_(offsets)
            )
        else:  # a GPU widens, scales and narrows in one pass, with no float32 in its memory
            levels = levels if shifts is None else levels - shifts.short()
            weights = torch.empty_like(levels, dtype=self._dtype)
            if offsets is None:
                torch.mul(levels, scales, out=weights)
            else:
                torch.addcmul(-offsets, levels, scales, out=weights)
        return weights.flatten(1).narrow(1, 0, self._inputs)

    def _codes(self, outputs: Outputs) -> Tensor:
        """Gives a byte for each input, in whole groups: a code of up to 4 bits, or a level."""
        codes = self.blocks.codes.view(torch.uint8)[outputs]
        if self.blocks.bits <= 4:
            halves = codes.new_empty(len(codes), 2, codes.shape[1])
            torch.bitwise_and(codes, 15, out=halves[:, 0])
            torch.bitwise_right_shift(codes, 4, out=halves[:, 1])
            codes = halves.flatten(1)[:, : self._groups * self._group]
        return codes

    def _levels(self, outputs: Outputs) -> Tensor:
        codes = self._codes(outputs)
        if self._table is not None:
            return self._table.index_select(0, codes.int().flatten()).view(codes.shape)
        if self.blocks.codes.dtype == torch.float8_e4m3fn:
            return codes.view(torch.float8_e4m3fn).float()
        return codes.view(torch.int8)


def store(weight: Weight, device: torch.device, dtype: torch.dtype) -> StoredDense | StoredBlocks:
    whole = gather(weight, device, dtype, _compact)
    if isinstance(whole, Tensor):
        return StoredDense(whole, dtype)
    return StoredBlocks(whole, weight.shape[1], dtype)


def gather(
    weight: Weight, device: torch.device, dtype: torch.dtype, compact: Callable[[Blocks], Tensor]
) -> Blocks | Tensor:
    """Copies a weight to the device, a slab at a time, with the codes that `compact` makes."""
    outputs = len(weight)
    whole: dict[str, Tensor] = {}

    def keep(start: int, name: str, part: Tensor) -> Tensor:
        if name not in whole:
            whole[name] = part.new_empty(outputs, part.shape[1], device=device)
        whole[name][start : start + len(part)] = part
        return whole[name]

    for start, stop in slab_bounds(weight.shape):
        slab = weight[start:stop] if isinstance(weight, Tensor) else weight.read(start, stop)
        if isinstance(slab, Tensor):
            keep(start, "dense", slab if slab.itemsize < dtype.itemsize else slab.to(dtype))
        else:
            blocks = _kept(replace(slab, codes=compact(slab)), partial(keep, start))
    return whole["dense"] if isinstance(slab, Tensor) else blocks


def _kept(slab: Blocks, keep: Callable[[str, Tensor], Tensor]) -> Blocks:
    """Hands each of a slab's tensors to `keep`, and gives the blocks of what that returns."""

    def factors(name: str, part: Factors) -> Factors:
        fine = None if part.fine is None else keep(f"fine {name}", part.fine)
        return replace(part, coarse=keep(name, part.coarse), fine=fine)

    return replace(
        slab,
        codes=keep("codes", slab.codes),
        scales=factors("scales", slab.scales),
        zeros=keep("zeros", slab.zeros) if isinstance(slab.zeros, Tensor) else slab.zeros,
        offsets=slab.offsets and factors("offsets", slab.offsets),
    )


def _compact(slab: Blocks) -> Tensor:
    """Gives codes in whole groups. Those of up to 4 bits are two to a byte, and others are levels.

    A byte's codes are half a row apart, so that they unpack into two unbroken runs.
    """
    inputs = slab.codes.shape[1]
    codes = pad(slab.codes.view(torch.uint8), (0, -inputs % min(slab.group, inputs)))
    if slab.codes.dtype != torch.uint8:
        return codes.view(slab.codes.dtype)
    if slab.bits > 4:
        return (codes - (1 << slab.bits - 1)).view(torch.int8)
    low, high = pad(codes, (0, codes.shape[1] % 2)).chunk(2, 1)
    return low | high << 4


def _shifts(blocks: Blocks) -> Tensor | None:
    """Gives what to take from the stored numbers before scaling, as [outputs, groups or 1, 1]."""
    is_unsigned = blocks.bits <= 4 and not blocks.table
    shifts = torch.as_tensor(blocks.zeros, device=blocks.codes.device).short()
    shifts = shifts + (1 << blocks.bits - 1) * is_unsigned
    if not shifts.any():
        return None
    shifts = shifts.to(torch.int8) if shifts.max() < 128 else shifts
    return (shifts if shifts.dim() else shifts.expand(len(blocks.codes), 1))[..., None]


def _values(factors: Factors, outputs: Outputs) -> Tensor:
    fine = None if factors.fine is None else factors.fine[outputs]
    return Factors(factors.coarse[outputs], fine, factors.groups_a_span).values()[..., None]
