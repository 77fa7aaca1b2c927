"""A table as the rest of a batch sees it, whatever file it came from."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from specfleet_common.errors import FatalError


@dataclass(frozen=True)
class Row:
    """A row's cells as text. Its number is the one that a spreadsheet shows."""

    number: int
    cells: list[str]
    problems: Mapping[int, str] = field(default_factory=dict)  # why a cell cannot go in a prompt
    merged: Mapping[int, str] = field(default_factory=dict)  # the text that a cell above lends it

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """The number of cells up to the last that holds something."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


class Table(Protocol):
    """A header, and the rows below it. They can be read more than once."""

    name: str
    header: Row

    def rows(self) -> Iterator[Row]: ...


def fold(name: str) -> str:
    """Gives a column's name without its letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("\ufeff", "").split())


def rows_below(header: Row, rows: Iterable[Row], name: str) -> Iterator[Row]:
    """Yields the rows that ask something: not empty ones, nor the header again, as `cat` leaves."""
    names = _names(header)
    for row in rows:
        if row.number <= header.number or not row.num_filled:
            continue
        if row.num_filled == 1 or sorted(found := _names(row)) != sorted(names):
            yield row
        elif found != names:
            raise FatalError(
                f"{name}: row {row.number} is the header again, with its columns in another "
                "order. Put the rows from there on in a file of their own"
            )


def _names(row: Row) -> list[str]:
    return [fold(cell) for cell in row.cells[: row.width]]
