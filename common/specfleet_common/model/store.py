"""The cache folder: what one start has worked out, kept for the next.

An entry is one file: its blocks of bytes, an index in JSON, and the index's length and checksum.
It is never changed in place, so any number of processes may map it.
"""

import fcntl
import json
import mmap
import os
import secrets
import shutil
import struct
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import structlog
from xxhash import xxh3_64_intdigest, xxh3_128

from specfleet_common.errors import first_line
from specfleet_common.model.stamps import Stamps
from specfleet_common.settings import Settings

_GB = 10**9
_SPARE_BYTES = 2 * _GB  # of the disk, or as much as the entry takes if that is less
_ENTRY = ".entry"
_PARTIAL = ".partial"
_OURS = "*-" + "[0-9a-f]" * 32  # since the folder may hold the user's own files
_TRAILER = struct.Struct("<QQ")
_PAGE = 4096
_HUGE_PAGE = 2**21
_LIBRARIES = ("torch", "transformers", "tokenizers", "gguf")
_MAX_THREADS = 8

log = structlog.get_logger()


@dataclass(frozen=True)
class Entry:
    """What was stored under one key."""

    values: Any  # anything that JSON holds
    blocks: Sequence[memoryview] = ()  # when read, they are mapped, and each begins a page


@dataclass(frozen=True)
class Store:
    """A folder of entries, of which those used longest ago make room. No fault of it raises.

    A key says what an entry is of. Its stamps are those of the files that it was made from, so
    the entry of a changed model takes the old one's place.
    """

    folder: Path
    max_bytes: int

    @classmethod
    def of(cls, settings: Settings) -> "Store | None":
        if not settings.cache_gb:
            return None
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        with suppress(RuntimeError):  # a user without a home
            folder = (settings.cache_dir or home / "specfleet" / "models").expanduser()
            return cls(folder, int(settings.cache_gb * _GB))
        return None

    def read(self, key: Sequence[object], stamps: Stamps) -> Entry | None:
        """Gives an entry if it is there, up to date, and right in every byte."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                entry = _map_entry(file, stamps)
        except OSError:
            return None
        except ValueError:
            log.warning("rebuilding a damaged file of the cache", file=str(path))
            with suppress(OSError):
                path.unlink()
            return None
        with suppress(OSError):
            os.utime(path)
        return entry

    def write(self, key: Sequence[object], stamps: Stamps, entry: Entry) -> bool:
        """Stores an entry whole or not at all, and tells which."""
        path = self._path(key)
        size = sum(len(block) + _PAGE for block in entry.blocks)
        if not stamps:
            return False
        partial = path.with_suffix(f".{secrets.token_hex(4)}{_PARTIAL}")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _create_private(partial) as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # shows that its writer lives
                index = _index_of(entry, stamps)
                self._make_room(size + len(index) + _TRAILER.size, path, file)
                _write_entry(file, entry.blocks, index)
                partial.replace(path)
        except OSError as error:
            say = log.warning if key[0] == "weights" else log.debug
            cause = error.strerror or first_line(error)
            say(f"not keeping the {key[0]} for the next start: {cause}", folder=str(self.folder))
            return False
        finally:
            with suppress(OSError):
                partial.unlink()
        return True

    def _path(self, key: Sequence[object]) -> Path:
        whole = [_release(), os.getuid(), *key]  # no user can read another's files
        digest = xxh3_128(json.dumps(whole, default=str).encode()).hexdigest()
        return self.folder / f"{key[0]}-{digest}{_ENTRY}"

    def _make_room(self, size: int, replaced: Path, file: BinaryIO) -> None:
        """Deletes what dead writers left, and the oldest entries. Raises OSError without room."""
        if size > self.max_bytes:
            raise OSError(f"they take {size / _GB:.3g} GB, which is more than cache_gb")
        file.truncate(size)  # so that other writers count it
        total = 0
        for partial in self.folder.glob(f"{_OURS}.*{_PARTIAL}"):
            with suppress(OSError), partial.open("rb") as other:
                if _is_abandoned(other):
                    partial.unlink()
                else:
                    total += partial.stat().st_size
        entries = []
        for path in self.folder.glob(_OURS + _ENTRY):
            with suppress(OSError):
                status = path.stat()
                entries.append((path != replaced, status.st_mtime_ns, status.st_size, path))
                total += status.st_size
        for _, _, num_bytes, path in sorted(entries):
            if total > self.max_bytes:
                with suppress(PermissionError):  # another user's
                    path.unlink(missing_ok=True)
                    total -= num_bytes
        if total > self.max_bytes:
            raise OSError("the files of others leave no room within cache_gb")
        if shutil.disk_usage(self.folder).free < size + min(size, _SPARE_BYTES):
            raise OSError("the disk is nearly full")


def _create_private(path: Path) -> BinaryIO:
    """The model may be private, and the folder shared."""
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def _is_abandoned(partial: BinaryIO) -> bool:
    try:
        fcntl.flock(partial, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    status = os.fstat(partial.fileno())
    return bool(status.st_size) or time.time() - status.st_mtime > 60  # or it is not locked yet


def _index_of(entry: Entry, stamps: Stamps) -> bytes:
    places = []
    start = 0
    for block, checksum in zip(entry.blocks, _checksums(entry.blocks), strict=True):
        places.append((start, len(block), checksum))
        start += len(block) + -len(block) % _PAGE
    return json.dumps({"stamps": stamps, "values": entry.values, "blocks": places}).encode()


def _write_entry(file: BinaryIO, blocks: Sequence[memoryview], index: bytes) -> None:
    """Writes in whole huge pages, since Linux caches a file in pieces no larger than its writes."""
    pending = bytearray()
    for block in blocks:
        for start in range(0, len(block), _HUGE_PAGE):
            pending += block[start : start + _HUGE_PAGE]
            if len(pending) >= _HUGE_PAGE:
                file.write(memoryview(pending)[:_HUGE_PAGE])
                del pending[:_HUGE_PAGE]
        pending += bytes(-len(block) % _PAGE)
    file.write(pending + index + _TRAILER.pack(len(index), xxh3_64_intdigest(index)))
    file.truncate()


def _map_entry(file: BinaryIO, stamps: Stamps) -> Entry | None:
    """Raises ValueError for a damaged one. Checking it also brings its pages in."""
    if (size := os.fstat(file.fileno()).st_size) < _TRAILER.size:
        raise ValueError
    mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    length, checksum = _TRAILER.unpack(mapping[-_TRAILER.size :])
    memory = memoryview(mapping)
    text = memory[-_TRAILER.size - length : -_TRAILER.size]
    if xxh3_64_intdigest(text) != checksum:
        raise ValueError
    index = json.loads(bytes(text))
    if index["stamps"] != stamps:
        return None
    blocks = [memory[start : start + length] for start, length, _ in index["blocks"]]
    if _checksums(blocks) != [checksum for _, _, checksum in index["blocks"]]:
        raise ValueError
    return Entry(index["values"], blocks)


def _checksums(blocks: Sequence[memoryview]) -> list[int]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(xxh3_64_intdigest, blocks))


@cache
def _release() -> str:
    """Names the code that makes entries: the libraries' versions, and our own sources."""
    digest = xxh3_128(str([version(library) for library in _LIBRARIES]).encode())
    workers: Any = find_spec("specfleet_workers")
    for folder in (Path(__file__).parent, Path(workers.origin).parent / "engine"):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".c", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
