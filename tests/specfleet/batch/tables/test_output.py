"""What comes back in CSV, and what a second run does with it."""

import codecs
import json
import subprocess
import sys
import tracemalloc

import pytest
from structlog.testing import capture_logs

from specfleet_common.errors import FatalError
from tests.support.fleet import wait_until


def texts(*cells):
    return [["text"], *([cell] for cell in cells)]


def test_cells_pass_through_unchanged(job):
    cells = ["007", "1,50", "01/02/2024", "a\r\nb\rc", " x ", "=1+1", "NA", "1e5", '"', "\0", ""]
    assert job.write([["text", "v"], *(["a", cell] for cell in cells)]).run() == 0
    assert job.rows() == [["text", "v", "answer", "error"], *(["a", c, "a", ""] for c in cells)]


@pytest.mark.parametrize(
    ("names", "content", "flags", "expected"),
    [
        ("a.csv b.csv", "n;text\n1;é", [], "n;text;answer;error\n1;é;é;\n".encode()),
        ("a.csv b.tsv", "n;text\r\n1;é", [], "n\ttext\tanswer\terror\r\n1\té\té\t\r\n".encode()),
        ("a.TSV b.csv", "n\ttext\n1\té", [], "n,text,answer,error\n1,é,é,\n".encode()),
        ("a.txt b.csv", "T\n\nn;text\n\n1;é", [], "n;text;answer;error\n1;é;é;\n".encode()),
        ("a.csv b.csv", "\ufefftext\né", [], "text,answer,error\né,é,\n".encode("utf-8-sig")),
        (
            "a.csv b.csv",
            "text\né".encode("cp1252"),
            ["--encoding", "cp1252"],
            "text,answer,error\né,é,\n".encode("utf-8-sig"),
        ),
        (
            "a.txt b.txt",
            codecs.BOM_UTF16_LE + "n\ttext\n1\té".encode("utf-16-le"),
            [],
            codecs.BOM_UTF16_LE + "n\ttext\tanswer\terror\n1\té\té\t\n".encode("utf-16-le"),
        ),
    ],
)
def test_the_output_is_saved_as_the_input_was(job, names, content, flags, expected):
    source, output = names.split()
    assert job.write(content, source).run(*flags, output=output) == 0
    assert job.output.read_bytes() == expected


def test_an_answer_is_never_a_formula_and_a_number_stays_one(job):
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", "- item", "\uff1d1", "-5\n=1"]
    plain = ["-5", "+3", "-1.5e3", "-1,50", "a=b"]
    job.write(texts(*formulas, *plain)).run()
    assert [row[1] for row in job.rows()[1:]] == [*(f"'{one}" for one in formulas), *plain]


def test_each_property_gets_a_column_whose_name_is_free(job):
    names = ["Text", "error", "=n", "ok", "list", "none", "absent"]
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {name: {} for name in names}}}}
    answer = (
        '{"Text": " =A1", "error": "007", "=n": -1.50, "ok": true, "list": ["é"], "none": null}'
    )
    assert job.write(texts(answer)).run(schema=schema) == 0
    assert job.rows() == [
        ["text", "Text_2", "error", "'=n", "ok", "list", "none", "absent", "error_2"],
        [answer, "' =A1", "007", "-1.50", "true", '["é"]', "", "", ""],
    ]


@pytest.mark.parametrize(("name", "spelled"), [("a b", "a%20b"), ("a/b", "a~1b")])
def test_a_reference_with_escapes_gives_its_columns(job, name, spelled):
    schema = {"$ref": f"#/$defs/{spelled}", "$defs": {name: {"properties": {"n": {}}}}}
    assert job.write(texts('{"n": 1}')).run(schema=schema) == 0
    assert job.rows() == [["text", "n", "error"], ['{"n": 1}', "1", ""]]


@pytest.mark.parametrize(
    ("schema", "answer", "cells"),
    [
        ({"enum": ["good"]}, '"good"', {"answer": "good"}),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"b": 1}', {"a": "", "b": "1"}),
        (
            {"properties": {"a": {}}, "additionalProperties": True},
            '{"a": 1, "b": 2}',
            {"a": "1", "answer": '{"a": 1, "b": 2}'},
        ),
    ],
)
def test_no_part_of_an_answer_is_left_without_a_column(job, schema, answer, cells):
    job.write(texts(answer)).run(schema=schema)
    assert dict(zip(*job.rows(), strict=True)) == {"text": answer, **cells, "error": ""}


def test_a_failed_row_keeps_its_cells_and_says_why(job):
    job.refused, job.cut = {"1"}, {"2"}
    assert job.write("text,n\n1,a\n\n2,b\n3,c,d\n4\n").run(schema={"type": "integer"}) == 3
    header, *rows = job.rows()
    assert header == ["text", "n", "", "answer", "error"]
    assert ["|".join(row)[:30] for row in rows] == [
        "1|a|||row 2: why",
        "2|b|||row 4: the answer was cu",
        "3|c|d||row 5: 'text' may be ou",
        "4|||4|",
    ]


def test_blank_prompts_and_cut_answers_are_counted_aloud(job):
    job.cut = {"a"}
    with capture_logs() as logs:
        assert job.write("text,n\na,1\n,2\n ,3\n").run(template="{text}") == 0
    counts = {log["event"][:12]: log["rows"] for log in logs if log["event"].startswith("some ")}
    assert counts == {"some rows ar": 2, "some answers": 1}


def test_flags_reach_every_request_and_json_lines_can_be_the_output(job):
    job.write("T\ntext\na\n").run("--system", "s", "--max-tokens", "2", output="out.jsonl")
    record = json.loads(job.output.read_text())
    job.run("--raw")
    chat, raw = job.requests
    assert (record["line"], record["text"], raw["prompt"], chat["max_tokens"]) == (3, "a", "a", 2)
    assert [message["role"] for message in chat["messages"]] == ["system", "user"]


