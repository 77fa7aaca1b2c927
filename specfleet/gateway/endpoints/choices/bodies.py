"""The fields of OpenAI's and vLLM's bodies that our request lacks, or writes otherwise."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, field_validator, model_validator

from specfleet.gateway.endpoints.fields import (
    Lenient,
    join_texts,
    named_tool,
    schema_format,
    tool_call,
)
from specfleet_common.errors import first_line, invalid, quote
from specfleet_common.protocol.chat import Function
from specfleet_common.protocol.events import Json
from specfleet_common.validation import Strict

MAX_CHOICES = 128
# The key that holds the text, for each type of a message's part.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# For /openapi.json, the rules that the request's own check of a message has.
_AN_ANSWER: Json = {"properties": {"role": {"const": "assistant"}, "tool_call_id": False}}
_ANOTHER_MESSAGE: Json = {
    "required": ["content"],
    "properties": {
        "role": {"enum": ["system", "developer", "user", "tool"]},
        "content": {"type": ["string", "array"]},
        **dict.fromkeys(("tool_calls", "reasoning", "reasoning_content"), False),
    },
}


class StreamOptions(Strict):
    """What a stream holds besides its choices."""

    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which clients drop
    continuous_usage_stats: bool = False  # vLLM's; the usage comes once, at the end


class StructuredOutputs(Strict):
    """vLLM's way to give a constraint."""

    body: JsonValue = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False  # the default style has none to disable

    @field_validator("body")
    @classmethod
    def _may_be_text(cls, schema: JsonValue) -> Any:
        try:
            return json.loads(schema) if isinstance(schema, str) else schema
        except (ValueError, RecursionError) as error:
            raise ValueError(f"should be a JSON schema: {first_line(error)}") from None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.json_object + (self.body is not None) > 1 or len(self.request_fields()) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    def request_fields(self) -> Json:
        fields = self.model_dump(include={"regex", "choice", "grammar"}, exclude_none=True)
        if self.body is not None:
            fields["response_format"] = schema_format(self.body)
        elif self.json_object:
            fields["response_format"] = {"type": "json_object"}
        return fields


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind is not None and not (isinstance(kind, str) and kind in _TEXT_KEYS):
            raise ValueError(f"the model reads only text parts, got the type {quote(kind)}")
        if not isinstance(text := part.get(_TEXT_KEYS[kind]) if kind else part, str):
            raise ValueError(f"a part should have the type 'text' and a text, got {quote(part)}")
        texts.append(text)
    return join_texts(texts)


class TextPart(Lenient):
    """The usual part of a message's content."""

    type: Literal["text"]
    text: str


class CalledFunction(Lenient):
    """The name and arguments of an earlier call."""

    name: str
    arguments: JsonValue = "{}"


class EarlierCall(Lenient):
    """A call in the history."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Lenient):
    """A chat message, as OpenAI's clients write it."""

    model_config = ConfigDict(json_schema_extra={"anyOf": [_AN_ANSWER, _ANOTHER_MESSAGE]})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | None, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])
    ] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _loses_nothing(cls, data: object) -> object:
        """Refuses the keys of OpenAI's own that hold a part of the conversation."""
        for name in ("function_call", "audio", "images"):
            if isinstance(data, dict) and data.get(name):
                raise ValueError(f"its {name} is not supported; give text and tool_calls")
        return data

    def request_fields(self) -> Json:
        calls = [
            tool_call(call.id, call.function.name, call.function.arguments)
            for call in self.tool_calls
        ]
        fields = {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.refusal if self.content is None else self.content,
            "name": self.name,
            "reasoning": self.reasoning or self.reasoning_content,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
        }
        return {name: value for name, value in fields.items() if value is not None}


class ChoicesBody(Strict):
    """The fields that chat and text completions share."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    structured_outputs: StructuredOutputs | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    return_token_ids: bool = False


class ChatBody(ChoicesBody):
    """The body of a chat completion."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    reasoning_effort: str | None = None


class CompletionBody(ChoicesBody):
    """The body of a text completion."""

    prompt: Annotated[
        list[str | list[int]],
        BeforeValidator(
            lambda prompt: _as_prompts(prompt),
            json_schema_input_type=str | list[str] | list[int] | list[list[int]],
        ),
    ]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.n * len(self.prompt) > MAX_CHOICES:
            raise invalid("prompt", f"its length times n should be at most {MAX_CHOICES}")
        return self


def _as_prompts(prompt: object) -> object:
    def is_tokens(value: object) -> bool:
        return isinstance(value, list) and all(type(token) is int for token in value)

    if isinstance(prompt, str) or is_tokens(prompt):
        return [prompt]
    if isinstance(prompt, list) and (
        all(isinstance(one, str) for one in prompt) or all(map(is_tokens, prompt))
    ):
        return prompt
    raise ValueError(f"should be a text, token ids or a list of either, got {quote(prompt)}")


def clean_tools(request: Json) -> Json:
    """Drops clients' own keys from the tools, and reads the other spellings of `tool_choice`."""
    cleaned = {}
    if isinstance(tools := request.get("tools"), list):
        cleaned["tools"] = list(map(_clean_tool, tools))
    if (choice := request.get("tool_choice")) is not None:
        cleaned["tool_choice"] = _clean_choice(choice)
    return request | cleaned


def _clean_tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if isinstance(function := tool.get("function"), dict):
        function = {name: function[name] for name in Function.model_fields if name in function}
    return {"type": tool.get("type"), "function": function}


def _clean_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return "required" if choice == "any" else choice
    if choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        if isinstance(allowed, dict) and isinstance(tools := allowed.get("tools"), list):
            allowed = {"mode": allowed.get("mode"), "tools": list(map(_only_name, tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return _only_name(choice)


def _only_name(tool: Any) -> Any:
    is_function = isinstance(tool, dict) and tool.get("type", "function") == "function"
    function = tool.get("function", tool) if is_function else None
    return (
        named_tool(function["name"]) if isinstance(function, dict) and "name" in function else tool
    )
