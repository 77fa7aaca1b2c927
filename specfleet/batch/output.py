"""The output file. At every moment it holds the records of the input's first lines, in order."""

import fcntl
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from specfleet.batch.records import OPENINGS, Record
from specfleet.batch.shelf import Shelf
from specfleet.console.inputs import is_json
from specfleet_common.errors import FatalError

_MAX_LINE_BYTES = 2**28  # so that a model's weights, named by mistake, are not read whole


class Output:
    def __init__(self, file: IO[bytes], name: str, shelf: Shelf, *, can_resume: bool) -> None:
        self.name, self.shelf, self.can_resume = name, shelf, can_resume
        self._file = file
        self._end: int | None = None

    def records(self, start: int = 0) -> Iterator[tuple[int | None, Record]]:
        """Each with the offset of its end, or None if a kill came before its newline."""
        if not self.can_resume:
            return
        self._file.seek(start)
        number = 0
        while data := self._file.readline(_MAX_LINE_BYTES):
            number, is_whole = number + 1, data.endswith(b"\n")
            if record := Record.parse(data):
                yield self._file.tell() if is_whole else None, record
            elif data.strip() and (is_whole or not _is_torn_record(data)):
                raise FatalError(
                    f"{self.name} is left as it is: its line {number} is not one that "
                    "specfleet batch wrote. Choose another output, or remove that file"
                )

    def keep_until(self, end: int) -> None:
        """The rest goes at the next write, so a run that cannot start leaves the file whole."""
        self._end = end if self.can_resume else None

    def append(self, record: Record) -> None:
        self._cut()
        try:
            self._file.write(record.encode())
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FatalError(f"cannot write {self.name}: {error.strerror}") from None

    def finish(self) -> None:
        self._cut()
        if self.can_resume:
            os.fsync(self._file.fileno())
        self.shelf.clear()

    def _cut(self) -> None:
        if self._end is not None and self._file.seek(0, os.SEEK_END) > self._end:
            self.shelf.sync()  # it has the only other copy
            self._file.truncate(self._file.seek(self._end))
        self._end = None


@contextmanager
def open_output(path: Path | None, source: Path | None) -> Iterator[Output]:
    """None is a standard stream. Only a regular file can be resumed."""
    name = str(path or "standard output")
    with suppress(OSError):
        status = path.stat() if path else os.fstat(1)
        is_input = os.path.samestat(status, source.stat() if source else os.fstat(0))
        if is_input and stat.S_ISREG(status.st_mode):
            raise FatalError(f"{name} is the input itself; choose another output")
    is_new = path is not None and not path.exists()
    can_resume = path is not None and (is_new or path.is_file())
    with ExitStack() as held:
        mode = "a+b" if can_resume else "wb"
        file = held.enter_context(_open(path, mode)) if path else sys.stdout.buffer
        shelf_path = None
        if path and can_resume:
            _lock(file, name)
            shelf_path = (real := path.resolve()).with_name(f".{real.name}.resume")
        shelf = held.enter_context(closing(Shelf(shelf_path)))
        if is_new:
            shelf.clear()  # removing the output is how to start again
        yield Output(file, name, shelf, can_resume=can_resume)


@contextmanager
def _open(path: Path, mode: str) -> Iterator[IO[bytes]]:
    try:
        file = path.open(mode)
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield file
    finally:
        with suppress(OSError):  # every line is flushed, so this could only repeat a failure
            file.close()


def _lock(file: IO[bytes], name: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FatalError(f"another batch is writing {name}") from None
    except OSError:
        pass  # a file system without locks


def _is_torn_record(data: bytes) -> bool:
    data = data.rstrip(b"\0")  # which a power cut can leave
    opens_as_ours = any(opening.startswith(data[: len(opening)]) for opening in OPENINGS)
    return opens_as_ours and not is_json(data)
