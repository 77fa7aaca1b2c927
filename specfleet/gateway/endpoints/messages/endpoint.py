"""Turns the Messages API's turns and blocks into a chat."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from specfleet.gateway.endpoints import fields
from specfleet.gateway.endpoints.answer import Answer
from specfleet.gateway.endpoints.base import EXTENSIONS, Endpoint
from specfleet.gateway.endpoints.messages.answer import MessageAnswer
from specfleet.gateway.endpoints.messages.body import (
    CountTokensBody,
    MessagesBody,
    OneToolUse,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from specfleet.gateway.endpoints.tokens import PromptAnswer
from specfleet_common.errors import invalid
from specfleet_common.protocol.events import Json

# Claude Code opens its system prompt with this line. It changes, and nothing after it would hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_HARMLESS = frozenset(
    (
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("context_management", "betas", "user_profile_id", "workspace_id", "billing_policy"),
        *("anthropic_version", "anthropic_beta", "server_timeout_minutes"),
    )
)
_UNSUPPORTED = {
    "stop": "stop_sequences",
    "response_format": "output_config",
    **dict.fromkeys(("container", "mcp_servers", "compaction", "fallbacks", "thread"), ""),
    **dict.fromkeys(("resumption", "fallback_credit_token"), ""),
}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessagesEndpoint(Endpoint[MessagesBody]):
    """Anthropic's dialect: turns of blocks in, and one message or its events out."""

    path = "/v1/messages"
    operation = "create_message"
    body_type = MessagesBody
    request_fields = EXTENSIONS
    harmless = _HARMLESS
    unsupported = _UNSUPPORTED

    def translate(self, body: MessagesBody, shared: Json) -> list[Json]:
        self._max_tokens = body.max_tokens
        self.renamed["stop"] = "stop_sequences"
        # With 0 the caller wants only the cache warmed, which takes a pass.
        length = {"max_tokens": max(1, body.max_tokens), "clip_max_tokens": True}
        return [_request(self, body, shared) | length | {"stop": body.stop_sequences}]

    def answer(self, call_id: str, fleet: Json) -> Answer:
        return MessageAnswer(call_id, self._max_tokens)


class CountTokensEndpoint(Endpoint[CountTokensBody]):
    """Counts the prompt that the same body would have as a message."""

    path = "/v1/messages/count_tokens"
    operation = "count_message_tokens"
    body_type = CountTokensBody
    request_fields = EXTENSIONS
    harmless = _HARMLESS | {"max_tokens", "stop_sequences", "stream"}
    unsupported = _UNSUPPORTED
    only_tokenizes = True

    def translate(self, body: CountTokensBody, shared: Json) -> list[Json]:
        return [_request(self, body, shared) | {"tokenize_only": True}]

    def answer(self, call_id: str, fleet: Json) -> Answer:
        return PromptAnswer(lambda start: {"input_tokens": start.prompt_tokens})


def _request(call: Endpoint[Any], body: CountTokensBody, shared: Json) -> Json:
    texts = (_BILLING_LINE.sub("", block.text) for block in body.system)
    system = fields.join_texts(filter(None, texts))
    messages = [{"role": "system", "content": system}] if system else []
    for role, turns in groupby(body.messages, lambda turn: turn.role):  # a run is one turn
        blocks = [block for turn in turns for block in turn.content]
        messages += [_assistant(blocks)] if role == "assistant" else _others(role, blocks)
    is_on = body.thinking.type != "disabled" if body.thinking else None
    request = fields.with_reasoning(shared, body.output_config.effort, is_on) | _tools(call, body)
    last = messages[-1]
    if last["role"] == "assistant" and not last.get("tool_calls"):
        if last["content"] or len(messages) == 1:
            request["continue_final_message"] = True
        else:
            messages.pop()
    if wanted := body.output_config.format or body.output_format:
        if "continue_final_message" in request:
            raise invalid(
                "messages", "a last turn of the assistant cannot go with an output format"
            )
        request["response_format"] = fields.schema_format(wanted.body)
        is_beta = wanted is body.output_format
        call.renamed["response_format"] = "output_format" if is_beta else "output_config.format"
    call.renamed |= {"messages": "messages", "continue_final_message": "messages"}
    return request | {"messages": messages}


def _tools(call: Endpoint[Any], body: CountTokensBody) -> Json:
    request: Json = {"tools": []}
    for index, tool in enumerate(body.tools):
        described = tool.name, tool.description, tool.input_schema, tool.strict
        request["tools"].append(fields.function_tool(*described))
        call.renamed[f"tools[{index}].function.parameters"] = f"tools[{index}].input_schema"
    if isinstance(choice := body.tool_choice, OneToolUse):
        request["tool_choice"] = fields.named_tool(choice.name)
    elif choice:
        request["tool_choice"] = _CHOICES[choice.type]
        request["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return request


def _assistant(blocks: Sequence[object]) -> Json:
    texts = (block.text for block in blocks if isinstance(block, TextBlock))
    thoughts = (block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    calls = (block for block in blocks if isinstance(block, ToolUseBlock))
    return {
        "role": "assistant",
        "content": fields.join_texts(texts),
        "reasoning": fields.join_texts(filter(None, thoughts)) or None,
        "tool_calls": [fields.tool_call(call.id, call.name, call.input) for call in calls],
    }


def _others(role: str, blocks: Sequence[object]) -> Iterator[Json]:
    """Gives the results of tools, which must follow their calls, and then the text."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in results:
        text = "Error: " * result.is_error + fields.join_texts(one.text for one in result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
    texts = [block.text for block in blocks if isinstance(block, TextBlock)]
    if texts or not results:
        yield {"role": role, "content": fields.join_texts(texts)}
