"""CSV and TSV, as people and their spreadsheets save them."""

import codecs
import csv
import io
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet.batch.tables.formats import open_table
from specfleet.batch.tables.prompts import Prompts
from specfleet.batch.tables.template import Template
from specfleet_common.errors import FatalError

ROWS = [["id", "text", "price"], ["007", 'Café; "a", b\nc', "1,50"], ["008", "it's | ok", "2,25"]]
PROMPTS = ['Café; "a", b\nc: 1,50', "it's | ok: 2,25"]


def saved(rows=ROWS, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def ask(folder, content, template="{text}: {price}", encoding=None):
    """Gives each row's prompt, or else its problem."""
    file = folder / "in.csv"
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    prompts = Prompts(Template(template), {}, is_raw=True)
    with open_table(file, prompts.template.columns, encoding, None) as table:
        return [line.problem or line.value["prompt"] for line in prompts.lines(table)]


LAYOUTS = {
    "clean": ROWS,
    "title": [["Orders, March; all"], [], *ROWS],
    "padded title": [["Orders", "", ""], ["", "", ""], ["Exported", "today", ""], *ROWS],
    "empty rows": [ROWS[0], [], ROWS[1], ["", " ", ""], ROWS[2], [], []],
    "case": [["ID", " Text", "PRICE\u00a0"], *ROWS[1:]],
    "offset": [[], *(["", *row, ""] for row in ROWS)],
    "reversed": [row[::-1] for row in ROWS],
    "joined": [*ROWS[:2], ROWS[0], ROWS[2]],
    "joined in another case": [*ROWS[:2], ["ID", "Text", "Price", ""], ROWS[2]],
    "unseen": [ROWS[0], ["007", ' Cafe\u0301;\u00a0"a", b\r\nc ', "1,50"], ROWS[2]],
}


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_separator_gives_the_same_prompts(tmp_path, layout, separator):
    assert ask(tmp_path, saved(LAYOUTS[layout], delimiter=separator)) == PROMPTS


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\r\n" + saved(delimiter=";"),
        saved(quoting=csv.QUOTE_ALL, lineterminator="\r"),
        saved(quoting=csv.QUOTE_ALL).replace('","', '", "'),
        saved().rstrip(),
        *(saved().encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")),
        codecs.BOM_UTF16_BE + saved().encode("utf-16-be"),
    ],
)
def test_every_spelling_of_the_file_gives_the_same_prompts(tmp_path, content):
    assert ask(tmp_path, content) == PROMPTS


@pytest.mark.slow
@settings(max_examples=150)
@given(
    cells=st.lists(st.tuples(*[st.text("a1 ,;\t|\"'\n\r\\", max_size=6)] * 2), max_size=5),
    separator=st.sampled_from(",;\t|"),
)
def test_cells_come_back_whatever_they_hold(tmp_path, cells, separator):
    rows = [["x" + left, right] for left, right in cells]
    file = tmp_path / "in.csv"
    file.write_text(saved([["text", "b"], *rows], delimiter=separator), newline="")
    with open_table(file, ["text"], None, None) as table:
        assert [row.cells for row in table.rows()] == rows


def test_one_column_is_split_at_no_separator(tmp_path):
    content = 'text\n1,50\na; b\n"c, ""d""\ne"\n'
    assert ask(tmp_path, content, "{text}") == ["1,50", "a; b", 'c, "d"\ne']


@pytest.mark.parametrize("title", ["Text", "Text;;"])
def test_a_title_that_is_the_columns_name_is_not_the_header(tmp_path, title):
    assert ask(tmp_path, f"{title}\nid;text;n\n1;a, b;2\n", "{text}") == ["a, b"]


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    content = 'text\tprice\n"Great" cups\t1\n"5 inch\t2\n'
    assert ask(tmp_path, content) == ['"Great" cups: 1', '"5 inch: 2']


def test_a_row_that_does_not_line_up_is_not_asked(tmp_path):
    first, long, short, fine = ask(tmp_path, "text,price,x\na,1,x\nb, c,2,x\nd\ne,3\n")
    assert (first, fine) == ("a: 1", "e: 3")
    assert "has 4 cells and the header 3" in long
    assert short.startswith("'price' is missing")


def test_an_empty_last_cell_does_not_hide_a_row_that_is_too_long(tmp_path):
    long, fine = ask(tmp_path, "price,text,remark\n1,50,a,\n2,b,\n")
    assert "has 4 cells and the header 3" in long
    assert fine == "b: 2"
    assert ask(tmp_path, "price,text\n1,a,\n2,b,\n3,c\n") == ["a: 1", "b: 2", "c: 3"]


