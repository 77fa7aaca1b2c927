"""Puts a chat's earlier calls, results and reasoning into the shape that its template takes.

The texts are marked already, so a tag that is written here becomes the model's own token.
"""

import json
import re
from collections import deque
from collections.abc import Callable
from itertools import groupby
from typing import Any

from specfleet_common.model.tool_formats import (
    CLOSE_TAG,
    GEMMA_CALL,
    GEMMA_OPEN,
    MISTRAL_ID_LENGTH,
    OPEN_TAG,
    START,
    ToolFormat,
)
from specfleet_orchestrator.output.calls import mistral_id
from specfleet_orchestrator.prompt.turns import is_reply

Json = dict[str, Any]

_MISTRAL_ID = re.compile(f"[a-zA-Z0-9]{{{MISTRAL_ID_LENGTH}}}")
# Gemma's template writes an assistant's text after the results of its calls, and then opens no
# turn for the reply. So the text travels in the first call's name, between two of these.
_FENCE = "\U000f0003"
_FENCED = re.compile(f"({re.escape(GEMMA_OPEN + GEMMA_CALL)}){_FENCE}([^{_FENCE}]*){_FENCE}")
# It also takes a parameter with one of these names for a keyword, and leaves it out of the tool's
# declaration. So such a name travels with this after it.
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_DISGUISE = "\U000f0004"
_DISGUISED = re.compile(f"({'|'.join(_KEYWORDS)}){_DISGUISE}")
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_NO_THOUGHT = f"<|channel|>analysis<|message|><|end|>{START}assistant"


def fit_history(form: ToolFormat, messages: list[Json]) -> list[Json]:
    steps: dict[str, list[Callable[[list[Json]], list[Json]]]] = {
        "hermes": [] if form.shows_calls else [_calls_in_content],
        "llama3": [_one_call_a_message],
        "xml": [_named_arguments],
        "mistral": [_with_mistral_ids],
        "mistral_list": [_with_mistral_ids],
        "gemma": [_named_arguments, _replies_joined, _results_beside_calls],
        "harmony": [_with_thinking, _one_call_a_message],
    }
    for step in steps.get(form.kind, ()):
        messages = step(messages)
    return messages


def fit_options(form: ToolFormat, tools: list[Json], variables: Json) -> tuple[list[Json], Json]:
    """Gives the tools as a template can print them, and harmony one of its three efforts."""
    if form.kind == "gemma":
        return _with_names_disguised(tools), variables
    if form.kind != "harmony":
        return tools, variables
    is_off = variables.get("enable_thinking") is False
    if isinstance(effort := variables.get("reasoning_effort", "none" if is_off else None), str):
        variables = variables | {"reasoning_effort": _EFFORTS.get(effort, effort)}
    return list(map(_with_printable_defaults, tools)), variables


def finish_prompt(form: ToolFormat, text: str, variables: Json) -> str:
    """Does to a rendering what its template cannot."""
    if form.kind == "gemma":
        return _DISGUISED.sub(r"\1", _FENCED.sub(r"\2\1", text))
    is_off = variables.get("enable_thinking") is False
    if form.kind == "harmony" and is_off and text.endswith(f"{START}assistant"):
        return text + _NO_THOUGHT
    return text


def _with_names_disguised(value: Any, *, has_names: bool = False) -> Any:
    if isinstance(value, list):
        return list(map(_with_names_disguised, value))
    if not isinstance(value, dict):
        return value
    disguised = {}
    for key, item in value.items():
        name = key + _DISGUISE if has_names and key in _KEYWORDS else key
        disguised[name] = _with_names_disguised(item, has_names=name == "properties")
    return disguised


def _with_printable_defaults(tool: Json) -> Json:
    """The template adds the default of a choice to a string, and so fails on any other."""
    parameters = tool["function"]["parameters"]
    if not isinstance(properties := parameters.get("properties"), dict):
        return tool
    printable = {
        name: schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
        for name, schema in properties.items()
        if isinstance(schema, dict)
        and (schema.get("enum") or schema.get("oneOf"))
        and not isinstance(schema.get("default", ""), str)
    }
    parameters = parameters | {"properties": properties | printable}
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _with_function(call: Json, **fields: object) -> Json:
    return call | {"function": call["function"] | fields}


def _calls_in_content(messages: list[Json]) -> list[Json]:
    """Writes calls as Hermes does, and results in its tags, for a template that shows neither."""
    written = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in run)
            written.append({"role": "tool", "content": "\n".join(results)})
            continue
        for message in run:
            calls = (call["function"] for call in message.get("tool_calls", ()))
            parts = [f"{OPEN_TAG}\n{json.dumps(c, ensure_ascii=False)}\n{CLOSE_TAG}" for c in calls]
            written.append(message | {"content": message["content"] + "\n".join(parts)})
    return written


