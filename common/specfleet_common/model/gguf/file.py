"""A GGUF file, or all the shards of a split one, as checked values and named tensors."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from specfleet_common.errors import quote
from specfleet_common.model.gguf.header import StoredTensor, read_header
from specfleet_common.model.gguf.listing import shard_names

T = TypeVar("T")

_WORDS = {int: "whole number", float: "number", str: "string", bool: "boolean"}


@dataclass(frozen=True)
class GgufFile:
    """A model's metadata and tensors. A key that starts with a dot is the architecture's own."""

    name: str
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"{self.name} {problem}")

    @property
    def architecture(self) -> str:
        return self.need("general.architecture", str)

    @property
    def num_layers(self) -> int:
        """The model's own, which come before any that predict further tokens (MTP)."""
        num_blocks = self.positive(".block_count", int)
        if (num_mtp := self.count(".nextn_predict_layers")) >= num_blocks:
            raise self.refusal(f"claims {num_mtp} MTP layers among {num_blocks}")
        return num_blocks - num_mtp

    @property
    def has_mtp(self) -> bool:
        """Goes by the tensors, since the metadata may be that of a model that had such layers."""
        return any(name.endswith(".nextn.eh_proj.weight") for name in self.tensors)

    @property
    def has_only_mtp(self) -> bool:
        has_first_layer = any(name.startswith("blk.0.") for name in self.tensors)
        return bool(self.count(".nextn_predict_layers")) and not has_first_layer

    def get(self, key: str, kind: type[T]) -> T | None:
        key = self._whole(key)
        value: Any = self.metadata.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        is_wrong = (type(value) is float and not math.isfinite(value)) or type(value) is not kind
        if value is not None and is_wrong:
            raise self.refusal(f"has {quote(value)} for {key}, which should be a {_WORDS[kind]}")
        found: T | None = value
        return found

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise self.refusal(f"lacks the key {self._whole(key)}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return default if (value := self.get(key, bool)) is None else value

    def positive(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Gives a size or a factor. Without a default, the file must have it."""
        if default is not None and self.get(key, kind) is None:
            return default
        value: Any = self.need(key, kind)
        if value <= 0:
            raise self.refusal(f"has {value} for {self._whole(key)}, which should be above 0")
        return self.need(key, kind)

    def count(self, key: str) -> int:
        """Gives a size that may be 0, as it is if the file has none."""
        return self.positive(key, int) if self.get(key, int) else 0

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """Gives each layer's size, from an array or from one for all."""
        if not self.has_array(key):
            return [self.positive(key, int, default)] * self.num_layers
        sizes = self.items(key, int, length=self.positive(".block_count", int))
        if min(sizes) <= 0:
            raise self.refusal(f"has {min(sizes)} in {self._whole(key)}, which should be above 0")
        return sizes[: self.num_layers]

    def has_array(self, key: str) -> bool:
        value = self.metadata.get(self._whole(key))
        return isinstance(value, list) and bool(value)

    def items(self, key: str, *kinds: type, length: int | None = None) -> list[Any]:
        """Gives an array, which is empty if the file has none."""
        key = self._whole(key)
        items = self.metadata.get(key, [])
        if not isinstance(items, list) or (items and type(items[0]) not in kinds):
            raise self.refusal(f"has no array of {_WORDS[kinds[0]]}s for {key}")
        if items and length not in (None, len(items)):
            raise self.refusal(f"has {len(items)} items in {key}, which should have {length}")
        return items

    def _whole(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key


def open_file(path: Path) -> GgufFile:
    """Reads the headers of a file, or of all the shards of which it is one."""
    shards = [GgufFile(path.name, *_read(path))]
    if (count := shards[0].get("split.count", int) or 1) > 1:
        paths = [path.with_name(name) for name in shard_names(path.name)]
        if len(paths) != count or path not in paths:
            raise shards[0].refusal(
                f"is one of {count} shards, whose names must end as in -00001-of-{count:05}.gguf"
            )
        if missing := [other.name for other in paths if not other.is_file()]:
            raise shards[0].refusal(f"is one of {count} shards, and {missing[0]} is missing")
        shards = [shards[0] if p == path else GgufFile(p.name, *_read(p)) for p in paths]

    tensors: dict[str, StoredTensor] = {}
    for index, shard in enumerate(shards):
        place = (shard.get("split.no", int) or 0, shard.get("split.count", int) or 1)
        if place != (index, len(shards)):
            raise shard.refusal(f"says that it is shard {place[0] + 1} of {place[1]}")
        if repeated := tensors.keys() & shard.tensors.keys():
            raise shard.refusal(f"repeats the tensor {quote(min(repeated))} of an earlier shard")
        tensors |= shard.tensors
    if (promised := shards[0].get("split.tensors.count", int)) not in (None, len(tensors)):
        raise shards[0].refusal(f"lists {promised} tensors, and its shards hold {len(tensors)}")
    return GgufFile(shards[0].name, shards[0].metadata, tensors)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    metadata, tensors = read_header(path)
    by_name: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if by_name.setdefault(tensor.name, tensor) is not tensor:
            raise ValueError(f"{path.name} is damaged: it has {quote(tensor.name)} twice")
    return metadata, by_name
