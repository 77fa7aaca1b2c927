"""What the hub's cache on this machine holds of a repository, found without a network."""

import json
from contextlib import suppress
from pathlib import Path

_WHOLE_WEIGHTS = (
    *("model.safetensors", "pytorch_model.bin"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
# Without one of these a model may still load, and answer otherwise.
_CARD_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
]
_SMALL_FILES = [*_CARD_FILES, "quantize_config.json", "adapter_config.json"]


def cached_snapshot(repo: str, revision: str | None) -> Path | None:
    """Gives the folder of the commit that `revision` named when the hub was last asked."""
    if Path(repo).is_dir():  # which transformers prefers to a repository of that name
        return None
    # The library's own look-up would import its HTTP client, which a quick start does not need.
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    commit = revision or "main"
    with suppress(OSError, ValueError):
        if (named := root / "refs" / commit).is_file():
            commit = named.read_text().strip()
        if commit and (folder := root / "snapshots" / commit).is_dir():
            return folder
    return None


def is_cached(repo: str, revision: str | None) -> bool:
    """Tells whether a checkpoint has been downloaded, so that the hub need not be asked."""
    if not (folder := cached_snapshot(repo, revision)) or _lacks_listed(repo, folder, _SMALL_FILES):
        return False
    try:
        has_weights = any((folder / name).is_file() for name in _WHOLE_WEIGHTS)
        return has_weights or any(map(_has_shards, folder.glob("*.index.json")))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # which the loader words
        return False


def may_lack_card_files(repo: str, revision: str | None) -> bool:
    """Tells whether the hub may have a config, or a file of the tokenizer, that a snapshot lacks.

    A download of the whole repository leaves its listing. One of a single file leaves only a mark,
    and only if there is no such file.
    """
    if not (folder := cached_snapshot(repo, revision)):
        return False
    root = folder.parents[1]
    if (root / "trees" / f"{folder.name}.json").is_file():
        return _lacks_listed(repo, folder, _CARD_FILES)
    marks = root / ".no_exist" / folder.name
    return not all((folder / name).is_file() or (marks / name).is_file() for name in _CARD_FILES)


def _lacks_listed(repo: str, folder: Path, names: list[str]) -> bool:
    """Tells whether the cache has the repository's listing, and lacks one of these that it has."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(repo, revision=folder.name, local_files_only=True, allow_patterns=names)
    except (OSError, ValueError):
        return True
    return False


def _has_shards(index: Path) -> bool:
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return all((index.parent / shard).is_file() for shard in shards)
