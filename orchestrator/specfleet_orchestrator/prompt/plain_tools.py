"""Writes tools, calls and results as ordinary messages, for a template that has no place for them.

The calls have the form that SmolLM2 was trained on. It was not trained on results: given
them in tags, it repeats the tags, so they come as a sentence.
"""

import json
from itertools import groupby
from typing import Any

from specfleet_common.model.tool_formats import CLOSE_TAG, OPEN_TAG
from specfleet_orchestrator.prompt.what_next import IN_WORDS

Json = dict[str, Any]

_ROLE = "You are a helpful assistant."
_TOOLS = """You have access to the following tools:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with no other text:
{example}
If no tool is needed, or the results are already given, answer in plain text."""
_EXAMPLE = {"name": "tool_name", "arguments": {"argument": "value"}}
_RESULT = "{name} returned: {content}"


def in_plain_messages(
    messages: list[Json], tools: list[Json], *, has_system: bool, last_words: str
) -> list[Json]:
    plain: list[Json] = []
    calls: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            names = {call.get("id"): call["function"]["name"] for call in calls}
            results = [_result(message, names) for message in run]
            plain.append({"role": "user", "content": "\n".join([*results, IN_WORDS])})
            continue
        for message in map(dict, run):
            if calls := message.pop("tool_calls", []):
                message["content"] += _as_calls([call["function"] for call in calls])
            plain.append(message)
    if messages[-1]["role"] == "tool":
        plain[-1]["content"] = plain[-1]["content"].removesuffix(IN_WORDS) + last_words
    if not tools:
        return plain
    about = _TOOLS.format(tools=_as_json(tools), example=_as_calls([_EXAMPLE]))
    first, *others = plain
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{about}"}, *others]
    if has_system:
        return [{"role": "system", "content": f"{_ROLE} {about}"}, *plain]
    return [first | {"content": f"{about}\n\n{first['content']}"}, *others]


def _result(message: Json, names: dict[str | None, str]) -> str:
    name = names.get(message.get("tool_call_id")) or message.get("name") or "The tool"
    return _RESULT.format(name=name, content=message["content"])


def _as_calls(functions: list[Json]) -> str:
    return f"{OPEN_TAG}{_as_json(functions)}{CLOSE_TAG}"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
