"""Tells whether a model's files have changed, without reading them."""

from contextlib import suppress
from pathlib import Path

from specfleet_common.model.gguf.listing import shard_names
from specfleet_common.model.gguf.names import find_cached_file, is_gguf
from specfleet_common.model.hub_cache import cached_snapshot

Stamps = dict[str, str]  # by a file's path: its size, and when it was last changed

_WEIGHTS = (".safetensors", ".bin", ".index.json")
_READ = (*_WEIGHTS, ".json", ".jinja", ".model", ".txt", ".tiktoken")


def stamp_files(name: str, revision: str | None, *, with_downloads: bool = True) -> Stamps:
    """Stamps those files of a model or an adapter that are on this machine.

    Without `with_downloads` it leaves out a hub checkpoint's weights, which may yet come. Their
    commit is in the others' paths.
    """
    stamps = {}
    with suppress(OSError, ValueError):  # the loader words the cause
        for path in _list_files(name, revision, with_downloads):
            status = path.stat()
            # A copy can keep its original's mtime, but never its ctime.
            stamps[str(path)] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return stamps
    return {}


def _list_files(name: str, revision: str | None, with_downloads: bool) -> list[Path]:
    if is_gguf(name):
        if not (file := find_cached_file(name, revision)):
            return []
        return [file.parent.resolve() / shard for shard in shard_names(file.name)]
    is_folder = Path(name).is_dir()
    if not (folder := Path(name).resolve() if is_folder else cached_snapshot(name, revision)):
        return []
    left_out = () if is_folder or with_downloads else _WEIGHTS
    return [
        path
        for pattern in ("*", "*/*")
        for path in folder.glob(pattern)
        if path.name.endswith(_READ) and not path.name.endswith(left_out) and path.is_file()
    ]
