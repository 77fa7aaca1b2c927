"""Reads CSV and TSV, a row at a time."""

import codecs
import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low

from specfleet.batch.tables.header import find_header, no_header, top_of
from specfleet.batch.tables.table import Row, rows_below
from specfleet.console.files import byte_order_mark, open_text
from specfleet_common.errors import FatalError
from specfleet_common.protocol.entry import MAX_ENTRY_BYTES

_SEPARATORS = (",", ";", "\t", "|")
# In a table of one column, Excel quotes only its own locale's separator. Others are text.
_NO_SEPARATOR = "\uffff"
_SAMPLE_CHARS = 2**14
# A first line that names the separator. A spreadsheet obeys it, and does not show it.
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[\r\n]', re.IGNORECASE)


@dataclass(frozen=True)
class _Dialect:
    """How a file's text splits into cells."""

    separator: str
    is_spaced: bool = False  # a space follows each separator
    has_quotes: bool = True


class DelimitedTable:
    """A CSV or TSV file. The library finds its separator, among those that give it a header."""

    def __init__(self, file: Path, name: str, columns: Sequence[str], encoding: str | None) -> None:
        self.name = name
        self._file = file
        self._encoding = encoding
        csv.field_size_limit(MAX_ENTRY_BYTES)
        with open_text(file, encoding, name=name) as text:
            sample = text.read(_SAMPLE_CHARS)
        with file.open("rb") as data:
            # Answers may not fit another encoding, and Excel takes UTF-8 only with its mark.
            self.mark = byte_order_mark(data.read(4)) or (codecs.BOM_UTF8 if encoding else b"")
        self.line_end = found[0] if (found := re.search("\r\n?|\n", sample)) else "\n"
        self._named_separator = found[1] if (found := _SEP_LINE.match(sample)) else None
        self._dialect = self._find_dialect(sample, columns)
        top = self._top(self._dialect)
        if not (header := find_header(top, columns, name)):
            if "\0" in sample:
                raise FatalError(
                    f"{name} is not UTF-8 text. If it is UTF-16 without a byte-order mark, "
                    "pass --encoding utf-16-le"
                )
            raise no_header(top, columns, name)
        self.header = header
        # Some programs end every row but the header with a separator.
        self._usual_length = median_low(
            [len(row.cells) for row in top if row.number > header.number] or [0]
        )

    @property
    def separator(self) -> str | None:
        """None for a table of one column."""
        return None if self._dialect.separator == _NO_SEPARATOR else self._dialect.separator

    def rows(self) -> Iterator[Row]:
        """Yields the rows. One that does not line up with the header has that as its problem."""
        width = len(self.header.cells)
        for row in rows_below(self.header, self._read(self._dialect, strict=True), self.name):
            counts = f"the row has {len(row.cells)} of the header's {width} cells"
            problems = dict.fromkeys(range(len(row.cells), width), f"is missing: {counts}")
            if row.width > width or len(row.cells) > max(width, self._usual_length):
                problem = (
                    f"may be out of place: the row has {len(row.cells)} cells and the header "
                    f"{width}. Put quotes round a cell that holds {self.separator!r}"
                )
                problems = dict.fromkeys(range(width), problem)
            yield replace(row, problems=problems)

    def _find_dialect(self, sample: str, columns: Sequence[str]) -> _Dialect:
        from clevercsv import Detector  # slow to import, and JSON lines do not need it

        separators = self._named_separator or _SEPARATORS
        dialects = {separator: self._dialect_with(separator) for separator in separators}
        headers = {
            separator: header
            for separator, dialect in dialects.items()
            if (header := find_header(self._top(dialect), columns, self.name))
        }
        splitting = [separator for separator, header in headers.items() if len(header.cells) > 1]
        if headers and not splitting:
            return _Dialect(_NO_SEPARATOR)
        candidates = splitting or list(separators)
        found = Detector().detect(sample.replace("\0", ""), delimiters=candidates)
        separator = found.delimiter if found else None
        dialect = dialects[separator if separator in candidates else candidates[0]]
        if dialect.separator == "\t" and not self._widths(dialect):
            bare = replace(dialect, has_quotes=False)  # as databases write TSV
            return bare if len(self._widths(bare)) == 1 else dialect
        return dialect

    def _dialect_with(self, separator: str) -> _Dialect:
        plain = _Dialect(separator)
        firsts = [row.cells[1] for row in self._top(plain) if row.num_filled > 1]
        is_spaced = bool(firsts) and all(cell.startswith(" ") for cell in firsts)
        return replace(plain, is_spaced=is_spaced)

    def _widths(self, dialect: _Dialect) -> set[int]:
        """The numbers of cells that rows have; none if the file's quotes do not pair up."""
        with suppress(_QuoteError):
            return {len(row.cells) for row in self._read(dialect, strict=True) if row.num_filled}
        return set()

    def _top(self, dialect: _Dialect) -> list[Row]:
        def readable() -> Iterator[Row]:
            with suppress(_QuoteError):  # under a wrong separator, one cell can swallow the file
                yield from self._read(dialect, strict=False)

        return top_of(readable())

    def _read(self, dialect: _Dialect, *, strict: bool) -> Iterator[Row]:
        with open_text(self._file, self._encoding, name=self.name) as text:
            reader = csv.reader(
                text,
                delimiter=dialect.separator,
                skipinitialspace=dialect.is_spaced,
                quoting=csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE,
                strict=strict,
            )
            if self._named_separator:
                text.readline()
            line = first_line = 2 if self._named_separator else 1
            try:
                for number, cells in enumerate(reader, 1):
                    yield Row(number, cells)
                    line = first_line + reader.line_num
            except csv.Error as error:
                if "field limit" in str(error):
                    raise _QuoteError(
                        f"{self.name}, line {line}: a cell has over {MAX_ENTRY_BYTES} characters, "
                        "or a quote that never closes"
                    ) from None
                raise _QuoteError(
                    f"{self.name}, line {line}: a cell opens with a quote and does not end with "
                    'one. Put quotes round the whole cell, and write each quote in it as ""'
                ) from None


class _QuoteError(FatalError):
    """A quoted cell has no clear end, so neither has its row."""
