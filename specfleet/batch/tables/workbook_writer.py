"""Writes answers into an xlsx workbook: a copy of the input, or a new one."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from zipfile import ZIP_DEFLATED, ZipFile

from lxml import etree
from openpyxl import Workbook
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter
from openpyxl.worksheet.cell_range import CellRange

from specfleet.batch.tables.answers import Cell, Number
from specfleet.batch.tables.table import Row, Table
from specfleet.batch.tables.workbook import WorkbookTable
from specfleet_common.errors import FatalError

_MAX_ROWS = 2**20
_MAX_CELL_CHARS = 32_767
_MAX_DIGITS = 15
_MAIN = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_KEEP_SPACES = {"{http://www.w3.org/XML/1998/namespace}space": "preserve"}
# What XML cannot hold is written as _xHHHH_, and so is the start of text that looks like that.
_ESCAPED = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_NEW_PART = "xl/worksheets/sheet1.xml"


class WorkbookWriter:
    """Adds cells to one sheet's XML, and copies every other part of the workbook as it is.

    openpyxl would save it without its formulas' values, its shapes, and parts of its charts.
    """

    def __init__(self, table: Table, width: int) -> None:
        self._is_new = not isinstance(table, WorkbookTable)
        if isinstance(table, WorkbookTable):
            self._original = io.BytesIO(table.file.read_bytes())
            self._part = table.part
        else:
            _check_fit(table)
            self._original = io.BytesIO()
            self._part = _NEW_PART
            Workbook().save(self._original)
        with ZipFile(self._original) as archive:
            self._sheet = etree.fromstring(archive.read(self._part))
        (self._data,) = self._sheet.iterfind(f"{_MAIN}sheetData")
        self._rows: dict[int, etree._Element] = {}
        number = 0
        for element in self._data:
            number = int(element.get("r", number + 1))
            self._rows[number] = element
        self._width = max([width, *self._columns_in_use(table.header.number)])
        self._is_header = True
        self._last_column = 1

    def add(self, row: Row, answers: Sequence[Cell]) -> bytes:
        if self._is_new:
            number = len(self._rows) + 1
            self._rows[number] = etree.SubElement(self._data, f"{_MAIN}row", r=str(number))
            self._put(number, 1, row.cells[: self._width])
        else:
            number = row.number
        self._put(number, self._width + 1, _fitting(answers))
        self._is_header = False
        return b""

    def finish(self) -> bytes:
        for size in self._sheet.iterfind(f"{_MAIN}dimension"):
            size.set("ref", f"A1:{get_column_letter(self._last_column)}{max(self._rows)}")
        sheet = etree.tostring(self._sheet, encoding="UTF-8", xml_declaration=True, standalone=True)
        result = io.BytesIO()
        with ZipFile(self._original) as original, ZipFile(result, "w") as copy:
            for part in original.infolist():
                data = sheet if part.filename == self._part else original.read(part)
                copy.writestr(part, data, ZIP_DEFLATED)
        return result.getvalue()

    def _columns_in_use(self, top: int) -> Iterator[int]:
        """Yields them from row `top` down. A merged cell or a formula may show nothing."""
        for merge in self._sheet.iterfind(f"{_MAIN}mergeCells/{_MAIN}mergeCell"):
            _, _, right, bottom = CellRange(merge.get("ref", "")).bounds
            if bottom >= top:
                yield right
        for number, row in self._rows.items():
            if number >= top:
                yield from (column for column, cell in _cells_of(row).items() if len(cell))

    def _put(self, number: int, first_column: int, values: Sequence[Cell]) -> None:
        """Sets cells of a row. A new header cell looks like the one to its left."""
        row = self._rows[number]
        cells = _cells_of(row)
        left = cells.get(first_column - 1) if self._is_header else None
        for column, value in enumerate(values, first_column):
            if value != "":
                cells[column] = _cell(value, None if left is None else left.get("s"))
        for column, cell in cells.items():
            cell.set("r", f"{get_column_letter(column)}{number}")
        row[:] = [cells[column] for column in sorted(cells)]
        row.attrib.pop("spans", "")
        self._last_column = max([self._last_column, *cells])


def _cells_of(row: etree._Element) -> dict[int, etree._Element]:
    cells = {}
    column = 0
    for cell in row.iterfind(f"{_MAIN}c"):
        column = coordinate_to_tuple(name)[1] if (name := cell.get("r")) else column + 1
        cells[column] = cell
    return cells


def _cell(value: Cell, style: str | None) -> etree._Element:
    """Makes a cell that has a type, so that no text is taken for a formula, a number or a date."""
    cell = etree.Element(f"{_MAIN}c", {"s": style} if style else {})
    if isinstance(value, bool):
        cell.set("t", "b")
        etree.SubElement(cell, f"{_MAIN}v").text = str(int(value))
    elif isinstance(value, Number) and _is_exact(value):
        etree.SubElement(cell, f"{_MAIN}v").text = value.strip()
    else:
        cell.set("t", "inlineStr")
        text = etree.SubElement(etree.SubElement(cell, f"{_MAIN}is"), f"{_MAIN}t", _KEEP_SPACES)
        text.text = _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
    return cell


def _is_exact(number: Number) -> bool:
    """Whether a spreadsheet can hold it. One with more digits is written as text."""
    with suppress(ArithmeticError):
        return Decimal(f"{float(number):.{_MAX_DIGITS}g}") == Decimal(number)
    return False


def _fitting(answers: Sequence[Cell]) -> list[Cell]:
    """Cuts an answer that no cell can hold, and says so in the last, which is the error."""
    cut = [
        str(one)[:_MAX_CELL_CHARS] if len(str(one)) > _MAX_CELL_CHARS else one for one in answers
    ]
    if cut[:-1] != list(answers[:-1]):
        cut[-1] = f"cut to the {_MAX_CELL_CHARS} characters that a cell holds; CSV has no limit"
    return cut


def _check_fit(table: Table) -> None:
    for count, row in enumerate(table.rows(), 2):
        if count > _MAX_ROWS or max(map(len, row.cells)) > _MAX_CELL_CHARS:
            raise FatalError(
                f"{table.name}, row {row.number}: a sheet holds {_MAX_ROWS} rows, and a cell "
                f"{_MAX_CELL_CHARS} characters; write CSV instead"
            )
