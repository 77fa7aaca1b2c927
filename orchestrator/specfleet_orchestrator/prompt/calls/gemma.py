"""Writes a tool's arguments in Gemma 4's notation: `{city:<|"|>Paris<|"|>,days:[1,2]}`.

Names are bare, a token stands for the quote, nothing is escaped, and there is no whitespace.
"""

import json
import re

from specfleet_common.errors import RequestError
from specfleet_orchestrator.prompt.calls.any_order import Json, Values
from specfleet_orchestrator.prompt.calls.terms import ANY_TEXT, literal, marker, one_of, regex
from specfleet_orchestrator.prompt.calls.unquoted import (
    ANY_VALUE,
    UnquotedWriter,
    constants,
    string_terminal,
)

# Any other name stands in quotes.
_BARE_NAME = r"""[^:,{}\[\]\n "'][^:,{}\[\]\n]*"""


class GemmaWriter(UnquotedWriter):
    """Leaves only numbers to llguidance."""

    def __init__(self, schema: Json, values: Values, quote: int) -> None:
        super().__init__(schema, values)
        self._quote = marker(quote)
        self._comma = '","'

    def _value(self, schema: Json | bool) -> str:
        if isinstance(schema, bool):
            return self._rule("true", ANY_VALUE)
        return self._rule(schema["$ref"], self._options(schema))

    def _option(self, name: str, option: Json) -> str | None:
        if values := constants(option):
            return one_of(map(self._constant, values))
        if option["type"] == "string":
            return self._quoted(name.upper(), string_terminal(option))
        if option["type"] == "object":
            return self._any_object(name, option)
        term = super()._option(name, option)
        if option["type"] == "array" and not term:
            raise RequestError("too_large", "has too many items with schemas of their own")
        return term

    def _member(self, key: str, schema: Json | bool) -> str:
        return f"{self._key(key)} {self._value(schema)}"

    def _other_member(self, name: str, keys: str, schema: Json | bool) -> str:
        self._lines.append(f'{name}_BARE: ({keys} & {regex(_BARE_NAME)}) ":"')
        return f'({name}_BARE | {self._quoted(name, keys)} ":") {self._value(schema)}'

    def _quoted(self, name: str, terminal: str) -> str:
        """Gives the term for a text in quotes.

        llguidance panics where only a special token can follow a terminal that it has not seen
        end, as when a pattern and a length leave no next letter. So a NUL may follow too, which
        the reader drops.
        """
        if terminal == ANY_TEXT:
            return f"{self._quote} {ANY_TEXT} {self._quote}"
        self._lines.append(rf"{name}: {terminal} & /[^\x00]*/")
        return rf'{self._quote} {name} "\u0000"? {self._quote}'

    def _key(self, key: str) -> str:
        """The template writes every name bare, but the model may quote one such as `-n`."""
        bare = [literal(f"{key}:")] if re.fullmatch(_BARE_NAME, key) else []
        quoted = [] if key.isidentifier() else [f'{self._constant(key)} ":"']
        return one_of(bare + quoted)

    def _constant(self, value: object) -> str:
        if isinstance(value, str):
            return f"{self._quote} {literal(value) if value else ''} {self._quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._constant(item)}" for key, item in value.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return '("null" | "None")' if value is None else literal(json.dumps(value))
