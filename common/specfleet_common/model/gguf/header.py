"""Reads one GGUF file's header, and trusts none of its counts.

`gguf.GGUFReader` makes arrays of every string, which takes 9 s for Qwen's vocabulary.
"""

import mmap
import struct
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from specfleet_common.errors import quote

# Several times what the largest vocabularies need.
_MAX_HEADER_BYTES = 2**27
_MAX_COUNT = 2**22

# struct's letter for each type of value, by its number. Strings and arrays have none.
_FORMATS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")
_OTHER_STARTS = {
    b"version https://git-lfs": "is a git-lfs pointer, not the model; run `git lfs pull`",
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "is in GGML's old format, which GGUF replaced"),
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place in a file. Each row is a whole number of its type's blocks."""

    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    path: Path
    offset: int

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // block_weights * block_bytes

    @property
    def num_bytes(self) -> int:
        return prod(self.shape[:-1]) * self.row_bytes

    def part(self, indices: range) -> "StoredTensor":
        """Gives neighbouring rows, or matrices of a stack. Of a vector, only in a dense type."""
        offset = self.offset + self.num_bytes // self.shape[0] * indices.start
        return replace(self, shape=(len(indices), *self.shape[1:]), offset=offset)

    def read(self, start: int, stop: int) -> bytearray:
        """Copies some of its bytes. Unlike a map, this leaves none of the file resident."""
        data = bytearray(stop - start)
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(data) < len(data):
                raise ValueError(f"{self.path.name} was cut short while it was being read")
        return data


def read_header(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    """Gives the metadata, and the tensors, which are checked to lie apart and within the file."""
    try:
        with path.open("rb") as file:
            _check_start(file.read(32))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(_Cursor(data), path)
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path.name} {error}") from None


class _Cursor:
    """A position in a header, which moves on as values are read."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.size = len(data)
        self.position = 0

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if size > _MAX_HEADER_BYTES or self.position > _MAX_HEADER_BYTES:
            raise ValueError(f"is damaged: its header claims {size} bytes at byte {start}")
        if self.position > self.size:
            raise ValueError(f"is truncated or damaged: its {self.size} bytes end in its header")
        return self._data[start : self.position]

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(letter)))[0]

    def count(self, things: str) -> int:
        count: int = self.number("Q")
        if count > _MAX_COUNT:
            raise ValueError(f"is damaged: its header claims {count} {things}")
        return count

    def string(self) -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self.number("I")
        is_array = kind == GGUFValueType.ARRAY
        if is_array:
            kind = self.number("I")
        count = self.count(f"items in {quote(key)}") if is_array else 1
        if kind == GGUFValueType.STRING:
            items: list[Any] = [self.string() for _ in range(count)]
        elif letter := _FORMATS.get(kind):
            items = [
                *struct.unpack(f"<{count}{letter}", self.take(count * struct.calcsize(letter)))
            ]
        else:
            raise ValueError(f"is damaged: {quote(key)} has a value of the unknown type {kind}")
        if is_array:
            return items
        # The decimal that was meant: 1e-05, not 9.999999747378752e-06.
        return float(str(np.float32(items[0]))) if kind == GGUFValueType.FLOAT32 else items[0]


def _check_start(start: bytes) -> None:
    if not start:
        raise ValueError("is empty")
    if not b"GGUF".startswith(start[:4]):
        causes = (cause for other, cause in _OTHER_STARTS.items() if start.startswith(other))
        raise ValueError(next(causes, f"is not a GGUF file: it starts with {start[:12]!r}"))


def _parse(cursor: _Cursor, path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    cursor.take(4)
    version = cursor.number("I")
    if version in (2 << 24, 3 << 24):
        raise ValueError("is big-endian, which is not supported")
    if version not in (2, 3):
        raise ValueError(f"is in version {version} of GGUF; versions 2 and 3 are supported")
    num_tensors = cursor.count("tensors")
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count("keys")):
        if (key := cursor.string()) in metadata:
            raise ValueError(f"is damaged: it has the key {quote(key)} twice")
        metadata[key] = cursor.value(key)
    entries = [_tensor_entry(cursor) for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"is damaged: its alignment {quote(alignment)} is no power of two")
    start = cursor.position + -cursor.position % alignment
    end = start
    tensors = []
    for offset, name, kind, shape in sorted(entries):
        tensors.append(StoredTensor(name, kind, shape, path, start + offset))
        if offset % alignment or start + offset < end:
            problem = "is not aligned" if offset % alignment else "overlaps another"
            raise ValueError(f"is damaged: the tensor {quote(name)} {problem}")
        end = start + offset + tensors[-1].num_bytes
    if tensors and end > cursor.size:
        raise ValueError(f"is truncated: it has {cursor.size} bytes, and its tensors need {end}")
    return metadata, tensors


def _tensor_entry(cursor: _Cursor) -> tuple[int, str, GGMLQuantizationType, tuple[int, ...]]:
    name = cursor.string()
    rank = cursor.number("I")
    if not 1 <= rank <= 4:
        raise ValueError(f"is damaged: the tensor {quote(name)} has {rank} dimensions")
    shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
    number = cursor.number("I")
    if number not in GGML_QUANT_SIZES:
        raise ValueError(f"has the tensor {quote(name)} in the unknown type {number}")
    kind = GGMLQuantizationType(number)
    if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise ValueError(
            f"is damaged: the tensor {quote(name)} cannot have the shape {shape} in {kind.name}"
        )
    return cursor.number("Q"), name, kind, shape
