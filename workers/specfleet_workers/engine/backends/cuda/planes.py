"""Keeps quantised codes on a GPU in just their own bits, in a layout that a kernel reads in runs.

An output's codes are one row of bytes: a plane of their low bits and, for 3, 5 or 6 bits, another
of the rest. A plane is cut into strips of 64 bytes. The lowest bits of a strip's bytes are 64
neighbouring inputs, the next bits are the 64 after them, and so on. So a kernel gets neighbouring
codes with one shift and one mask, and moves none between its threads.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from specfleet_workers.engine.backends.torch.stored import Outputs, StoredBlocks
from specfleet_workers.engine.weights.quantised import Blocks

STRIP = 64
# By the bits of a code: those in the low plane, and those in the high one.
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}


def to_planes(slab: Blocks) -> Tensor:
    """Gives the slab's codes as rows of planes, in the dtype that they had."""
    codes = slab.codes.view(torch.uint8)
    low, high = PLANES[slab.bits]
    planes = [_pack(codes & (1 << low) - 1, low), *([_pack(codes >> low, high)] if high else [])]
    return torch.cat(planes, 1).view(slab.codes.dtype)


def plane_size(inputs: int, bits: int) -> int:
    """Gives the bytes of one output's plane."""
    return -(-inputs * bits // (8 * STRIP)) * STRIP


class StoredPlanes(StoredBlocks):
    """A whole matrix's `Blocks`, whose codes `to_planes` has made."""

    def __init__(self, blocks: Blocks, inputs: int, dtype: torch.dtype) -> None:
        super().__init__(blocks, inputs, dtype)
        device = blocks.codes.device
        self._places = {  # the lowest bit of each code in a byte, by the plane's bits
            bits: torch.arange(0, 8, bits, dtype=torch.uint8, device=device)[:, None]
            for bits in filter(None, PLANES[blocks.bits])
        }
        self.table_words = None  # the table's levels plus 128, four to a word
        if blocks.table:
            levels = torch.tensor(blocks.table, device=device) + 128
            self.table_words = levels.byte().view(torch.int32)
        # What to take from a code, or its entry in the table: one number, and one for its group.
        self.zero = 128 if blocks.table else 1 << blocks.bits - 1
        self.zeros = None
        if isinstance(blocks.zeros, Tensor):
            self.zeros = self._shifts
            self.zero *= bool(blocks.table) or blocks.bits > 4  # or else it is in the shifts
        else:
            self.zero += blocks.zeros

    def _codes(self, outputs: Outputs) -> Tensor:
        rows = self.blocks.codes.view(torch.uint8)[outputs]
        low, high = PLANES[self.blocks.bits]
        end = plane_size(self._inputs, low)
        codes = self._unpack(rows[:, :end], low)
        if high:
            codes = codes | self._unpack(rows[:, end:], high) << low
        if self.blocks.bits > 4 and self.blocks.codes.dtype == torch.uint8:
            codes = codes - (1 << self.blocks.bits - 1)
        return pad(codes, (0, self._groups * self._group - self._inputs))

    def _unpack(self, plane: Tensor, bits: int) -> Tensor:
        codes: Tensor = plane.unflatten(1, (-1, 1, STRIP)) >> self._places[bits] & (1 << bits) - 1
        return codes.flatten(1)[:, : self._inputs]


def _pack(codes: Tensor, bits: int) -> Tensor:
    strips = pad(codes, (0, -codes.shape[1] % (STRIP * 8 // bits))).unflatten(
        1, (-1, 8 // bits, STRIP)
    )
    plane: Tensor = strips[:, :, 0].clone()
    for place in range(1, 8 // bits):
        plane |= strips[:, :, place] << place * bits
    return plane.flatten(1)
