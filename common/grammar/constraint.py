"""Turns the constraint of a request into the source of an llguidance grammar."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from common.errors import RequestError, first_line

MAX_GRAMMAR_BYTES = 2**20


@dataclass(frozen=True)
class Constraint:
    field: str
    kind: Literal["json_schema", "regex", "choice", "grammar"]
    value: Any
    json_whitespace: Literal["fixed", "flexible"] = "fixed"


def translate(constraint: Constraint) -> str:
    value = constraint.value
    try:
        if constraint.kind == "json_schema":
            style = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
            return json.dumps({"grammars": [{"json_schema": {**value, "x-guidance": style}}]})
        if constraint.kind == "regex":
            return LLMatcher.grammar_from_regex(value)
        if constraint.kind == "choice":
            return LLMatcher.grammar_from_lark("start: " + " | ".join(map(json.dumps, value)))
        return LLMatcher.grammar_from_lark(any_to_lark(value))
    except Exception as error:
        raise RequestError("invalid_request", f"{constraint.field}: {first_line(error)}") from None
