"""The columns that a table gains, and a row's cells in them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from specfleet.batch.records import OutputRecord
from specfleet.batch.tables.table import Row, fold
from specfleet_common.errors import quote
from specfleet_common.grammar.schema.references import follow

# Spreadsheets keep 15 digits, and would drop the zeros of 007.
_PLAIN_NUMBER = re.compile(r"-?(?=[0-9.]{1,15}\Z)(0|[1-9][0-9]*)(\.[0-9]*[1-9])?")
_OPEN_KEYWORDS = ("additionalProperties", "unevaluatedProperties", "patternProperties")


class Number(str):
    """A number, as the model spelled it."""


Cell = str | bool


class AnswerColumns:
    """A column for each of the schema's properties, or else `answer`; and then `error`.

    A schema that allows further properties gets `answer` too, with the whole object.
    """

    def __init__(self, response_format: dict[str, Any] | None) -> None:
        self._is_json = response_format is not None
        schema = response_format["json_schema"]["schema"] if response_format else {}
        parts = list(_parts(schema, schema, []))
        lists = (one.get(key) for one in parts for key in ("properties", "required"))
        names = (name for some in lists if isinstance(some, dict | list) for name in some)
        self._properties = list(dict.fromkeys(names))
        is_open = any(one.get(key, False) is not False for one in parts for key in _OPEN_KEYWORDS)
        self._has_whole = is_open or not self._properties

    def names(self, header: Row) -> list[str]:
        """Names the columns. One whose name is taken gets a number, as in `answer_2`."""
        taken = set(map(fold, header.cells))
        names = []
        for wanted in [*self._properties, *["answer"] * self._has_whole, "error"]:
            choices = (wanted if n == 1 else f"{wanted}_{n}" for n in count(1))
            names.append(next(name for name in choices if fold(name) not in taken))
            taken.add(fold(names[-1]))
        return names

    def problem_with(self, text: str, finish_reason: str) -> str | None:
        """Says why an answer cannot fill the columns."""
        if not self._is_json:
            return None
        if finish_reason == "length":
            return f"the answer was cut off; raise --max-tokens. It is {quote(text)}"
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            fits = isinstance(value, dict) and value.keys() <= set(self._properties)
            if self._has_whole or fits or value is None:
                return None
        return f"the answer does not fit the schema's columns: {text}"

    def cells(self, record: OutputRecord) -> list[Cell]:
        if record.error:
            return [*[""] * (len(self._properties) + self._has_whole), record.error]
        text = record.fields["text"]
        if not self._is_json:
            return [Number(text) if _PLAIN_NUMBER.fullmatch(text.strip()) else text, ""]
        value = json.loads(text)
        spelled = json.loads(text, parse_int=Number, parse_float=Number)
        known = value if isinstance(value, dict) else {}
        cells = [_cell(known[n], spelled[n]) if n in known else "" for n in self._properties]
        return [*cells, *[_cell(value, spelled)] * self._has_whole, ""]


def _cell(value: Any, spelled: Any) -> Cell:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else spelled


def _parts(schema: Any, root: Any, seen: list[int]) -> Iterator[dict[str, Any]]:
    """Yields a schema, and those that it refers to or is combined from."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.append(id(schema))
    yield schema
    inner = [one for key in ("allOf", "anyOf", "oneOf") for one in schema.get(key, ())]
    inner += [schema.get("then"), schema.get("else")]
    if (reference := schema.get("$ref", "")).startswith("#/"):
        with suppress(LookupError, TypeError, ValueError):
            *_, (_, target) = follow(root, reference)
            inner.insert(0, target)
    for one in inner:
        yield from _parts(one, root, seen)
