"""Turns rows and their answers into the bytes of a CSV or TSV file."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from specfleet.batch.tables.answers import Cell
from specfleet.batch.tables.table import Row
from specfleet.console.files import MARKS

# A spreadsheet may skip blanks before a formula, and East Asian ones take the wide signs too.
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"\s*[-+]([0-9]+([.,][0-9]+)*|\.[0-9]+)([eE][-+]?[0-9]+)?%?\s*")


class TableWriter(Protocol):
    """Takes the header and then each row. Each call gives the bytes that the file gains."""

    def add(self, row: Row, answers: Sequence[Cell]) -> bytes: ...

    def finish(self) -> bytes: ...


@dataclass
class DelimitedWriter:
    """Writes CSV or TSV, with the answers after `width` cells."""

    width: int
    separator: str
    line_end: str
    mark: bytes
    _is_started: bool = False

    def add(self, row: Row, answers: Sequence[Cell]) -> bytes:
        cells = [*row.cells, *[""] * self.width][: self.width]
        line = io.StringIO()
        # It quotes only the line breaks that are in its own line end, so it keeps that of CRLF.
        csv.writer(line, delimiter=self.separator).writerow([*cells, *map(_inert, answers)])
        text = line.getvalue().removesuffix("\r\n") + self.line_end
        opening = b"" if self._is_started else self.mark
        self._is_started = True
        return opening + text.encode(MARKS.get(self.mark, "utf-8"), "backslashreplace")

    def finish(self) -> bytes:
        return b""


def _inert(answer: Cell) -> str:
    """Puts an apostrophe before text that a spreadsheet would run."""
    if isinstance(answer, bool):
        return str(answer).lower()
    return f"'{answer}" if _FORMULA.match(answer) and not _NUMBER.fullmatch(answer) else answer
