"""Writes a request's grammar, with as much of its tools' schemas as compiles."""

import json
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from specfleet_common.errors import RequestError, invalid, quote
from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import (
    blaming,
    check_size,
    source_of,
    styled_schema,
    translate,
)
from specfleet_common.grammar.greedy import without_greed
from specfleet_common.model.tool_formats import GEMMA_QUOTE, JsonLines, ToolFormat
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.calls.any_order import Json, Values, Writer
from specfleet_orchestrator.prompt.calls.arguments import arguments_schema
from specfleet_orchestrator.prompt.calls.frames import reply_rules, text_without_calls
from specfleet_orchestrator.prompt.calls.gemma import GemmaWriter
from specfleet_orchestrator.prompt.calls.harmony import harmony_rules
from specfleet_orchestrator.prompt.calls.terms import ANY_TEXT, marker, one_of
from specfleet_orchestrator.prompt.calls.xml import XmlWriter

Check = Callable[[Json], None]

_NOT_JSON = ("xml", "gemma")
_NAME_ENDS = {"gemma": "{", "harmony": " "}
_FLEXIBLE = styled_schema({"type": "object"}, "flexible")["x-guidance"]
# Only the child knows which parts of the schemas it kept, so what the reader of XML needs of them
# comes back with the source, under a key that llguidance ignores.
_LINES_KEY = '{"json_lines": '


def write_grammar(
    pickled: bytes, form: ToolFormat | None, compiler: GrammarCompiler, *, is_continued: bool
) -> str:
    """Gives the source of a pickled request's grammar. It runs in a child of the `GrammarPool`.

    A raw prompt has no format. A continued reply starts within a message that the prompt opens.
    """
    request: Request = pickle.loads(pickled)
    if form and request.callable_tools:
        return translate_calls(request, form, compiler, is_continued=is_continued)
    if not (constraint := request.constraint()):
        assert form
        if form.kind == "harmony":
            return _joined(form, harmony_rules(form, {}, ANY_TEXT, is_continued=is_continued))
        return _joined(form, {"reply": "TEXT?", "TEXT": text_without_calls(request, form)})
    source = translate(constraint, compiler.vocabulary)
    source = without_greed(source) if constraint.kind == "grammar" else source
    if not form or form.kind != "harmony" or is_continued:
        return source
    compiler.compile(source, constraint.field)  # alone, so that a refusal names its own lines
    answer = json.loads(source)["grammars"][0] | {"name": "answer"}
    return _joined(form, harmony_rules(form, {}, "@answer", is_continued=False), answer)


def json_lines_of(source: str) -> JsonLines:
    """Reads back how a grammar for XML parameters tells JSON from strings."""
    lines: JsonLines = json.JSONDecoder().raw_decode(source, len(_LINES_KEY))[0]
    return lines


def translate_calls(
    request: Request, form: ToolFormat, compiler: GrammarCompiler, *, is_continued: bool = False
) -> str:
    def check_json(schema: Json) -> None:
        compiler.compile(source_of({"json_schema": schema}), "the schema")

    def check(schema: Json) -> None:
        if form.kind not in _NOT_JSON:
            return check_json(schema)
        term = _writer(form, schema, values := Values()).write()
        alone = source_of({"name": "tool", "lark_grammar": f"start: {term}"}, *values.grammars)
        compiler.compile(alone, "the schema")
        return None

    def write(schemas: list[Json], check: Check, *, keeps_order: bool = False) -> str:
        answer = _answer(request, check)
        with blaming("tools"):
            return _source(request, form, schemas, answer, is_continued, keeps_order)

    def in_any_order_if_it_compiles(schemas: list[Json]) -> str | None:
        with suppress(RequestError):
            compiler.compile(source := write(schemas, _unchecked), "tools")
            return source
        return None

    unchecked = None
    with suppress(RequestError):
        unchecked = _schemas(request, form, _unchecked)
    if unchecked and (source := in_any_order_if_it_compiles(unchecked)):
        return source
    # Only now is it worth compiling the schemas one by one, to find those that fail.
    schemas = _schemas(request, form, check)
    source = in_any_order_if_it_compiles(schemas) if schemas != unchecked else None
    return source or write(schemas, check_json, keeps_order=form.kind not in _NOT_JSON)


def _unchecked(schema: Json) -> None:
    """Leaves a schema to be compiled with the rest of the grammar."""


def _schemas(request: Request, form: ToolFormat, check: Check) -> list[Json]:
    schemas = []
    places = {id(tool): place for place, tool in enumerate(request.tools)}
    whitespace = _whitespace(request, form)
    for tool in request.callable_tools:
        field = f"tools[{places[id(tool)]}].function"
        if (end := _NAME_ENDS.get(form.kind)) and end in tool.function.name:
            raise invalid(f"{field}.name", f"this model's calls end a name at {quote(end)}")
        with blaming(f"{field}.parameters"):
            schemas.append(arguments_schema(tool.function, whitespace, check))
    return schemas


def _whitespace(request: Request, form: ToolFormat) -> str:
    """gpt-oss writes compact JSON, and its template spaced, so under `auto` it may write either."""
    if form.kind == "harmony" and not request.must_call:
        return "flexible"
    return "fixed" if form.kind in _NOT_JSON else request.json_whitespace


def _answer(request: Request, check: Check) -> str | None:
    """Gives the term for a reply that is no call, if there may be one."""
    if request.must_call:
        return None
    if not (constraint := request.constraint()):
        return ANY_TEXT
    with blaming(constraint.field):
        check_size(constraint.value)
        check(schema := styled_schema(constraint.value, request.json_whitespace))
    return f"%json {json.dumps(schema)}"


def _writer(form: ToolFormat, schema: Json, values: Values) -> Writer:
    if form.kind == "gemma":
        return GemmaWriter(schema, values, form.tokens[GEMMA_QUOTE])
    return (XmlWriter if form.kind == "xml" else Writer)(schema, values)


def _source(
    request: Request,
    form: ToolFormat,
    schemas: list[Json],
    answer: str | None,
    is_continued: bool,
    keeps_order: bool,
) -> str:
    values = Values()
    lines: JsonLines = {}

    def term(name: str, schema: Json) -> str:
        if keeps_order:
            return f"%json {json.dumps(schema)}"
        if isinstance(writer := _writer(form, schema, values), XmlWriter):
            lines[name] = writer.json_lines
        return writer.write()

    names = [tool.function.name for tool in request.callable_tools]
    tools = dict(zip(names, schemas, strict=True))
    arguments = {name: term(name, schema) for name, schema in tools.items()}
    if form.kind == "harmony":
        rules = harmony_rules(form, arguments, answer, is_continued=is_continued)
    else:
        loose = tools if form.kind == "llama3" and answer == ANY_TEXT else {}
        spaced = {name: term(name, one | {"x-guidance": _FLEXIBLE}) for name, one in loose.items()}
        rules = reply_rules(request, form, arguments, spaced, answer)
    source = _joined(form, rules, *values.grammars)
    return f"{_LINES_KEY}{json.dumps(lines)}, {source[1:]}" if lines else source


def _joined(form: ToolFormat, rules: dict[str, str], *others: dict[str, Any]) -> str:
    stop = f"{one_of(map(marker, form.stops))}?" if form.stops else ""
    lines = [f"start: reply {stop}", *map(": ".join, rules.items())]
    return source_of({"lark_grammar": "\n".join(lines)}, *others)