@pytest.mark.parametrize(
    ("name", "flags", "options", "problem"),
    [
        ("in.csv", [], {"template": "{txet} {n}"}, "'txet'.* are 'text', 'n'"),
        ("in.csv", [], {"template": 'As {"a": 1}: {text}'}, "write {{ and }} for braces"),
        ("in.csv", [], {"template": "{{text}}"}, "names no column"),
        ("in.csv", [], {"template": None}, "is a table.*--template"),
        ("in.csv", [], {"output": "in.csv"}, "is the input itself"),
        ("in.csv", [], {"output": "out.xls"}, "CSV, TSV or xlsx"),
        ("in.csv", ["--encoding", "ansi"], {}, "--encoding: 'ansi' is unknown"),
        ("in.csv", ["--sheet", "a"], {}, "--sheet is for a workbook"),
        ("in.csv", ["--raw", "--system", "a"], {}, "--raw skips"),
        ("in.ods", [], {}, "CSV, TSV or xlsx"),
        ("in.xlsx", [], {}, "is not an xlsx workbook"),
        ("in.jsonl", [], {}, "in.jsonl is JSON"),
        ("in.jsonl", [], {"template": None}, "out.csv names a table"),
        ("in.jsonl", ["--raw"], {"template": None}, "--raw is for a table"),
    ],
)
def test_a_wrong_command_sends_and_writes_nothing(job, name, flags, options, problem):
    with pytest.raises(FatalError, match=problem):
        job.write("text,n\na,1\n", name).run(*flags, **options)
    assert (job.requests, list(job.folder.iterdir())) == ([], [job.input])
    assert job.input.read_text() == "text,n\na,1\n"


@pytest.mark.slow
def test_a_rerun_asks_only_for_new_and_failed_rows(job):
    job.refused = {"b"}
    assert job.write("text,n\na,1\nb,2\nc,3\n").run() == 3
    job.refused = set()
    assert job.write("text,n\nc,3\nb,2\nd,4\na,edited\n").run() == 0
    assert job.output.read_text() == "text,n,answer,error\nc,3,c,\nb,2,b,\nd,4,d,\na,edited,a,\n"
    changed_at = job.output.stat().st_mtime_ns
    assert (job.run(), job.output.stat().st_mtime_ns) == (0, changed_at)
    assert sorted(job.prompts) == ["a", "b", "b", "c", "d"]
    job.output.unlink()
    assert (job.run(), len(job.requests)) == (0, 9)


@pytest.mark.slow
def test_a_file_cut_at_any_byte_is_completed(job):
    job.write(texts("a\nb", "é")).run()
    whole = job.output.read_bytes()
    for size in (0, 5, whole.index(b"b"), len(whole) - 5, len(whole) - 1):
        job.output.write_bytes(whole[:size])
        assert (job.run(), job.output.read_bytes(), len(job.requests)) == (0, whole, 2)


def test_answers_to_another_template_are_dropped_only_on_request(job):
    job.write(texts("a", "b")).run()
    saved = job.output.read_bytes()
    with pytest.raises(FatalError, match=r"left as it is.*--drop-stale"):
        job.run(template="x{text}")
    assert job.output.read_bytes() == saved
    job.write(texts("a")).run("--drop-stale")
    assert (job.rows()[1:], len(job.requests)) == ([["a", "a", ""]], 2)


@pytest.mark.parametrize("edit", [lambda data: data + b"note", lambda data: data.upper()])
def test_an_output_that_was_edited_or_is_not_ours_is_never_changed(job, edit):
    job.write(texts("a")).run()
    content = edit(job.output.read_bytes())
    for name in ("out.csv", "other.csv"):
        (job.folder / name).write_bytes(content)
        with pytest.raises(FatalError, match="is left as it is"):
            job.run("--drop-stale", output=name)
        assert job.output.read_bytes() == content
    assert not (job.folder / ".other.csv.resume").exists()


@pytest.mark.slow
def test_a_killed_run_keeps_the_rows_before_and_after_a_slow_one(job):
    job.held = {"c"}
    with job.write(texts(*"abcde")).spawn() as process:
        wait_until(lambda: len(job.requests) == 5)
        wait_until(lambda: job.num_answered == 4)
        wait_until(lambda: not job.redis.keys(f"{job.namespace}:results:*"))
        process.kill()
    assert [row[1] for row in job.rows()] == ["answer", "a", "b"]
    job.held = set()
    assert job.run() == 0
    assert [row[1] for row in job.rows()] == ["answer", *"abcde"]
    assert job.prompts[5:] == ["c"]


@pytest.mark.slow
def test_a_long_table_is_never_held_in_memory(job):
    def peak_of(num_rows):
        # Rows that do not line up are read and written as others are, but need no fleet.
        job.write("text,n\n" + f"a,1,{'x' * 4000}\n" * num_rows)
        tracemalloc.start()
        try:
            assert job.run(output=f"{num_rows}.csv") == 3
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_of(1)  # for the imports
    assert peak_of(1500) - peak_of(150) < job.folder.joinpath("1500.csv").stat().st_size / 4


@pytest.mark.slow
def test_it_works_between_pipes(job):
    job.input = "-"
    with job.spawn(output="-", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        out, _ = process.communicate("n;text\n1;é\n".encode("utf-16"))
    assert (process.returncode, out.decode()) == (0, "n;text;answer;error\n1;é;é;\n")


@pytest.mark.slow
def test_only_a_table_loads_the_table_libraries():
    code = "import sys, specfleet.cli.batch, specfleet.batch.opening; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"clevercsv", "openpyxl", "lxml"}.isdisjoint(loaded)
