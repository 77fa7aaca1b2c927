"""Writes a tool's arguments as XML parameters, as Qwen3.5 and Qwen3-Coder do.

    <parameter=city>
    Paris
    </parameter>

A string stands as it is, and any other value as JSON. So `12` may be either, and the schema says
which. Where it allows both, a first line that looks like JSON of an allowed type is JSON, and no
string may start with such a line. The reader of the output is given the same rule.
"""

import json
import re
from collections import defaultdict

from specfleet_common.errors import RequestError, quote
from specfleet_common.model.tool_formats import (
    PYTHON_WORDS,
    XML_FUNCTION_END,
    XML_NAME_END,
    XML_NO_VALUE,
    XML_PARAMETER,
    XML_PARAMETER_END,
)
from specfleet_orchestrator.prompt.calls.any_order import Json, Values, Writer
from specfleet_orchestrator.prompt.calls.terms import ANY_TEXT, literal, one_of, regex
from specfleet_orchestrator.prompt.calls.unquoted import (
    ANY_VALUE,
    UnquotedWriter,
    constants,
    string_terminal,
)

_END, _END_LINE = literal(XML_PARAMETER_END), literal(XML_PARAMETER_END.strip())
# Any bytes follow the newline. With `ANY_TEXT` there, the complement would keep broken UTF-8, and
# llguidance would search all of a `maxLength` for it, and give up in the middle of an answer.
_MORE_LINES = r'("\n" ~/[^\s\S]/)?'
_INTEGER = "-?(0|[1-9][0-9]*)"
_FIRST_LINES = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _INTEGER,
    "number": _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[.*",
    "object": r"\{.*",
}
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_IN_PYTHON = {word: python for python, word in PYTHON_WORDS.items()}


class XmlWriter(UnquotedWriter):
    """Writes the parameters and the function's end. Values within a parameter are JSON's."""

    _open = ""
    _close = literal(XML_FUNCTION_END)

    def __init__(self, schema: Json, values: Values) -> None:
        super().__init__(schema, values)
        self._comma = ""
        self._bodies: dict[tuple[str, str], str] = {}
        self.json_lines = self._find_json_lines()

    def _find_json_lines(self) -> tuple[dict[str, str], str]:
        """Reads all the schema's branches, since a value comes before it shows which one holds."""
        listed: dict[str, list[Json | bool]] = defaultdict(list)
        unlisted: list[Json | bool] = []
        branches = self._options(self._schema)
        for branch in branches:
            for key, value in branch["properties"].items():
                listed[key].append(value)
        for branch in branches:
            others = [*branch.get("patternProperties", {}).values()]
            others = others or [branch["additionalProperties"]]
            unlisted += others
            for key in listed.keys() - branch["properties"].keys():
                listed[key] += others
        lines = {key: self._json_line(schemas) for key, schemas in listed.items()}
        return lines, self._json_line(unlisted)

    def _json_line(self, schemas: list[Json | bool]) -> str:
        types = set()
        for option in (option for schema in schemas for option in self._alternatives(schema)):
            others = (value for value in constants(option) if not isinstance(value, str))
            types |= {option.get("type"), *(_TYPES.get(type(value), "null") for value in others)}
        return "|".join(line for kind, line in _FIRST_LINES.items() if kind in types)

    def _alternatives(self, schema: Json | bool) -> list[Json]:
        return ANY_VALUE * schema if isinstance(schema, bool) else self._options(schema)

    def _option(self, name: str, option: Json) -> str | None:
        return self._any_object(name, option)

    def _value(self, schema: Json | bool) -> str:
        return self._rule("arguments", self._alternatives(schema))

    def _member(self, key: str, schema: Json | bool) -> str:
        if XML_NAME_END in key:
            raise RequestError("invalid_request", f"no XML parameter can be named {quote(key)}")
        head = literal(XML_PARAMETER + key + XML_NAME_END)
        return f"{head} {self._body(schema, self.json_lines[0][key])}"

    def _other_member(self, name: str, keys: str, schema: Json | bool) -> str:
        """A name that another branch lists is read by that name's rule, so it keeps apart."""
        listed, line = self.json_lines
        apart = [literal(key) for key, other in listed.items() if other != line]
        keys += r" & /[^<>\n]+/" + (f" & ~{one_of(apart)}" if apart else "")
        self._lines.append(f"{name}: {literal(XML_PARAMETER)} ({keys}) {literal(XML_NAME_END)}")
        return f"{name} {self._body(schema, line)}"

    def _body(self, schema: Json | bool, json_line: str) -> str:
        """Gives the rule for a parameter's value and its end."""
        key = json.dumps(schema), json_line
        if key in self._bodies:
            return self._bodies[key]
        name = self._bodies[key] = f"body{len(self._bodies)}"
        terms, words, others = [], [], []
        for place, option in enumerate(self._alternatives(schema)):
            if values := constants(option):
                words += [word for value in values for word in _spellings(value, json_line)]
            elif option["type"] == "string":
                terms.append(self._string(f"{name}_{place}", option, json_line))
            else:
                others.append(option)
        if words:
            self._lines.append(f"{name.upper()}_WORD: {one_of(map(literal, words))} {_END}")
            terms.append(f"{name.upper()}_WORD")
        if others:
            definitions = self._schema["$defs"] | {"value": {"anyOf": others}}
            inner = self._schema | {"$ref": "#/$defs/value", "$defs": definitions}
            self._lines.append(f"{name}_json: {Writer(inner, self._values).write()}")
            terms.append(f"{name}_json {_END}")
        if not terms:
            raise RequestError("invalid_request", "has a constant that no XML parameter can hold")
        self._lines.append(f"{name}: {' | '.join(terms)}")
        return name

    def _string(self, name: str, option: Json, json_line: str) -> str:
        """Gives the rule for a string and its end, which must be the first end that is written.

        A lazy rule stops there if the string so far is valid, so ends are barred only where it
        may not be.
        """
        terms = [string_terminal(option)]
        may_be_unfinished = "allOf" in option or option.get("minLength")
        if may_be_unfinished:
            terms.append(f'~(({ANY_TEXT} "\\n")? {_END_LINE} {_MORE_LINES})')
        if json_line:
            terms.append(f"~({regex(json_line)} {_MORE_LINES})")
        if_empty = "" if may_be_unfinished else f" | {literal(XML_NO_VALUE)}"
        self._lines.append(f"{name.upper()}: ({' & '.join(terms)}) {_END}{if_empty}")
        self._lines.append(f"{name}[lazy]: {name.upper()}")
        return name


def _spellings(value: object, json_line: str) -> list[str]:
    """Gives the ways to write a constant. A string that would be read as another value has none."""
    if not isinstance(value, str):
        text = json.dumps(value, ensure_ascii=False)
        return [text, *([_IN_PYTHON[text]] if text in _IN_PYTHON else [])]
    looks_like_json = json_line and re.fullmatch(json_line, value.partition("\n")[0])
    return [] if looks_like_json or XML_PARAMETER_END in f"\n{value}\n" else [value]
