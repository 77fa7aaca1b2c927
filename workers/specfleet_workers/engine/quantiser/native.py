"""The search for each group's scale and offset, in C. See quantise.c."""

import ctypes
from ctypes import byref, c_int, c_void_p

import torch
from torch import Tensor

from specfleet_workers.engine.backends.native.library import library
from specfleet_workers.engine.quantiser.groups import Grid


class NativeGroups(ctypes.Structure):
    """`TorchGroups` as the C struct. It keeps alive the tensors that it points to."""

    _fields_ = (
        *((name, c_void_p) for name in ("weights", "importance", "scales", "offsets")),
        *((name, c_int) for name in ("count", "groups_a_row", "size", "bits", "has_offsets")),
    )

    def __init__(self, weights: Tensor, importance: Tensor, grid: Grid) -> None:
        self._library = library()
        self._weights = weights
        self._importance = importance
        self._margins = torch.tensor(grid.margins, dtype=torch.float32)
        self.weights = weights.data_ptr()
        self.importance = importance.data_ptr()
        self.count = weights.numel() // grid.group
        self.groups_a_row = len(importance) // grid.group
        self.size = grid.group
        self.bits = grid.bits
        self.has_offsets = grid.has_offsets

    def fit(self) -> tuple[Tensor, Tensor]:
        scales, offsets = self._weights.new_empty(2, len(self._weights), self.groups_a_row)
        self.scales = scales.data_ptr()
        self.offsets = offsets.data_ptr()
        margins = c_void_p(self._margins.data_ptr())
        self._library.fit_groups(byref(self), margins, len(self._margins), torch.get_num_threads())
        return scales, offsets

    def encode(self, scales: Tensor, offsets: Tensor) -> Tensor:
        codes = torch.empty_like(self._weights, dtype=torch.uint8)
        self.scales = scales.data_ptr()
        self.offsets = offsets.data_ptr()
        output = c_void_p(codes.data_ptr())
        self._library.encode_groups(byref(self), output, torch.get_num_threads())
        return codes
