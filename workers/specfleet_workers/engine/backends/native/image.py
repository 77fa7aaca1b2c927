"""Turns structs that point to each other and to tensors into blocks of bytes, and back.

The tensors' blocks are used where they lie. The structs are copied, and their pointers mended.
"""

import ctypes
import warnings
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from specfleet_workers.engine.backends.native.matrix import NativeMatrix

Pointee = Tensor | ctypes.Structure | ctypes.Array[Any]
S = TypeVar("S", bound=ctypes.Structure)

_WORD = ctypes.sizeof(ctypes.c_void_p)
# The first two blocks. A link is where a pointer lies, and the block and offset that it points to.
_STRUCTS, _LINKS = 0, 1


class ImageWriter:
    """The blocks for some objects, which must include all that they point to."""

    def __init__(self, objects: Iterable[Pointee | None]) -> None:
        by_address = {_address(each): each for each in _with_parts(objects)}
        self._starts = sorted(by_address)
        self._places: list[tuple[int, int, int]] = []  # of each: its block, offset and size
        structs = bytearray()
        tensors: list[memoryview] = []
        pointers: list[int] = []
        for start in self._starts:
            each = by_address[start]
            if isinstance(each, Tensor):
                assert each.is_contiguous()
                self._places.append((_LINKS + 1 + len(tensors), 0, each.nbytes))
                tensors.append(each.flatten().view(torch.uint8).numpy().data)
            else:
                self._places.append((_STRUCTS, len(structs), ctypes.sizeof(each)))
                pointers += (len(structs) + offset for offset in _pointers_in(type(each)))
                structs += bytes(each) + bytes(-ctypes.sizeof(each) % _WORD)
        words = memoryview(structs).cast("P")
        links = [(at, *self._find(words[at // _WORD])) for at in pointers if words[at // _WORD]]
        self.blocks = [
            memoryview(structs),
            memoryview(np.array(links, np.int64).tobytes()),
            *tensors,
        ]

    def name(self, each: Pointee) -> Any:
        """Gives the JSON by which an `Image` finds one of the objects."""
        block, offset = self._find(_address(each))
        if isinstance(each, Tensor):
            return [block, str(each.dtype).removeprefix("torch."), list(each.shape)]
        return offset

    def _find(self, address: int) -> tuple[int, int]:
        index = bisect(self._starts, address) - 1
        block, offset, size = self._places[index]
        within = address - self._starts[index]
        assert 0 <= within < size, "a struct points to something that nobody keeps"
        return block, offset + within


class Image:
    """The objects that an `ImageWriter`'s blocks hold. Each that it gives keeps them all alive."""

    def __init__(self, blocks: Sequence[memoryview]) -> None:
        self._blocks = blocks
        self._structs = np.frombuffer(blocks[_STRUCTS], np.intp).copy()
        starts = np.array([np.frombuffer(block, np.uint8).ctypes.data for block in blocks])
        starts[_STRUCTS] = self._structs.ctypes.data
        at, block, offset = np.frombuffer(blocks[_LINKS], np.int64).reshape(-1, 3).T
        self._structs[at // _WORD] = starts[block] + offset

    def struct(self, kind: type[S], name: int) -> S:
        struct = kind.from_buffer(self._structs.data, name)
        struct.kept = [self]
        return struct

    def tensor(self, name: list[Any]) -> Tensor:
        block, dtype, shape = name
        with warnings.catch_warnings(action="ignore"):  # that it cannot be written
            return torch.frombuffer(self._blocks[block], dtype=getattr(torch, dtype)).view(shape)


def _with_parts(objects: Iterable[Pointee | None]) -> Iterator[Pointee]:
    for each in objects:
        if isinstance(each, NativeMatrix):
            yield from _with_parts(each.kept)
        if each is not None:
            yield each


def _address(each: Pointee) -> int:
    return each.data_ptr() if isinstance(each, Tensor) else ctypes.addressof(each)


@cache
def _pointers_in(kind: Any) -> list[int]:
    """Gives their offsets, but for those that a struct lists as `bound` anew at each start."""
    if issubclass(kind, ctypes.Array):
        item: Any = kind._type_
        starts = range(0, ctypes.sizeof(kind), ctypes.sizeof(item))
        return [start + offset for start in starts for offset in _pointers_in(item)]
    if issubclass(kind, ctypes.Structure):
        return [
            getattr(kind, name).offset + offset
            for name, field, *_ in kind._fields_
            if name not in getattr(kind, "bound", ())
            for offset in _pointers_in(field)
        ]
    return [0] if kind is ctypes.c_void_p else []
