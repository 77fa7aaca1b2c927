"""The output file. At every moment it holds the records of the input's first lines, in order."""

import fcntl
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from specfleet.batch.pending import PendingRecords
from specfleet.batch.records import OPENINGS, OutputRecord
from specfleet.console.files import fatal_on_os_error, is_json
from specfleet_common.errors import FatalError

_MAX_LINE_BYTES = 2**28  # so that a model's weights, named by mistake, are not read whole


class OutputFile:
    """The output, with the records that wait for their turn in it."""

    def __init__(
        self, file: IO[bytes], name: str, pending: PendingRecords, *, can_resume: bool
    ) -> None:
        self.name = name
        self.pending = pending
        self.can_resume = can_resume
        self._file = file
        self._end: int | None = None

    def records(self, start: int = 0) -> Iterator[tuple[int | None, OutputRecord]]:
        """Yields each record with the offset of its end, or None if a kill cut its newline."""
        if not self.can_resume:
            return
        self._file.seek(start)
        number = 0
        while data := self._file.readline(_MAX_LINE_BYTES):
            number += 1
            is_whole = data.endswith(b"\n")
            if record := OutputRecord.parse(data):
                yield self._file.tell() if is_whole else None, record
            elif data.strip() and (is_whole or not _is_torn_record(data)):
                raise FatalError(
                    f"{self.name} is left as it is: its line {number} is not one that "
                    "specfleet batch wrote. Choose another output, or remove that file"
                )

    def keep_until(self, end: int) -> None:
        """Drops the rest at the next write, so a run that cannot start leaves the file whole."""
        self._end = end if self.can_resume else None

    def append(self, record: OutputRecord) -> None:
        """Writes a pending record, whose turn it is."""
        self._cut()
        self._write(record.encode())
        self.pending.remove(record.digest)

    def finish(self) -> None:
        self._cut()
        if self.can_resume:
            os.fsync(self._file.fileno())
        self.pending.clear()

    def _write(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FatalError(f"cannot write {self.name}: {error.strerror}") from None

    def _cut(self) -> None:
        if self._end is not None and self._file.seek(0, os.SEEK_END) > self._end:
            self.pending.sync()  # it has the only other copy
            self._file.truncate(self._file.seek(self._end))
        self._end = None


@contextmanager
def open_output(
    path: Path | None, source: Path | None, kind: Callable[..., OutputFile] = OutputFile
) -> Iterator[OutputFile]:
    """Opens and locks the output; None is a standard stream. Only a regular file can resume."""
    name = str(path or "standard output")
    with suppress(OSError):
        status = path.stat() if path else os.fstat(1)
        is_input = os.path.samestat(status, source.stat() if source else os.fstat(0))
        if is_input and stat.S_ISREG(status.st_mode):
            raise FatalError(f"{name} is the input itself; choose another output")
    is_new = path is not None and not path.exists()
    can_resume = path is not None and (is_new or path.is_file())
    with ExitStack() as stack:
        mode = "a+b" if can_resume else "wb"
        file = stack.enter_context(_open(path, mode)) if path else sys.stdout.buffer
        resume_file = None
        if path and can_resume:
            _lock(file, name)
            resume_file = (real := path.resolve()).with_name(f".{real.name}.resume")
        pending = stack.enter_context(closing(PendingRecords(resume_file)))
        if is_new:
            pending.clear()  # removing the output is how to start again
        yield kind(file, name, pending, can_resume=can_resume)


@contextmanager
def _open(path: Path, mode: str) -> Iterator[IO[bytes]]:
    with fatal_on_os_error(f"cannot write {path}"):
        file = path.open(mode)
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
