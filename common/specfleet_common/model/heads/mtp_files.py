"""Finds the files of a checkpoint that hold its MTP layers, without downloading any weights."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from specfleet_common.model.hub_cache import is_cached

# Where a checkpoint keeps them. That varies with the tool that saved it.
MTP_PREFIX = re.compile(r"(?:model\.|language_model\.)*mtp\.")

_INDEX = "model.safetensors.index.json"
# transformers drops the layers as it saves a model. Tools that copy them back may keep no index.
_UNLISTED = ("model", "mtp", "model_mtp", "model_extra_tensors")


def find_mtp_files(name: str, revision: str | None) -> list[str]:
    """Goes by the files' own headers, since a config and even an index may be the base model's.

    A damaged file that may hold them counts, so that whoever reads it says what is wrong.
    """
    shards = _listed_shards(name, revision)
    if found := [shard for shard in shards if _holds_mtp(name, revision, shard)]:
        return found
    files = (f"{stem}.safetensors" for stem in _UNLISTED)
    return next(([file] for file in files if _holds_mtp(name, revision, file)), [])


def _listed_shards(name: str, revision: str | None) -> list[str]:
    from transformers.utils.hub import cached_file

    path = cached_file(
        name,
        _INDEX,
        revision=revision,
        local_files_only=is_cached(name, revision),
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    try:
        shard_of = json.loads(Path(path).read_bytes())["weight_map"] if path else {}
        shards = {Path(shard) for tensor, shard in shard_of.items() if MTP_PREFIX.match(tensor)}
    except (ValueError, LookupError, TypeError, AttributeError):  # which the target's loader words
        return []
    return sorted(str(shard) for shard in shards if not shard.anchor and ".." not in shard.parts)


def _holds_mtp(name: str, revision: str | None, file_name: str) -> bool:
    from huggingface_hub.errors import SafetensorsParsingError
    from safetensors import SafetensorError

    try:
        return any(map(MTP_PREFIX.match, _tensor_names(name, revision, file_name)))
    except (SafetensorError, SafetensorsParsingError):
        return True


def _tensor_names(name: str, revision: str | None, file_name: str) -> Iterable[str]:
    """Reads a file's header. One that is missing, or out of reach, has no names."""
    from huggingface_hub import parse_safetensors_file_metadata, try_to_load_from_cache
    from huggingface_hub.errors import SafetensorsParsingError
    from safetensors import safe_open

    is_folder = Path(name).is_dir()
    path = (
        Path(name, file_name)
        if is_folder
        else try_to_load_from_cache(name, file_name, revision=revision)
    )
    if path is None:
        try:
            return parse_safetensors_file_metadata(name, file_name, revision=revision).tensors
        except SafetensorsParsingError:
            raise
        except Exception:  # the hub and its HTTP client raise many types
            return ()
    if not isinstance(path, str | Path) or not Path(path).is_file():
        return ()
    file: Any = safe_open(path, "numpy", backend="pread")
    names: list[str] = file.keys()
    return names
