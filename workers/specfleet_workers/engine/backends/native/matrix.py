"""Weight matrices in the native kernels' layouts. See matrix.h and linear.h."""

import ctypes
from ctypes import addressof, byref, c_int, c_int8, c_size_t, c_void_p
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from specfleet_workers.engine.backends.native.layout import FLOAT_TYPES, Layout, layout_of
from specfleet_workers.engine.backends.native.library import library
from specfleet_workers.engine.backends.native.memory import allocate
from specfleet_workers.engine.weights.packing import LinearKernel
from specfleet_workers.engine.weights.quantised import Weight, slab_bounds

_COLUMNS = "scales fine_scales offsets fine_offsets zeros"
_CACHE_LINE = 64


def address(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


def wanted_bytes(wanted: int | None, width: int) -> bytes | None:
    """Lays out a bit for each of `width` outputs."""
    if wanted is None:
        return None
    return wanted.to_bytes(-(-max(width, wanted.bit_length()) // 8), "little")


class _CColumn(ctypes.Structure):
    """`Column` in matrix.h."""

    _fields_ = fields(c_int, "start type shift")


class _CMatrix(ctypes.Structure):
    """`Matrix` in matrix.h."""

    _fields_ = (
        *fields(c_void_p, "panels bias order"),
        ("panel_bytes", c_size_t),
        *fields(c_int, "format inputs outputs start group zero"),
        *fields(_CColumn, _COLUMNS),
        ("table", c_int8 * 16),
    )


class NativeMatrix(ctypes.Structure):
    """A `PackedMatrix`, and `Linear` in linear.h. It owns the memory that it points to."""

    _fields_ = (("parts", c_void_p), *fields(c_int, "num_parts inputs outputs"))

    def __init__(self, weights: list[Weight], bias: Tensor | None = None) -> None:
        """Packs weights side by side. Neighbours of one layout become one part."""
        self.kept: list[Any] = [bias]
        self.inputs = weights[0].shape[1]
        parts = []
        for (layout, order), run in groupby(weights, lambda w: (layout_of(w), _order_of(w))):
            parts.append(part := self._pack(list(run), layout))
            if order:
                self.kept.append(torch.tensor(order, dtype=torch.int32))
                part.order = address(self.kept[-1])
            if bias is not None:
                part.bias = address(bias[self.outputs :])
            self.outputs += part.outputs
        self.kept.append((_CMatrix * len(parts))(*parts))
        self.parts = addressof(self.kept[-1])
        self.num_parts = len(parts)

    @cached_property
    def _library(self) -> ctypes.CDLL:
        """Not set by `__init__`, which a matrix from an `Image` never meets."""
        return library()

    def __call__(self, x: Tensor, wanted: int | None = None) -> Tensor:
        """Multiplies. Outputs without a bit in `wanted` may be -inf."""
        x = x.contiguous()
        if x.dtype != torch.float32 or x.shape[-1] != self.inputs:
            raise ValueError(f"expected float32 rows of {self.inputs}, got {x.dtype} {x.shape}")
        y = x.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.inputs
        threads = torch.get_num_threads()
        bits = wanted_bytes(wanted if self.num_parts == 1 else None, self.outputs)
        if not self._library.run_linear(byref(self), address(x), address(y), rows, threads, bits):
            raise MemoryError(f"no memory for a product of {rows} rows")
        return y

    def look_up(self, tokens: Tensor) -> Tensor:
        tokens = tokens.long().contiguous()
        weights = torch.empty((*tokens.shape, self.inputs), dtype=torch.float32)
        count = tokens.numel()
        if not self._library.read_weights(byref(self), address(tokens), count, address(weights)):
            raise IndexError(f"a token is outside the vocabulary of {self.outputs}")
        return weights

    def _pack(self, weights: list[Weight], layout: Layout) -> _CMatrix:
        part = self._allocate(sum(map(len, weights)), layout)
        first = 0
        for weight in weights:
            for start, stop in slab_bounds(weight.shape):
                slab = (
                    weight[start:stop] if isinstance(weight, Tensor) else weight.read(start, stop)
                )
                values, columns = layout.arrange(slab)
                assert values.shape == (stop - start, self.inputs)  # C would read past its end
                place = byref(part), first + start, len(values)
                self._library.pack_weights(*place, address(values))
                for name, numbers in columns.items():
                    assert len(numbers) == len(values)
                    sizes = numbers.shape[1], numbers.itemsize
                    column = byref(getattr(part, name))
                    self._library.pack_column(*place, column, address(numbers), *sizes)
            first += len(weight)
        return part

    def _allocate(self, outputs: int, layout: Layout) -> _CMatrix:
        part = _CMatrix(format=layout.format, inputs=self.inputs, outputs=outputs)
        part.group = layout.group
        part.zero = layout.zero
        part.table = layout.table
        width = self._library.panel_width(layout.format)
        for name in _COLUMNS.split():
            getattr(part, name).start = -1
        for name, column in layout.columns:
            kind = FLOAT_TYPES.index(column.dtype) if column.dtype.is_floating_point else 0
            setattr(part, name, _CColumn(part.start, kind, column.shift))
            part.start += width * column.length * column.dtype.itemsize
        part.start += -part.start % _CACHE_LINE
        part.panel_bytes = part.start + width * layout.weight_bytes
        self.kept.append(allocate(-(-outputs // width) * part.panel_bytes))
        part.panels = address(self.kept[-1])
        return part


def _order_of(weight: Weight) -> list[int]:
    return [] if isinstance(weight, Tensor) or weight.order is None else weight.order.tolist()


NATIVE = LinearKernel(
    "native",
    lambda weight, bias: NativeMatrix([weight], bias),
    tolerance=1e-4,
    pack_parts=lambda parts, bias, device, dtype: NativeMatrix(parts, bias),
    prefers_parts=True,
)
