import json

import pytest

from common.errors import FatalError
from specfleet.inputs import read_response_format

SCHEMA = {"type": "string", "enum": ["é"]}
NAMED = {"name": "answer", "schema": SCHEMA}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("value", [SCHEMA, NAMED, {"type": "json_schema", "json_schema": NAMED}])
def test_a_schema_file_opens_bare_or_wrapped_as_people_save_it(tmp_path, value, encoding):
    (file := tmp_path / "s.json").write_text(json.dumps(value, ensure_ascii=False), encoding)
    assert read_response_format(file)["json_schema"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("data", "problem"), [(b'{"a": }', "line 1 column 7"), (b'"\xe9"', "byte 1")]
)
def test_an_unreadable_schema_file_is_named_with_the_place(tmp_path, data, problem):
    (file := tmp_path / "s.json").write_bytes(data)
    with pytest.raises(FatalError, match=f"s.json.*{problem}"):
        read_response_format(file)
