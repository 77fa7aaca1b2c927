"""The output when it is a table. Its `.resume` file stays, with every answer."""

import os
from collections.abc import Iterator, Sequence
from typing import IO

import structlog

from specfleet.batch.output import OutputFile
from specfleet.batch.pending import PendingRecords
from specfleet.batch.records import OutputRecord
from specfleet.batch.tables.answers import AnswerColumns, Cell
from specfleet.batch.tables.table import Row, Table
from specfleet.batch.tables.writers import TableWriter
from specfleet.console.terminal import harmless
from specfleet_common.errors import FatalError

log = structlog.get_logger()


class TableOutput(OutputFile):
    """Writes the table from its start in every run, but leaves alone what is right already.

    A table has no room for digests, so its records all stay pending. What is written is noted with
    them first: a file that is not the start of those notes has been changed by someone else.
    """

    def __init__(
        self,
        file: IO[bytes],
        name: str,
        pending: PendingRecords,
        *,
        can_resume: bool,
        table: Table,
        columns: AnswerColumns,
        writer: TableWriter,
    ) -> None:
        super().__init__(file, name, pending, can_resume=can_resume)
        self._header: Row | None = table.header  # until it is written
        self._rows = table.rows()
        self._columns = columns
        self._writer = writer
        self._offset = 0
        self._num_cut = 0
        if can_resume and not self._is_ours():
            raise FatalError(
                f"{name} is left as it is: specfleet batch did not write it, or it has changed "
                "since. Choose another output, or remove that file to start afresh"
                + "; make it an empty file to get the earlier answers back"
                * any(pending)
            )

    def records(self, start: int = 0) -> Iterator[tuple[int | None, OutputRecord]]:
        return iter(())

    def append(self, record: OutputRecord) -> None:
        self._start()
        self._num_cut += record.fields.get("finish_reason") == "length"
        self._add(next(self._rows), self._columns.cells(record))

    def finish(self) -> None:
        self._start()
        self._put(self._writer.finish())
        if self._num_cut:
            log.warning(
                "some answers were cut off by --max-tokens or the context", rows=self._num_cut
            )
        if self.can_resume:
            self._cut_here()
            self.pending.end_run()
            self.pending.sync()
            os.fsync(self._file.fileno())

    def _start(self) -> None:
        if header := self._header:
            self._header = None
            self._add(header, self._columns.names(header))

    def _add(self, row: Row, answers: Sequence[Cell]) -> None:
        data = self._writer.add(row, answers)
        is_shown = self._file.isatty()
        self._put(harmless(data.decode(errors="replace")).encode() if is_shown else data)

    def _put(self, data: bytes) -> None:
        if not self.can_resume:
            self._write(data)
            return
        self._file.seek(self._offset)
        if self._file.read(len(data)) != data:
            self._cut_here()
            self.pending.note_written(self._offset, data)
            self._write(data)
        self._offset += len(data)

    def _cut_here(self) -> None:
        if self._file.seek(0, os.SEEK_END) > self._offset:
            self._file.truncate(self._file.seek(self._offset))

    def _is_ours(self) -> bool:
        self._file.seek(0)
        for data in self.pending.written():
            if not data.startswith(self._file.read(len(data))):
                return False
        return not self._file.read(1)
