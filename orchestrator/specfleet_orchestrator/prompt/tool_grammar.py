"""The grammar of a reply that may hold tool calls."""

import json
from collections.abc import Callable
from typing import Any

from specfleet_common.errors import RequestError
from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import blaming, check_size, source_of, styled_schema
from specfleet_common.model.tool_formats import ToolFormat
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.tool_arguments import arguments_schema

_ANY_TEXT = "/(?s:.*)/"


def untagged_heads(request: Request, form: ToolFormat) -> list[str]:
    """Gives the openings that make a reply a call with no tag. None if JSON could open so too."""
    if form.kind != "llama3" or (request.tool_choice == "auto" and request.constraint()):
        return []
    return [form.head(tool.function.name) for tool in request.callable_tools]


def translate_calls(request: Request, form: ToolFormat, compiler: GrammarCompiler) -> str:
    def check(schema: dict[str, Any]) -> None:
        compiler.compile(source_of({"json_schema": schema}), "the schema")

    try:
        compiler.compile(source := _source(request, form, lambda _: None), "tools")
    except RequestError:
        # Only now is it worth compiling the schemas one by one, to find those that fail.
        return _source(request, form, check)
    return source


def _source(request: Request, form: ToolFormat, check: Callable[[dict[str, Any]], None]) -> str:
    calls = []
    for tool in request.callable_tools:
        with blaming(f"tools[{request.tools.index(tool)}].function.parameters"):
            schema = arguments_schema(tool.function, request.json_whitespace, check)
        calls.append(f'{_term(form.head(tool.function.name))} %json {json.dumps(schema)} "}}"')
    rules = {"call": "\n  | ".join(calls), "calls": _calls(request, form)}
    opener, heads = _term(form.opener), untagged_heads(request, form)
    if request.tool_choice != "auto":
        rules["start"] = f"{opener}{'?' * bool(heads)} calls"
    elif constraint := request.constraint():
        with blaming(constraint.field):
            check_size(constraint.value)
            check(schema := styled_schema(constraint.value, request.json_whitespace))
        rules["start"] = f"{opener} calls | %json {json.dumps(schema)}"
    elif heads:
        rules["TEXT"] = f"{_ANY_TEXT} & ~(({' | '.join(map(_term, heads))}) {_ANY_TEXT})"
        rules["start"] = f"TEXT? | (TEXT? {opener})? calls"
    elif isinstance(form.opener, int):
        rules["start"] = f"{_ANY_TEXT}? ({opener} calls)?"
    else:
        rules["opened[lazy]"] = f"{_ANY_TEXT} {opener}"
        rules["start"] = f"{_ANY_TEXT}? | opened calls"
    with blaming("tools"):
        return source_of({"lark_grammar": "\n".join(map(": ".join, rules.items()))})


def _calls(request: Request, form: ToolFormat) -> str:
    """Writes the rule for what follows the first opener."""
    opener, closer = _term(form.opener), _term(form.closer)
    before, between, after = {
        "hermes": (r'"\n"', rf'"\n" {closer} "\n" {opener} "\n"', rf'"\n" {closer}'),
        "list": ('"["', '", "', f'"]" {closer}'),
        "llama3": ("", '"; "', ""),
    }[form.kind]
    # As in OpenAI's API, a tool that is chosen by name is called once.
    may_repeat = request.parallel_tool_calls and isinstance(request.tool_choice, str)
    return f"{before} call {f'({between} call)*' * may_repeat} {after}"


def _term(marker: int | str) -> str:
    return f"<[{marker}]>" if isinstance(marker, int) else json.dumps(marker)
