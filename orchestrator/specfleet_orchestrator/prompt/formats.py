"""Finds the format of a model's tool calls, by putting a call through its chat template."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from specfleet_common.model import tool_formats as marks
from specfleet_common.model.tool_formats import CLOSE_TAG, OPEN_TAG, PYTHON_TAG, ToolFormat

Json = dict[str, Any]

_CALL = {"id": "probe0001", "type": "function", "function": {"name": "f", "arguments": {}}}
_MESSAGES: list[Json] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "probe0001", "content": "probe-result"},
]
_PARAMETERS = {"type": "object", "properties": {}}
_FUNCTION = {"name": "f", "description": "probe-tool", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]

_JSON_CALL = r'\s*\{"name": "f", "arguments"'
_HARMONY = (marks.START, marks.CHANNEL, marks.CONSTRAIN, marks.MESSAGE, marks.END)
_GEMMA = (marks.GEMMA_OPEN, marks.GEMMA_CLOSE, marks.GEMMA_QUOTE)
# Some checkpoints and most GGUF files list only a part of these as their end tokens.
_STOPS = {"harmony": ("<|return|>", "<|call|>"), "gemma": ("<turn|>", "<|tool_response>")}


def find_format(
    render: Callable[..., str], added: Mapping[str, int], eos_tokens: Collection[int]
) -> ToolFormat:
    """`render` gives an empty text where the template raises. `added` are the added tokens."""
    text = render(_MESSAGES, tools=_TOOLS)
    knows_tools = "probe-tool" in text and "probe-result" in text
    form = _written_in(text, added) if knows_tools else None
    form = form or ToolFormat("list", *_tags(added))
    stops = (added[name] for name in _STOPS.get(form.kind, ()) if name in added)
    return replace(form, stops=tuple(token for token in stops if token not in eos_tokens))


def _tags(added: Mapping[str, int]) -> tuple[int | str, int | str]:
    return added.get(OPEN_TAG, OPEN_TAG), added.get(CLOSE_TAG, CLOSE_TAG)


def _written_in(text: str, added: Mapping[str, int]) -> ToolFormat | None:
    def tokens(*names: str) -> dict[str, int]:
        """Gives all of these, or none if one is missing from the tokenizer."""
        return {name: added[name] for name in names} if added.keys() >= set(names) else {}

    if re.search(OPEN_TAG + _JSON_CALL, text):
        return ToolFormat("hermes", *_tags(added))
    if re.search(rf"{OPEN_TAG}\s*{marks.XML_FUNCTION}f>", text):
        return ToolFormat("xml", *_tags(added))
    if '{"name": "f", "parameters": {}}' in text:
        return ToolFormat("llama3", added.get(PYTHON_TAG, PYTHON_TAG))
    if f"{marks.GEMMA_OPEN}{marks.GEMMA_CALL}f{{" in text and (found := tokens(*_GEMMA)):
        return ToolFormat("gemma", found[marks.GEMMA_OPEN], found[marks.GEMMA_CLOSE], found)
    is_harmony = f"{marks.RECIPIENT}f" in text and text.endswith(f"{marks.START}assistant")
    if is_harmony and (found := tokens(*_HARMONY)):
        return ToolFormat("harmony", tokens=found)
    call = text.partition(marks.MISTRAL_CALLS)[2]
    if re.match(r"\s*\[" + _JSON_CALL, call) and marks.MISTRAL_CALLS in added:
        return ToolFormat("mistral_list", added[marks.MISTRAL_CALLS])
    if call.startswith("f[") and (found := tokens(marks.MISTRAL_CALLS, marks.MISTRAL_ARGUMENTS)):
        found |= tokens(marks.MISTRAL_ID) if marks.MISTRAL_ID in call else {}
        return ToolFormat("mistral", found[marks.MISTRAL_CALLS], tokens=found)
    # SmolLM3's template asks for Hermes's calls, but leaves them out of earlier turns.
    if (
        re.search(OPEN_TAG + r'\s*\{"name": [^"]+, "arguments"', text)
        and '"arguments": {}' not in text
    ):
        return ToolFormat("hermes", *_tags(added), shows_calls=False)
    return None
