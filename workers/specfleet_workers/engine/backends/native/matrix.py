"""A weight matrix in the native kernels' layout. See matrix.h."""

import ctypes
import mmap
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_void_p

import torch
from torch import Tensor

from specfleet_workers.engine.backends.native.library import library

_INT8 = 3


def address(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


class Matrix(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("weights", "scales", "bias")),
        *((name, c_int) for name in ("format", "inputs", "outputs")),
    )

    def __init__(self, weight: Tensor, bias: Tensor | None, *, lossy: bool = False) -> None:
        """Takes the smallest format that holds `weight` exactly, or if `lossy`, 8 bits."""
        self._library, weight = library(), weight.contiguous()
        self.outputs, self.inputs = weight.shape
        if lossy and self.inputs % 16 == 0:
            self.format = _INT8
        else:
            self.format = self._library.exact_format(address(weight), c_size_t(weight.numel()))
        memory = _allocate(self._library.packed_bytes(byref(self)))
        self._kept = memory, torch.empty(self.outputs), bias
        self.weights, self.scales, self.bias = map(address, self._kept)
        self._library.pack(byref(self), address(weight))

    def __call__(self, x: Tensor) -> Tensor:
        # The integer kernel overwrites its input.
        x = x.contiguous().clone() if self.format == _INT8 else x.contiguous()
        if x.dtype != torch.float32 or x.shape[-1] != self.inputs:
            raise ValueError(f"expected float32 rows of {self.inputs}, got {x.dtype} {x.shape}")
        y = x.new_empty((*x.shape[:-1], self.outputs))
        rows, threads = x.numel() // self.inputs, torch.get_num_threads()
        self._library.linear(byref(self), address(x), address(y), rows, threads)
        return y


def _allocate(num_bytes: int) -> Tensor:
    """In huge pages where there are any, which spares a stream of weights most page walks."""
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
