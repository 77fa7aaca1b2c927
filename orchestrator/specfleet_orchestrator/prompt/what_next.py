"""Tells the model what its grammar will allow. Barred from what it wants, it does what is nearest.

Asked for words that are masked, it makes the same call again, and so for ever. Barred from a call,
it writes what looks most like one.
"""

import json
from itertools import islice

from specfleet_common.model.tool_formats import ToolFormat
from specfleet_common.protocol.request import Request

NO_CALL = "Do not call a tool."
IN_WORDS = "Now answer my question in plain words, using this."
_IN_WORDS_OR_CALL = "Unless you need another tool, answer in plain words, using this."
_IN_JSON = (
    "Now answer my question with only a JSON object like {shape}, using this. "
    "Do not call a tool again."
)
_IN_JSON_OR_CALL = "Unless you need another tool, answer with only a JSON object like {shape}."
_PASS_ON = "Now pass this on to another tool. Do not repeat a call."
_CALL_NEXT = "Now make the next tool call that is needed. Do not repeat a call."
_MAX_SHOWN_NAMES = 32


def after_results(request: Request, form: ToolFormat) -> str:
    """Gives the sentence for the end of a chat's last results.

    A model that was trained with tools needs none while it is free to call or to answer in words,
    unless its template has no place for calls: SmolLM3, when it thinks, would repeat its call.
    """
    knows_tools = form.kind != "list"
    if request.must_call:
        return _CALL_NEXT if knows_tools else _PASS_ON
    if shape := _shape_of_answer(request):
        may_call = knows_tools and request.callable_tools
        return (_IN_JSON_OR_CALL if may_call else _IN_JSON).format(shape=shape)
    if not knows_tools:
        return IN_WORDS
    if request.tools and not request.callable_tools:
        return NO_CALL
    return "" if form.shows_calls else _IN_WORDS_OR_CALL


def _shape_of_answer(request: Request) -> str:
    constraint = request.constraint()
    if not constraint or constraint.kind != "json_schema":
        return ""
    names = constraint.value.get("properties") if isinstance(constraint.value, dict) else None
    shown = islice(names if isinstance(names, dict) else (), _MAX_SHOWN_NAMES)
    members = ", ".join(f"{json.dumps(name, ensure_ascii=False)}: ..." for name in shown)
    return f"{{{members or '...'}}}"
