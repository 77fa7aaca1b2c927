"""Finds a table's header, and the template's columns in it."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import median_high, median_low

from specfleet.batch.tables.table import Row, fold
from specfleet_common.errors import FatalError, did_you_mean, quote

_TOP_ROWS = 100
_TITLE_REACH = 10  # how many rows above its header a title can be
_MAX_NAMES_SHOWN = 60
_NUMBER = re.compile(r"\s*-?[0-9][-0-9.,/: ]*")  # or a date


def top_of(rows: Iterable[Row]) -> list[Row]:
    """Gives the rows among which the header is sought."""
    return list(islice((row for row in rows if row.num_filled), _TOP_ROWS))


def find_header(top: Sequence[Row], columns: Sequence[str], name: str) -> Row | None:
    """Gives the first row that holds the columns, unless it is a title or data with that word."""
    holders = [row for row in top if not _missing(row, columns)]
    if not holders:
        return None
    first = holders[0]
    near = (row for row in holders if row.number <= first.number + _TITLE_REACH)
    wider = next((row for row in near if row.num_filled > first.num_filled), None)
    if wider and (first.num_filled > 1 or _usual_width(top, below=wider) > 1):
        if any(row.num_filled > 1 for row in top[top.index(first) : top.index(wider)]):
            raise FatalError(
                f"{name}: row {first.number} and row {wider.number} could each be the header. "
                "Remove the rows above the header, or name one more column in --template"
            )
        return wider
    # One word can be in a row by chance, but hardly two.
    may_be_chance = len(columns) == 1 and len(holders) < len(top)
    if may_be_chance and (_is_title(first, top) or _is_data(first, top, holders)):
        return None
    return first


def no_header(top: Sequence[Row], columns: Sequence[str], name: str) -> FatalError:
    """Says which column is missing from the row that looks most like a header."""
    if not top:
        return FatalError(f"{name} is empty")
    usual = median_high(row.num_filled for row in top)
    likely = min(
        (row for row in top if _missing(row, columns)),
        key=lambda row: (len(_missing(row, columns)), row.num_filled < usual),
    )
    names = [cell.strip() for cell in likely.cells if cell.strip()]
    missing = _missing(likely, columns)[0]
    shown = ", ".join(map(quote, names[:_MAX_NAMES_SHOWN]))
    shown += ", ..." * (len(names) > _MAX_NAMES_SHOWN)
    hint = "; write {{ and }} for braces" if '"' in missing else did_you_mean(missing, names, 0.7)
    if holder := next((row for row in top if not _missing(row, columns)), None):
        hint = (
            f". If row {holder.number} is the header, remove the rows above it and give each "
            "column a name"
        )
    return FatalError(
        f"--template names the column {quote(missing)}, which {name} does not have. "
        f"Its columns (row {likely.number}) are {shown}{hint}"
    )


def place_of(column: str, header: Row, name: str) -> int:
    """Gives a column's index. Of names that differ only in case, the exact one is meant."""
    places = [n for n, cell in enumerate(header.cells) if fold(cell) == fold(column)]
    places = [n for n in places if header.cells[n].strip() == column] or places
    if len(places) > 1:
        raise FatalError(
            f"{name}: columns {places[0] + 1} and {places[1] + 1} are both named {quote(column)}; "
            "rename one, so that --template can tell them apart"
        )
    return places[0]


def _missing(row: Row, columns: Sequence[str]) -> list[str]:
    names = set(map(fold, row.cells)) - {""}
    return [column for column in columns if fold(column) not in names]


def _is_title(row: Row, top: Sequence[Row]) -> bool:
    """Whether it is a lone cell at the left of a wider table, which has a header of its own."""
    if row.num_filled > 1 or _usual_width(top, below=row) < 2:
        return False
    header = next(one for one in top if one.number > row.number and one.num_filled > 1)
    is_at_left = not "".join(header.cells[: row.width - 1]).strip()
    return is_at_left and not _has_number(header)


def _is_data(row: Row, top: Sequence[Row], holders: Sequence[Row]) -> bool:
    """Whether it goes on from a table above it.

    Details of an export, such as "Saved by,Kit", are as wide as a table of two columns. So a
    narrow row also needs a number in it, or its word again in a later row.
    """
    above = reversed(top[: top.index(row)])
    touching = (one for gap, one in enumerate(above, 1) if one.number == row.number - gap)
    if not any(one.num_filled >= row.num_filled for one in touching):
        return False
    return row.num_filled > 2 or _has_number(row) or any(one.cells != row.cells for one in holders)


def _usual_width(top: Sequence[Row], *, below: Row) -> int:
    return median_low([row.num_filled for row in top if row.number > below.number] or [0])


def _has_number(row: Row) -> bool:
    return any(map(_NUMBER.fullmatch, row.cells))
