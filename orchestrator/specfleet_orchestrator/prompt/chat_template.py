"""Puts a chat through the model's template, and finds out whether and how that handles tools."""

import json
import re
from collections import deque
from contextlib import suppress
from itertools import groupby
from typing import Any

from specfleet_common.model.tool_formats import CLOSE_TAG, OPEN_TAG, PYTHON_TAG, ToolFormat
from specfleet_common.protocol.chat import ChatMessage, ToolCall
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.plain_tools import in_plain_messages

Json = dict[str, Any]

_PROBE = Request.model_validate(
    {
        "messages": [
            {"role": "user", "content": "?"},
            {"role": "assistant", "tool_calls": [{"id": "probe0001", "function": {"name": "f"}}]},
            {"role": "tool", "tool_call_id": "probe0001", "content": "probe-result"},
        ],
        "tools": [{"function": {"name": "f", "description": "probe-tool"}}],
    }
)


class ChatTemplate:
    """A model's chat template, and the format of tool calls that it writes."""

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self._tokenizer = tokenizer
        self._template = template
        added = tokenizer.get_added_vocab()
        tokens = sorted((token for token in added if token.strip()), key=len, reverse=True)
        self._added_tokens = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        # transformers would keep as text only the special tokens and those that the template names.
        named = f"{template or tokenizer.chat_template}"
        tokenizer.chat_control_tokens = [
            *(tokenizer.chat_control_tokens or ()),
            *(token for token in tokens if token in named or re.fullmatch("<.+>", token)),
        ]
        system = {"role": "system", "content": "probe-system"}
        self._has_system = "probe-system" in self._try([system, {"role": "user", "content": "?"}])
        self.tool_format = self._find_format(added)

    def encode(self, request: Request) -> list[int]:
        messages, tools = _messages(request), _tools(request)
        if self.tool_format.kind == "list":
            messages = in_plain_messages(messages, tools, has_system=self._has_system)
            tools = []
        elif self.tool_format.kind == "llama3":
            messages = _one_call_a_message(messages)
        tokens: list[int] = self._apply(
            self._with_plain_keys(messages),
            tools=self._with_plain_keys(tools) or None,
            sanitize_control_tokens=True,  # `<|im_end|>` in a message stays text
            return_dict=False,
            **self._with_plain_keys(request.chat_template_kwargs),
        )
        return tokens

    def _find_format(self, added: dict[str, int]) -> ToolFormat:
        """Sees how the template writes a call. If we know no such form, we describe the tools."""
        text = self._try(_messages(_PROBE), tools=_tools(_PROBE))
        tags = [added.get(tag, tag) for tag in (OPEN_TAG, CLOSE_TAG)]
        if "probe-tool" in text and "probe-result" in text:
            if re.search(OPEN_TAG + r'\s*\{"name": "f", "arguments"', text):
                return ToolFormat("hermes", *tags)
            if '{"name": "f", "parameters": {}}' in text:
                return ToolFormat("llama3", added.get(PYTHON_TAG, PYTHON_TAG))
        # Our description is a message like any other, so its tags are text.
        return ToolFormat("list")

    def _try(self, messages: list[Json], **options: Any) -> str:
        try:
            return str(self._apply(messages, tokenize=False, **options))
        except Exception:  # a template can raise anything, and there may be none
            return ""

    def _apply(self, messages: list[Json], /, **options: Any) -> Any:
        return self._tokenizer.apply_chat_template(
            messages, chat_template=self._template, add_generation_prompt=True, **options
        )

    def _with_plain_keys(self, value: Any) -> Any:
        """Keeps keys, as schemas have, from becoming markup. transformers does so for values."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        if isinstance(value, list):
            return list(map(self._with_plain_keys, value))
        if not isinstance(value, dict):
            return value
        return {
            mark_control_tokens(key, self._added_tokens): self._with_plain_keys(item)
            for key, item in value.items()
        }


def _tools(request: Request) -> list[Json]:
    """Lists the tools that may be called. The others would cost tokens, and mislead."""
    functions = (tool.function for tool in request.callable_tools)
    return [
        {
            "type": "function",
            "function": {
                "name": function.name,
                "description": function.description or "",
                "parameters": function.parameters or {"type": "object", "properties": {}},
            },
        }
        for function in functions
    ]


def _messages(request: Request) -> list[Json]:
    """Lists the messages, with results in their calls' order, since no format shows the ids."""
    messages: list[ChatMessage] = []
    for are_results, run in groupby(request.messages or (), lambda one: one.role == "tool"):
        calls = messages[-1].tool_calls if messages and are_results else ()
        places = {call.id: place for place, call in enumerate(calls)}
        messages += sorted(run, key=lambda one: places.get(one.tool_call_id, len(places)))
    return list(map(_message, messages))


def _message(message: ChatMessage) -> Json:
    fields = {"content": ""} | message.model_dump(exclude_defaults=True)
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = list(map(_call, message.tool_calls))
    return fields


def _call(call: ToolCall) -> Json:
    """Writes a call with its arguments as an object. Those that were cut short stay text."""
    fields = call.model_dump(exclude_none=True)
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments or "{}")
            json.dumps(parsed, ensure_ascii=False).encode()  # half a surrogate pair stays escaped
            fields["function"]["arguments"] = parsed
    return fields


def _one_call_a_message(messages: list[Json]) -> list[Json]:
    """Splits calls into a message each, followed by its result, as Llama 3's template needs."""
    split: list[Json] = []
    waiting: deque[Json] = deque()
    for message in messages:
        if message["role"] == "tool":
            split += [message, waiting.popleft()] if waiting else [message]
            continue
        calls = message.get("tool_calls", ())
        first, *others = [message | {"tool_calls": [call]} for call in calls] or [message]
        split += [*waiting, first]
        waiting = deque(others)
    return [*split, *waiting]
