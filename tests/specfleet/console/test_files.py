import json

import pytest

from specfleet.console.files import read_json_lines, read_response_format
from specfleet_common.errors import FatalError

SCHEMA = {"type": "string", "enum": ["é"]}
NAMED = {"name": "answer", "schema": SCHEMA}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("value", [SCHEMA, NAMED, {"type": "json_schema", "json_schema": NAMED}])
def test_a_schema_file_opens_bare_or_wrapped_as_people_save_it(tmp_path, value, encoding):
    (file := tmp_path / "s.json").write_text(json.dumps(value, ensure_ascii=False), encoding)
    assert read_response_format(file)["json_schema"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b'{"a": }', "line 1 column 7"),
        (b'"\xe9"', "byte 1"),
        (b"", "it is empty"),
        (b"// mine\n{}", "no comments"),
        (b"```json\n{}\n```", "Markdown fence"),
        (b'{"a": 1,\n}', "comma"),
    ],
)
def test_an_unreadable_schema_file_is_named_with_the_place(tmp_path, data, problem):
    (file := tmp_path / "s.json").write_bytes(data)
    with pytest.raises(FatalError, match=f"s.json.*{problem}"):
        read_response_format(file)


ROWS = [{"prompt": "é\u2028歪"}, {"prompt": "b", "stop": ["x"]}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def read(tmp_path, data):
    (file := tmp_path / "in.jsonl").write_bytes(data)
    return list(read_json_lines(file))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\r\n".join(LINES) + "\r\n\r\n",
        "\r".join(LINES),
        ",\n".join(LINES),
        "\n\ufeff".join(LINES),
        json.dumps(ROWS),
        "\r\n" + json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_lines_read_the_same_however_they_were_saved(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == list(enumerate(ROWS, 1))


@pytest.mark.parametrize(
    "bad", [b"{", b"[oops", b'{"a": "\xe9"}', b"[" * 100_000, b"1" * 5000], ids=len
)
def test_a_bad_line_spoils_only_itself(tmp_path, bad):
    first, second = read(tmp_path, b"\n" + bad + b'\n\n{"a": 1}')
    assert (first[0], type(first[1]), second) == (2, ValueError, (4, {"a": 1}))


def test_a_broken_array_is_refused_with_the_place(tmp_path):
    with pytest.raises(FatalError, match="line 4 column 3"):
        read(tmp_path, b'\n[\n  {"a": 1}\n  {"a": 2}\n]')