@pytest.mark.parametrize(
    ("content", "number"),
    [
        ("name,channel,city\nAnn,phone,Oslo\nBob,email,Rome\nCy,post,Bern\n", 3),
        ("id;channel\n1;email\n2;phone\n", 2),
        ("name,channel\nAnn,email\nBob,email\n", 2),
        ("Email,\nname,channel\nAnn,phone\n", 1),
    ],
)
def test_data_or_a_title_does_not_stand_in_for_a_missing_column(tmp_path, content, number):
    with pytest.raises(FatalError, match=f"does not have.*'channel'.* If row {number} is the"):
        ask(tmp_path, content, "{email}")


@pytest.mark.parametrize(
    "content",
    [
        "Orders\nSaved by,Kit\nid,text\n1,a\n",
        "From,To,By\n\nid,text,2024\n1,a,2\n",
        "Orders\nMarch\ntext\na\n",
        ",text\nfirst,a\n",
        "text,\na,5\n",
    ],
)
def test_one_column_in_the_template_is_enough_to_find_the_header(tmp_path, content):
    assert ask(tmp_path, content, "{text}") == ["a"]


def test_a_cell_that_lists_its_columns_name_is_not_the_header(tmp_path):
    cells = ["hello", "image, text, video", "last"]
    assert ask(tmp_path, "\n".join(["text", *cells]), "{text}") == cells


def test_a_sep_line_is_obeyed_and_is_not_a_row(tmp_path):
    file = tmp_path / "in.csv"
    file.write_text("sep=:\ntext:n\na, b:1\n")
    with open_table(file, ["text"], None, None) as table:
        assert [(row.number, row.cells) for row in table.rows()] == [(2, ["a, b", "1"])]
    with pytest.raises(FatalError, match="are 'Price, net', 'City'"):
        ask(tmp_path, "sep=;\nPrice, net;City\n1,50;Oslo\n", "{price}")


def test_a_cell_that_no_request_can_hold_is_named(tmp_path, monkeypatch, request):
    request.addfinalizer(partial(csv.field_size_limit, csv.field_size_limit()))
    monkeypatch.setattr("specfleet.batch.tables.delimited.MAX_ENTRY_BYTES", 50)
    with pytest.raises(FatalError, match="line 2: a cell has over 50 characters"):
        ask(tmp_path, f"text,price\n{'x' * 51},1\n")


def test_a_columns_name_may_be_anything_and_a_cell_is_no_template(tmp_path):
    content = "a.b,0,Größe: x,n,N,z,z\n{0},2,3,4,5,6,7\n"
    template = '{{"a": {a.b}}} {0} {GRÖSSE:  X} {n}{N}'
    assert ask(tmp_path, content, template) == ['{"a": {0}} 2 3 45']


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "utf-16-le"])
def test_another_encoding_is_read_only_when_named(tmp_path, encoding):
    with pytest.raises(FatalError, match=r"in\.csv is not UTF-8.*--encoding"):
        ask(tmp_path, saved().encode(encoding))
    assert ask(tmp_path, saved().encode(encoding), encoding=encoding) == PROMPTS
    assert ask(tmp_path, saved().encode("utf-8-sig"), encoding=encoding) == PROMPTS


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "is empty"),
        (
            "Title, 1\nid;txt;price\n1;a;1,5\n",
            r"'text'.*\(row 2\) are 'id', 'txt', 'price'; did you",
        ),
        ("Title\na;b;c\n1;x;1,5\n2;y;2,5\n", r"\(row 2\) are 'a', 'b', 'c'$"),
        ("text,price,text\na,1,b\n", "columns 1 and 3 are both named 'text'"),
        ("text,price\nid,text,price\n1,a,2\n", "row 1 and row 2 could each be the header"),
        ("text,price\na,1\nprice,text\n2,b\n", "row 3 is the header again, .* another order"),
        ('sep=;\ntext;price\na;1\n"c;2\n', "line 4: a cell opens with a quote"),
        ('text,price\n"a\nb",1\n"c,2\nd,3\n', "line 4: a cell opens with a quote"),
        ('text\tprice\n"a\nb"\t1\n"c', "line 4: a cell opens with a quote"),
        ('text,price\n"a \\"b\\"",1\n', "line 2: a cell opens with a quote"),
        ("text,price\na,1\n".encode("utf-16-le"), "--encoding utf-16-le"),
        (b"text,price\n" + b"a,1\n" * 9000 + b"Caf\xe9,2", "0xe9 after .*Caf'.*--encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, content, problem):
    with pytest.raises(FatalError, match=problem):
        ask(tmp_path, content)
