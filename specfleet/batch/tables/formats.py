"""Chooses the reader and the writer of a table, by its files' names."""

import codecs
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path

import structlog

from specfleet.batch.tables.delimited import DelimitedTable
from specfleet.batch.tables.table import Table
from specfleet.batch.tables.writers import DelimitedWriter, TableWriter
from specfleet.console.files import fatal_on_os_error
from specfleet_common.errors import FatalError

_ZIP = b"PK\x03\x04"
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".parquet")
_SEPARATOR_OF = {".csv": ",", ".tsv": "\t", ".tab": "\t"}

log = structlog.get_logger()


def is_table(file: Path | None) -> bool:
    return _suffix(file) in (*_SEPARATOR_OF, ".xlsx", *_OTHER_SPREADSHEETS)


def is_json_lines(file: Path | None) -> bool:
    return _suffix(file) in (".jsonl", ".ndjson", ".json")


@contextmanager
def open_table(
    source: Path | None, columns: Sequence[str], encoding: str | None, sheet: str | None
) -> Iterator[Table]:
    """Reads a copy, since a pipe can be read only once and a file may be edited meanwhile."""
    name = str(source or "standard input")
    _refuse_other_formats(source)
    with tempfile.NamedTemporaryFile(prefix="specfleet-") as copy:
        with (
            fatal_on_os_error(f"cannot read {name}"),
            source.open("rb") if source else nullcontext(sys.stdin.buffer) as data,
        ):
            shutil.copyfileobj(data, copy)
        copy.seek(0)
        table: Table
        if copy.read(len(_ZIP)) == _ZIP or _suffix(source) == ".xlsx":
            from specfleet.batch.tables.workbook import WorkbookTable

            table = WorkbookTable(Path(copy.name), name, columns, sheet)
        elif sheet is not None:
            raise FatalError(f"--sheet is for a workbook, and {name} is text")
        else:
            table = DelimitedTable(Path(copy.name), name, columns, encoding)
        if table.header.number > 1:
            log.info(f"the header is row {table.header.number}", table=table.name)
        yield table


def writer_for(table: Table, source: Path | None, target: Path | None) -> TableWriter:
    """Gives the writer of a file that opens where the input did. A pipe gets plain UTF-8."""
    _refuse_other_formats(target)
    width = max(row.width for row in chain([table.header], table.rows()))
    if _suffix(target) == ".xlsx":
        from specfleet.batch.tables.workbook_writer import WorkbookWriter

        return WorkbookWriter(table, width)
    separator = _SEPARATOR_OF.get(_suffix(target) if target else _suffix(source), ",")
    if not isinstance(table, DelimitedTable):
        return DelimitedWriter(width, separator, "\r\n", codecs.BOM_UTF8 if target else b"")
    is_converted = _suffix(target) in _SEPARATOR_OF and _suffix(target) != _suffix(source)
    if table.separator and not (is_converted and "\t" in (separator, table.separator)):
        separator = table.separator
    return DelimitedWriter(width, separator, table.line_end, table.mark if target else b"")


def _refuse_other_formats(file: Path | None) -> None:
    if _suffix(file) in _OTHER_SPREADSHEETS:
        raise FatalError(f"{file}: a table should be CSV, TSV or xlsx, and not {_suffix(file)}")


def _suffix(file: Path | None) -> str:
    return file.suffix.lower() if file else ""
