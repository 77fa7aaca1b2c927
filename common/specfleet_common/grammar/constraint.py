"""Turns the constraint of a request into the source of an llguidance grammar."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from llguidance import regex_to_lark

from specfleet_common.errors import RequestError, first_line, quote
from specfleet_common.grammar.gbnf.reader import is_gbnf
from specfleet_common.grammar.gbnf.rules import Vocabulary
from specfleet_common.grammar.gbnf.writer import gbnf_to_lark
from specfleet_common.grammar.lark import read_grammar
from specfleet_common.grammar.schema.rewrite import rewrite_schema

MAX_GRAMMAR_BYTES = 2**20
MAX_SOURCE_BYTES = 8 * 2**20

_STYLES: dict[str, dict[str, Any]] = {
    "fixed": {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False},
    "flexible": {"whitespace_pattern": r"[ \t]|\n[ \t]{0,40}"},
}
# With \u a listed name can be written a second way, under which its schema would not apply.
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}


@dataclass(frozen=True)
class Constraint:
    """What a request's output must match, as the request gave it."""

    field: str  # the request field to name in errors
    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any
    json_whitespace: Literal["fixed", "flexible"] = "fixed"


def translate(constraint: Constraint, vocabulary: Vocabulary | None = None) -> str:
    """Returns a constraint's grammar source. It is always the same, so it can key a cache.

    Without a `vocabulary`, the source of GBNF that names tokens is good only as a check.
    """
    with blaming(constraint.field):
        check_size(constraint.value)
        return source_of(_grammar(constraint, vocabulary))


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Names `field` as the one at fault in any refusal raised within."""
    try:
        yield
    except RequestError as error:
        raise RequestError(error.code, str(error), field) from None
    except RecursionError:
        raise RequestError("too_large", "is nested too deeply", field) from None


def source_of(*grammars: dict[str, Any]) -> str:
    """The first is the grammar. It can refer to each of the others as `@name`."""
    source = json.dumps({"grammars": grammars}, ensure_ascii=False)
    if len(source) > MAX_SOURCE_BYTES:
        raise RequestError("too_large", f"expands to over {MAX_SOURCE_BYTES:,} bytes")
    return source


def styled_schema(schema: Any, whitespace: str) -> dict[str, Any]:
    # The rewritten schema holds none of the author's keywords, so only this style counts.
    return rewrite_schema(schema) | {"x-guidance": _STYLES[whitespace] | _ESCAPES}


def check_size(value: Any) -> None:
    try:
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, allow_nan=False)
        size = len(value.encode())
    except (TypeError, ValueError) as error:
        raise RequestError("invalid_request", f"is not valid JSON: {first_line(error)}") from None
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError("too_large", f"has {size:,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}")


def _grammar(constraint: Constraint, vocabulary: Vocabulary | None) -> dict[str, Any]:
    value = constraint.value
    json_schema = partial(styled_schema, whitespace=constraint.json_whitespace)
    if constraint.kind == "json_schema":
        return {"json_schema": json_schema(value)}
    if constraint.kind == "choice":
        return {"lark_grammar": _choice(value)}
    if not isinstance(value, str):
        raise RequestError("invalid_request", f"must be a string, got {quote(value)}")
    if constraint.kind == "regex":
        if (len(value) - len(value.rstrip("\\"))) % 2:
            raise RequestError("invalid_request", "ends in a backslash that escapes nothing")
        # A name tells the compiler that the lines of this Lark are not the author's.
        body = f"/{regex_to_lark(value, 'dw')}/" if value else '""'
        return {"name": "regex", "lark_grammar": f"start: {body}"}
    if is_gbnf(value):
        return {"name": "gbnf", "lark_grammar": gbnf_to_lark(value, vocabulary)}
    return {"lark_grammar": read_grammar(value, json_schema)}


def _choice(choices: Any) -> str:
    if not (isinstance(choices, list) and choices and all(isinstance(c, str) for c in choices)):
        why = f"must be a list of one or more strings, got {quote(choices)}"
        raise RequestError("invalid_request", why)
    # One terminal, so that thousands of choices cost the parser a single item.
    texts = [json.dumps(text, ensure_ascii=False) for text in dict.fromkeys(choices) if text]
    if not texts:
        return 'start: ""'
    options = re.sub("\x7f", r"\\u007f", " | ".join(texts))
    return f"start: CHOICE{'?' * ('' in choices)}\nCHOICE: {options}"
