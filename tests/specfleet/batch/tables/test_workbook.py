"""xlsx, in and out. XlsxWriter, which shares no code with the reader, writes the inputs."""

from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from zipfile import ZipFile

import pytest
import xlsxwriter
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from specfleet_common.errors import FatalError


@contextmanager
def workbook(job, **options):
    job.input = job.folder / "in.xlsx"
    with xlsxwriter.Workbook(job.input, options) as book:
        yield book


def values(job, **options):
    return list(load_workbook(job.output, **options).worksheets[0].values)


@pytest.mark.parametrize("date_1904", [False, True])
def test_a_cell_is_read_as_its_user_sees_it(job, date_1904):
    cells = [
        ("007", "@", "007"),
        (7, "000", "007"),
        (12345678, "00000\\-0000", "012345678"),
        (1067, '"D-"00000', "01067"),
        (12, "General", "12"),
        (0.1 + 0.2, "General", "0.3"),
        (0.075, "0.0%", "7.5%"),
        (5, '0" %"', "5"),
        (True, "General", "TRUE"),
        (date(2024, 2, 1), "dd.mm.yyyy", "2024-02-01"),
        (datetime(2024, 2, 1, 9, 30), "m/d/yy h:mm", "2024-02-01 09:30:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05:00"),
        ("a\r\nb", "General", "a\r\nb"),
    ]
    with workbook(job, date_1904=date_1904) as book:
        (sheet := book.add_worksheet()).write(0, 0, "text")
        for row, (value, number_format, _) in enumerate(cells, 1):
            sheet.write(row, 0, value, book.add_format({"num_format": number_format}))
    assert job.run() == 0
    assert [row[0] for row in job.rows()[1:]] == [shown for _, _, shown in cells]


def test_the_workbook_comes_back_whole_with_answers_beside_its_rows(job):
    with workbook(job) as book:
        sheet = book.add_worksheet("Data")
        sheet.merge_range("A1:F1", "Orders")
        sheet.write_row("A3", ["Text", "sum"], book.add_format({"bold": True}))
        sheet.merge_range("A4:A5", "a")
        sheet.write_formula("B4", "=1+2", value=3)
        sheet.write("B5", 4)
        sheet.write_blank("C5", None, book.add_format({"italic": True}))
        sheet.write_blank("H5", None, book.add_format({"italic": True}))
        sheet.write_row("A7", ["b", 5])
        sheet.insert_textbox("J1", "a shape")
        book.add_worksheet("Notes").write("A1", "kept")
    assert job.run(template="{text}{sum}", output="out.xlsx") == 0
    rows = [row[:4] for row in values(job, data_only=True) if any(row)]
    assert rows == [
        ("Orders", None, None, None),
        ("Text", "sum", "answer", "error"),
        ("a", 3, "a3", None),
        (None, 4, "a4", None),
        ("b", 5, "b5", None),
    ]
    sheet = load_workbook(job.output)["Data"]
    assert (sheet["B4"].value, sheet["C3"].font.b, sheet["H5"].font.i) == ("=1+2", True, True)
    with ZipFile(job.input) as before, ZipFile(job.output) as after:
        changed = [name for name in before.namelist() if before.read(name) != after.read(name)]
    assert changed == ["xl/worksheets/sheet1.xml"]
    assert (job.run(template="{text}{sum}", output="out.xlsx"), len(job.requests)) == (0, 3)


def test_answers_go_beyond_cells_that_show_nothing(job):
    for name in ("merged.xlsx", "formula.xlsx"):
        with workbook(job) as book:
            (sheet := book.add_worksheet()).write_column("A1", ["text", "a"])
            if name == "merged.xlsx":
                sheet.merge_range("B2:C2", "")
            else:
                sheet.write_formula("C2", '=" "', value=" ")
        job.run(output=name)
        assert [row[3] for row in values(job)] == ["answer", "a"]


def test_answers_have_types_and_text_stays_text(job):
    answers = ['"=1+1"', "-5", "1.5", "true", '"007"', '"#N/A"', "12345678901234567891", "1e999"]
    job.write([["text", "v"], *([answer, "=2"] for answer in answers)])
    assert job.run(schema={}, output="out.xlsx") == 0
    _, *rows = load_workbook(job.output).active.rows
    assert {(row[1].value, row[1].data_type) for row in rows} == {("=2", "s")}
    assert [(row[2].value, row[2].data_type) for row in rows] == [
        *[("=1+1", "s"), (-5, "n"), (1.5, "n"), (True, "b"), ("007", "s"), ("#N/A", "s")],
        *[("12345678901234567891", "s"), ("1e999", "s")],
    ]


@pytest.mark.slow
def test_plain_answers_keep_what_xml_cannot_hold_and_say_what_a_cell_cannot(job):
    job.write([["text"], ["-5"], ["007"], ["a\x1b<_x0041_"], ["x" * 20_000]]).run(output="a.xlsx")
    assert [row[1] for row in values(job)[1:3]] == [-5, "007"]
    assert unescape(values(job)[3][1]) == "a\x1b<_x0041_"
    job.run(template="{text}{text}", output="b.xlsx")
    assert values(job)[4][2].startswith("cut to the 32767 characters")
    with pytest.raises(FatalError, match=r"row 2: .* write CSV instead"):
        job.write([["text"], ["x" * 40_000]]).run(output="c.xlsx")


def test_a_formula_that_was_never_calculated_is_not_asked(job):
    with workbook(job) as book:
        (sheet := book.add_worksheet()).write("A1", "text")
        sheet.write_formula("A2", "=1+2", value="")
    assert (job.run(), job.requests) == (3, [])
    assert job.rows()[1][2].startswith("row 2: 'text' is a formula with no saved value")


@pytest.mark.slow
def test_the_sheet_is_the_one_with_the_columns_or_else_is_named(job):
    with workbook(job) as book:
        book.add_worksheet("Read me").write("A1", "Exported today")
        book.add_worksheet("May").write_column("B2", ["text", "a"])
        (june := book.add_worksheet("June")).write_column("A1", ["text", "b"])
        june.write_column("B1", ["more", "c"])
    for flags, template, problem in [
        ([], "{text}", "the sheets 'May', 'June' each have .* --sheet"),
        (["--sheet", "July"], "{text}", "no sheet 'July'; it has 'Read me', 'May', 'June'"),
        ([], "{other}", r"sheet 'June'.* are 'text', 'more'"),
    ]:
        with pytest.raises(FatalError, match=problem):
            job.run(*flags, template=template)
    job.run("--sheet", "may", output="may.xlsx")
    assert load_workbook(job.output)["May"]["C3"].value == "a"
    job.run(template="{more}")
    assert job.prompts == ["a", "c"]
