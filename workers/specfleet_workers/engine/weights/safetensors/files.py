"""Finds a checkpoint's files, in a folder or on the hub, and maps their tensors."""

import json
import mmap
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, cached_files, resolve_revision

from specfleet_common.model.hub_cache import is_cached

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,  # an exponent, which other files store so
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
}
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_FAULT_AROUND = 2**21  # reading a page may also map those within this distance of it

# Takes all of a checkpoint's names, and gives the new names of the tensors that are wanted.
Rename = Callable[[Collection[str]], dict[str, str]]


@dataclass(frozen=True)
class MappedTensor:
    """A tensor in a mapped file."""

    name: str
    file_name: str
    values: Tensor
    mapping: mmap.mmap
    start: int  # in the file

    def __str__(self) -> str:
        return f"{self.name} in {self.file_name}"

    def part(self, name: str, view: Tensor) -> "MappedTensor":
        """Gives a view of its values as a tensor of its own."""
        start = self.start + view.data_ptr() - self.values.data_ptr()
        return replace(self, name=name, values=view, start=start)

    def drop_pages(self) -> None:
        """Takes its pages out of this process's memory. Reading it again would bring them back."""
        start = max(0, self.start // _FAULT_AROUND - 1) * _FAULT_AROUND
        steps = zip(self.values.shape, self.values.stride(), strict=True)
        span = (1 + sum((size - 1) * stride for size, stride in steps)) * self.values.itemsize
        length = self.start - start + span + _FAULT_AROUND
        self.mapping.madvise(mmap.MADV_DONTNEED, start, length)


class Repository:
    """A model's folder, or one commit of its repository on the hub."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self._name = name
        self._named_revision = revision

    @cached_property
    def _is_cached(self) -> bool:
        return is_cached(self._name, self._named_revision)

    @cached_property
    def _revision(self) -> str | None:
        """Gives the commit, of which the cache also knows the files that it lacks."""
        return resolve_revision(self._name, self._named_revision, local_files_only=self._is_cached)

    def has_weights(self, *, ask_hub: bool) -> bool:
        """Tells whether it has weights that transformers reads. The hub's may be downloaded."""
        return any(self.find(name, ask_hub=ask_hub) for name in _WEIGHTS)

    def find(self, file_name: str, *, ask_hub: bool = True) -> str | None:
        """Gives the path of a file, if there is one. The hub's is downloaded.

        Of a cached checkpoint only other weights, such as a head's, are still looked for there.
        """
        is_extra = file_name.endswith(".safetensors") and file_name not in _WEIGHTS
        ask_hub = ask_hub and (is_extra or not self._is_cached)
        return cached_file(
            self._name,
            file_name,
            revision=self._revision if ask_hub else self._named_revision,
            local_files_only=not ask_hub,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )

    def map_checkpoint(
        self, stems: list[str], rename: Rename
    ) -> tuple[str, dict[str, MappedTensor]]:
        """Maps the first of these checkpoints that is there. Gives its file's name and tensors.

        A shard that holds no wanted tensor is not downloaded.
        """
        for stem in stems:
            if path := self.find(f"{stem}.safetensors"):
                return Path(path).name, map_files([Path(path)], rename)
            if path := self.find(f"{stem}.safetensors.index.json"):
                return Path(path).name, map_files(self._find_shards(path, rename), rename)
        raise ValueError(f"found no {stems[0]}.safetensors, nor an index of its shards")

    def _find_shards(self, index: str, rename: Rename) -> list[Path]:
        shard_of = read_json(index).get("weight_map")
        if not isinstance(shard_of, dict) or not shard_of:
            raise ValueError(f"{Path(index).name} has no weight_map")
        shards = sorted({str(shard_of[name]) for name in rename(shard_of)})
        if outside := [s for s in shards if Path(s).anchor or ".." in Path(s).parts]:
            raise ValueError(f"{Path(index).name} names a shard outside its folder, {outside[0]}")
        if Path(self._name).is_dir():
            return [Path(self._name, shard) for shard in shards]
        options: dict[str, Any] = {"revision": self._revision, "local_files_only": self._is_cached}
        paths = cached_files(self._name, shards, **options) if shards else None
        return [Path(path) for path in paths or ()]


def read_json(path: str) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{Path(path).name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{Path(path).name} is not a JSON object")
    return content


def map_files(paths: list[Path], rename: Rename) -> dict[str, MappedTensor]:
    """Gives the wanted tensors of these files, by their new names."""
    headers = {path: _read_header(path) for path in paths}
    names = rename([name for header, _ in headers.values() for name in header])
    tensors: dict[str, MappedTensor] = {}
    for path, (header, data_start) in headers.items():
        wanted = {name: entry for name, entry in header.items() if name in names}
        for tensor in _map_file(path, wanted, data_start):
            if (first := tensors.setdefault(names[tensor.name], tensor)) is not tensor:
                raise ValueError(f"{first} comes again in {tensor.file_name}")
    return tensors


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Gives a file's entry for each tensor, and where their data starts. The library checks it."""
    if not path.is_file():
        raise ValueError(f"the shard {path.name} is missing")
    try:
        safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path.name} is truncated or damaged ({error})") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return header, file.tell()


def _map_file(path: Path, header: dict[str, Any], data_start: int) -> Iterator[MappedTensor]:
    """The mapping is ours, and not the library's, so that we can drop its pages."""
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for name, entry in header.items():
        if not (dtype := _DTYPES.get(entry["dtype"])):
            raise ValueError(f"{name} in {path.name} has the unsupported type {entry['dtype']}")
        start, stop = (data_start + offset for offset in entry["data_offsets"])
        if count := (stop - start) // dtype.itemsize:
            values = torch.frombuffer(mapping, dtype=dtype, count=count, offset=start)
            yield MappedTensor(name, path.name, values.view(entry["shape"]), mapping, start)
