"""From a model's name to a GGUF file on this machine: a path, `REPO:TYPE` or `FOLDER:TYPE`."""

import os
from contextlib import suppress
from pathlib import Path

from specfleet_common.errors import first_line, quote
from specfleet_common.model.gguf.listing import choose, is_only_gguf, list_types, shard_names
from specfleet_common.model.hub_cache import cached_snapshot

_HUB_TIMEOUT_S = 10


def is_gguf(name: str) -> bool:
    """Tells a GGUF model's name from that of a checkpoint, which is a folder or a bare repo."""
    path = _path(name)
    return not path.is_dir() and (path.exists() or ":" in name or name.lower().endswith(".gguf"))


def is_local(name: str) -> bool:
    """Tells a path, which may be wrong, from a name on the hub."""
    return name.startswith(("/", ".", "~")) or _path(name).exists()


def find_file(name: str, revision: str | None) -> Path:
    """Gives the model's file, or a shard with the others beside it. Downloads what is missing."""
    repo, _, wanted = name.rpartition(":")
    return find_cached_file(name, revision) or _download(repo, revision, wanted)


def find_cached_file(name: str, revision: str | None) -> Path | None:
    """Does the same without a network. Gives None for a hub's model that is not all here."""
    if (path := _path(name)).is_file():
        if path.suffix in (".safetensors", ".json"):
            raise ValueError("it is a file of a checkpoint; name the folder that holds it")
        return path
    place, _, wanted = name.rpartition(":")
    if not place or (is_local(place) and not _path(place).is_dir()):
        problem = "it is not a regular file" if path.exists() else "there is no such file"
        raise ValueError(problem if is_local(name) else f"{problem}; on the hub, name REPO:TYPE")
    if is_local(place):
        return _path(place) / choose(_list_folder(_path(place)), wanted)
    if folder := cached_snapshot(place, revision):
        with suppress(ValueError):
            file = choose(_list_folder(folder), wanted, is_strict=True)
            if all((folder / shard).is_file() for shard in shard_names(file)):
                return folder / min(shard_names(file))
    return None


def ask_for_type(name: str, revision: str | None) -> str | None:
    """Says what to name instead, if the folder or repo `name` has its weights only in GGUF."""
    with suppress(Exception):  # the caller has the cause of an unreachable repo
        if is_gguf(name):
            return None
        files = _list_folder(_path(name)) if is_local(name) else _list_repo(name, revision)
        if is_only_gguf(files):
            return f"it holds GGUF files; name one as {name}:TYPE, from {list_types(files)}"
    return None


def absolute_name(name: str) -> Path:
    """Gives a name that means the same model from any working folder."""
    place, colon, wanted = name.rpartition(":")
    if _path(name).exists():
        return _path(name).resolve()
    if place and _path(place).is_dir():
        return Path(f"{_path(place).resolve()}{colon}{wanted}")
    return Path(name)


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111, since pathlib raises for `~nobody`


def _list_folder(folder: Path) -> list[str]:
    # No deeper than repos keep their files, since the folder may be a whole home.
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths]


def _list_repo(repo: str, revision: str | None) -> list[str]:
    """Asks once. Without a network, `list_repo_files` would retry for 23 s."""
    from huggingface_hub import model_info

    info = model_info(repo, revision=revision or "main", timeout=_HUB_TIMEOUT_S)
    return [file.rfilename for file in info.siblings or ()]


def _download(repo: str, revision: str | None, wanted: str) -> Path:
    """Fetches the model's shards. If the hub does not list its files, the cache must have them."""
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        files = _list_repo(repo, revision)
    except Exception as error:  # the hub and its HTTP client raise many types
        with suppress(OSError, ValueError):
            cached = snapshot_download(
                repo, revision=revision, local_files_only=True, allow_patterns=[]
            )
            return Path(cached, choose(_list_folder(Path(cached)), wanted))
        raise _hub_failure(error, revision) from error
    shards = shard_names(choose(files, wanted))
    return Path(min(hf_hub_download(repo, shard, revision=revision) for shard in shards))


def _hub_failure(error: Exception, revision: str | None) -> Exception:
    """Words the cause, which the first line of an HTTP error does not give."""
    from huggingface_hub import errors

    if isinstance(error, errors.RepositoryNotFoundError):
        return OSError("the hub shows no such repository.")
    if isinstance(error, errors.RevisionNotFoundError):
        return ValueError(f"it has no revision {quote(revision)}")
    if isinstance(error, errors.HFValidationError):
        return error
    return ValueError(f"it is not in the cache, and the hub does not answer: {first_line(error)}")
