"""Reads the sheet of an xlsx workbook that holds the template's columns."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from lxml import etree
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

from specfleet.batch.tables.header import find_header, no_header, top_of
from specfleet.batch.tables.table import Row, fold, rows_below
from specfleet_common.errors import FatalError, first_line, quote

_UNCALCULATED = "is a formula with no saved value; open the workbook in a spreadsheet, and save it"
# What a number format shows as it stands, such as the dashes of a postal code's 00000-0000.
_LITERALS = re.compile(r'"[^"]*"|\\.|[- ()]')


class WorkbookTable:
    """One sheet, held in memory, with each cell as text and each formula as its saved value."""

    def __init__(self, file: Path, name: str, columns: Sequence[str], sheet: str | None) -> None:
        self.file = file
        try:
            with (
                warnings.catch_warnings(action="ignore"),  # of the parts that it does not read
                file.open("rb") as data,
                closing(load_workbook(data, read_only=True, data_only=True)) as values,
                closing(load_workbook(data, read_only=True)) as formulas,
            ):
                chosen, self.header = _choose(_candidates(values, sheet, name), columns, name)
                self.name = _name_of(chosen, name)
                self.part: str = chosen._worksheet_path  # its file in the archive
                self._rows = list(_read(chosen, formulas[chosen.title]))
            self._lend_merged_cells()
        except FatalError:
            raise
        except Exception as error:  # a damaged part can fail in any way
            raise FatalError(
                f"{name} is not an xlsx workbook, or is damaged or has a password: "
                f"{first_line(error)}"
            ) from None

    def rows(self) -> Iterator[Row]:
        return rows_below(self.header, self._rows, self.name)

    def sheet_xml(self) -> etree._Element:
        with ZipFile(self.file) as archive:
            return etree.fromstring(archive.read(self.part))

    def _lend_merged_cells(self) -> None:
        """A cell that is merged down a column shows in all its rows, but is saved in the first."""
        lent: dict[int, dict[int, str]] = defaultdict(dict)
        for merge in self.sheet_xml().iterfind("{*}mergeCells/{*}mergeCell"):
            left, top, _, bottom = CellRange(merge.get("ref", "")).bounds
            if self.header.number < top <= len(self._rows):
                text = "".join(self._rows[top - 1].cells[left - 1 : left])
                for number in range(top + 1, min(bottom, len(self._rows)) + 1):
                    lent[number][left - 1] = text
        for number, merged in lent.items():
            self._rows[number - 1] = replace(self._rows[number - 1], merged=merged)


def _candidates(workbook: Any, title: str | None, name: str) -> list[Any]:
    if title is None:
        return [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    if named := [sheet for sheet in workbook.worksheets if fold(sheet.title) == fold(title)]:
        return named
    raise FatalError(f"{name} has no sheet {quote(title)}; it has {_titles(workbook.worksheets)}")


def _choose(sheets: list[Any], columns: Sequence[str], name: str) -> tuple[Any, Row]:
    tops = {sheet: top_of(_read(sheet, sheet)) for sheet in sheets}
    headers = {
        sheet: header
        for sheet, top in tops.items()
        if (header := find_header(top, columns, _name_of(sheet, name)))
    }
    if len(headers) > 1:
        raise FatalError(
            f"{name}: the sheets {_titles(list(headers))} each have the template's columns; "
            "choose one with --sheet"
        )
    if not headers:
        fullest = max(tops, key=lambda sheet: sum(row.num_filled for row in tops[sheet]))
        raise no_header(tops[fullest], columns, _name_of(fullest, name))
    return headers.popitem()


def _read(values: Any, formulas: Any) -> Iterator[Row]:
    """Reads a sheet that was opened twice: for its saved values, and for its formulas."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs write a wrong size
    for number, (saved, typed) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        cells = [_text_of(cell.value, cell.number_format or "") for cell in saved]
        problems = {}
        for n, (value, formula) in enumerate(zip(saved, typed, strict=True)):
            # A formula whose saved value is empty text has the type "str".
            if formula.data_type == "f" and value.value is None and value.data_type != "str":
                cells[n] = str(getattr(formula.value, "text", formula.value))
                problems[n] = _UNCALCULATED
        yield Row(number, cells, problems)


def _text_of(value: object, number_format: str) -> str:
    """Spells a cell in a way that no locale changes. Leading zeros and percent signs are kept."""
    places = _LITERALS.sub("", number_format)
    match value:
        case None:
            return ""
        case str():
            return unescape(value)
        case bool():
            return str(value).upper()
        case datetime():
            return str(value.date() if value.time() == time() else value)
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case int() | float() if "%" in places:
            return f"{value * 100:.15g}%"
        case int() if re.fullmatch("0+", places):
            return str(value).zfill(len(places))
        case float():
            return f"{value:.15g}"
    return str(value)


def _name_of(sheet: Any, name: str) -> str:
    return f"{name} (sheet {quote(sheet.title)})" if len(sheet.parent.worksheets) > 1 else name


def _titles(sheets: list[Any]) -> str:
    return ", ".join(quote(sheet.title) for sheet in sheets)