def _named_arguments(messages: list[Json]) -> list[Json]:
    """Gives a name to arguments that are no object, such as those that were cut short."""

    def named(call: Json) -> Json:
        given = call["function"]["arguments"]
        return call if isinstance(given, dict) else _with_function(call, arguments={"text": given})

    return [
        one | {"tool_calls": list(map(named, one["tool_calls"]))} if "tool_calls" in one else one
        for one in messages
    ]


class _OpenCalls:
    """The calls of the last turn that have no result yet."""

    def __init__(self, calls: list[Json]) -> None:
        self._by_id: dict[str | None, deque[int]] = {}
        for place, call in enumerate(calls):
            self._by_id.setdefault(call.get("id"), deque()).append(place)

    def answered_by(self, result: Json) -> int | None:
        """Gives the place of the result's call: by its id, or else the first that has none."""
        places = self._by_id.get(result.get("tool_call_id")) or self._by_id.get(None)
        return places.popleft() if places else None


def _with_mistral_ids(messages: list[Json]) -> list[Json]:
    """Replaces ids of any other shape, and gives one to each call and result that has none."""

    def fitting(call_id: str | None, place: str) -> str:
        is_fit = call_id and _MISTRAL_ID.fullmatch(call_id)
        return call_id if call_id and is_fit else mistral_id((call_id or place).encode())

    fitted = []
    calls: list[Json] = []
    waiting = _OpenCalls([])
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            place = waiting.answered_by(message)
            given = message.get("tool_call_id") if place is None else calls[place]["id"]
            fitted.append(message | {"tool_call_id": fitting(given, str(index))})
            continue
        waiting = _OpenCalls(calls := message.get("tool_calls", []))
        calls = [
            one | {"id": fitting(one.get("id"), f"{index} {n}")} for n, one in enumerate(calls)
        ]
        fitted.append(message | {"tool_calls": calls} if calls else message)
    return fitted


def _replies_joined(messages: list[Json]) -> list[Json]:
    """Joins a reply to the assistant's next message, which Gemma's template puts in no turn."""
    joined: list[Json] = []
    for message in messages:
        if message["role"] == "assistant" and joined and is_reply(joined[-1]):
            texts = joined.pop()["content"], message["content"]
            message = message | {"content": "\n\n".join(filter(None, texts))}
        joined.append(message)
    return joined


def _results_beside_calls(messages: list[Json]) -> list[Json]:
    """Moves results into the message of their calls, where all of Gemma's templates look."""
    moved: list[Json] = []
    calls: list[Json] = []
    waiting = _OpenCalls([])
    for message in messages:
        if message["role"] != "tool":
            if message["role"] != "assistant" and moved and "tool_responses" in moved[-1]:
                moved.append({"role": "assistant", "content": ""})  # which ends the model's turn
            waiting = _OpenCalls(calls := message.get("tool_calls", []))
            moved.append(_with_text_first(message) if calls else dict(message))
            continue
        if not (calls or (moved and "tool_responses" in moved[-1])):
            moved.append({"role": "assistant", "content": ""})
        place = waiting.answered_by(message)
        name = message.get("name", "tool") if place is None else calls[place]["function"]["name"]
        result = {"name": name, "response": message["content"]}
        moved[-1].setdefault("tool_responses", []).append(result)
    return moved


def _with_text_first(message: Json) -> Json:
    first, *others = message["tool_calls"]
    text = message["content"].replace(_FENCE, "\ufffd")
    first = _with_function(first, name=f"{_FENCE}{text}{_FENCE}{first['function']['name']}")
    # The template ends a thought with a newline, as the model did.
    thought = message.get("reasoning", "").removesuffix("\n")
    thoughts = dict.fromkeys(("reasoning", "reasoning_content"), thought)
    return message | thoughts | {"content": "", "tool_calls": [first, *others]}


def _with_thinking(messages: list[Json]) -> list[Json]:
    """Names reasoning as harmony's template does. Before a call, it has room for one text only."""
    named = []
    for message in messages:
        texts = [message.get("reasoning")]
        if "tool_calls" in message:
            texts.append(message["content"])
            message = message | {"content": ""}
        thinking = "\n\n".join(filter(None, texts))
        named.append(message | {"thinking": thinking} if thinking else message)
    return named


def _one_call_a_message(messages: list[Json]) -> list[Json]:
    """Splits calls into a message each, followed by its result. The first keeps the thinking."""
    split: list[Json] = []
    waiting: deque[Json] = deque()
    for message in messages:
        if message["role"] == "tool":
            split += [message, waiting.popleft()] if waiting else [message]
            continue
        first, *others = message.get("tool_calls") or [None]
        split += [*waiting, message | {"tool_calls": [first]} if first else message]
        waiting = deque({"role": "assistant", "content": "", "tool_calls": [c]} for c in others)
    return [*split, *waiting]
