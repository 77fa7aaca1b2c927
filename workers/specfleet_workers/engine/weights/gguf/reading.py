"""Reads a stored matrix as a weight: a dense one through a map, a quantised one by slabs."""

import mmap
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

from specfleet_common.model.gguf.architectures.expected import UNCHANGED, Changes, Shuffle
from specfleet_common.model.gguf.header import StoredTensor
from specfleet_workers.engine.weights.gguf.blocks import LAYOUTS, Raw, unpack
from specfleet_workers.engine.weights.gguf.codebooks import CODEBOOK_KINDS, widen
from specfleet_workers.engine.weights.quantised import Blocks, QuantisedMatrix, Weight

DTYPES = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}


class WeightReader:
    """The reader of some stored tensors, which it checks to be of types that it knows."""

    def __init__(self, tensors: Iterable[StoredTensor]) -> None:
        self._maps: dict[Path, mmap.mmap] = {}
        for tensor in tensors:
            is_known = tensor.kind in LAYOUTS or tensor.kind in CODEBOOK_KINDS
            if tensor.kind not in DTYPES and not (is_known and len(tensor.shape) > 1):
                raise _wrong_type(tensor)
            if tensor.path not in self._maps:
                with tensor.path.open("rb") as file:  # torch wants its memory writable
                    self._maps[tensor.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def read(self, stored: StoredTensor, changes: Changes = UNCHANGED) -> Weight:
        """Gives the weight as it was before the converter's `changes`."""
        rows = _stored_places(stored.shape[0], changes.outputs) if changes.outputs else None
        columns = _stored_places(stored.shape[1], changes.inputs) if changes.inputs else None
        if stored.kind not in DTYPES:
            if changes.is_squeezed:
                raise _wrong_type(stored)
            read = partial(_read_slab, stored, rows)
            order = None if columns is None else columns.argsort()
            shape = (stored.shape[0], stored.shape[1])
            return QuantisedMatrix(shape, stored.kind.name, read, order)
        is_copied = changes.outputs or changes.inputs or len(stored.shape) == 1
        data = stored.read(0, stored.num_bytes) if is_copied else self.view(stored)
        weight = torch.frombuffer(data, dtype=DTYPES[stored.kind]).view(stored.shape)
        weight = weight if rows is None else weight[rows]
        weight = weight if columns is None else weight[:, columns]
        return _original_values(stored, changes, weight)

    def view(self, stored: StoredTensor) -> memoryview:
        return memoryview(self._maps[stored.path])[stored.offset :][: stored.num_bytes]

    def release(self, stored: StoredTensor) -> None:
        """Gives a mapped tensor's pages back. One that is used again is read again."""
        start = stored.offset - stored.offset % mmap.PAGESIZE
        size = stored.offset + stored.num_bytes - start
        self._maps[stored.path].madvise(mmap.MADV_DONTNEED, start, size)


def _wrong_type(stored: StoredTensor) -> ValueError:
    return ValueError(
        f"{stored.path.name} has {stored.name} in the type {stored.kind.name}, "
        "which is not supported for it"
    )


def _stored_places(count: int, shuffle: Shuffle) -> Tensor:
    """Says where each of `count` outputs or inputs lies in the file."""
    kept, moved = torch.arange(count).tensor_split([shuffle.start])
    stored = moved.view(-1, shuffle.inner, shuffle.outer, shuffle.size)
    return torch.cat([kept, stored.transpose(1, 2).flatten()])


def _original_values(stored: StoredTensor, changes: Changes, weight: Tensor) -> Tensor:
    if changes.values == "plus one":
        return weight.float() - 1
    if changes.values == "minus exp":
        if not (weight <= 0).all():
            raise ValueError(f"{stored.path.name} is damaged: {stored.name} is not all negative")
        return (-weight.double()).log().float()  # in float32, the last bit varies by processor
    return weight[:, None] if changes.is_squeezed else weight


def _read_rows(stored: StoredTensor, start: int, stop: int) -> Raw:
    data = stored.read(start * stored.row_bytes, stop * stored.row_bytes)
    return np.frombuffer(data, np.uint8).reshape(-1, stored.row_bytes)


def _read_scattered(stored: StoredTensor, wanted: NDArray[np.int64]) -> Raw:
    """Reads each run of neighbouring rows at once, and none of those between the runs."""
    ascending = np.sort(wanted)
    runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > 1) + 1)
    rows = np.concatenate([_read_rows(stored, int(run[0]), int(run[-1]) + 1) for run in runs])
    return rows[np.searchsorted(ascending, wanted)]


def _read_slab(stored: StoredTensor, places: Tensor | None, start: int, stop: int) -> Blocks:
    rows = (
        _read_rows(stored, start, stop)
        if places is None
        else _read_scattered(stored, places[start:stop].numpy())
    )
    blocks = unpack(rows, stored.kind) if stored.kind in LAYOUTS else widen(rows, stored.kind)
    if not all(f.coarse.isfinite().all() for f in (blocks.scales, blocks.offsets) if f):
        raise ValueError(f"{stored.path.name} is damaged: a scale in {stored.name} is not finite")
    return blocks
