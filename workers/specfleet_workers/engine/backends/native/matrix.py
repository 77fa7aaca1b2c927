"""A weight matrix in the native kernels' layout. See matrix.h."""

import ctypes
import mmap
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import partial

import torch
from torch import Tensor

from specfleet_workers.engine.backends.native.library import library
from specfleet_workers.engine.weights.packing import LinearKernel

_INT8 = 3


def address(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    """A packed matrix, as the C struct and as a `Linear`. It owns the memory it points to."""

    _fields_ = (*fields(c_void_p, "weights scales bias"), *fields(c_int, "format inputs outputs"))

    def __init__(self, weight: Tensor, bias: Tensor | None, *, lossy: bool = False) -> None:
        """Takes the smallest format that holds `weight` exactly, or if `lossy`, 8 bits."""
        self._library = library()
        weight = weight.contiguous()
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
        rows = x.numel() // self.inputs
        self._library.linear(byref(self), address(x), address(y), rows, torch.get_num_threads())
        return y


def _allocate(num_bytes: int) -> Tensor:
    """Takes memory in huge pages if it can, which spares a stream of weights most page walks."""
    memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


NATIVE = LinearKernel("native", Matrix, tolerance=1e-4)
NATIVE_INT8 = LinearKernel("native", partial(Matrix, lossy=True), tolerance=0.1)
