"""The fields of OpenAI's and vLLM's bodies that our request lacks, or writes otherwise."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from specfleet_common.errors import first_line, invalid, quote
from specfleet_common.validation import Strict

MAX_CHOICES = 128

# Clients send these for OpenAI's billing, storage and routing. They cannot change an answer.
HARMLESS = frozenset(
    (
        *("user", "safety_identifier", "store", "service_tier", "prediction", "request_id"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
        *("priority", "verbosity"),
    )
)
# These would change it, unless they ask for what we do anyway.
NEUTRAL: dict[str, object] = {
    "modalities": ["text"],
    "suffix": "",
    "best_of": 1,
    "echo": False,
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "add_generation_prompt": True,
    "continue_final_message": False,
}
REPLACED = {
    "functions": "tools",
    "function_call": "tool_choice",
    **{f"guided_{kind}": "structured_outputs" for kind in ("json", "regex", "choice", "grammar")},
}
# What clients' own objects gain when an answer is put back into the history.
_ECHOED = ("annotations", "parsed", "cache_control", "provider_specific_fields")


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

    def request_fields(self) -> dict[str, Any]:
        fields = self.model_dump(include={"regex", "choice", "grammar"}, exclude_none=True)
        if self.body is not None:
            schema = {"schema": self.body}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        elif self.json_object:
            fields["response_format"] = {"type": "json_object"}
        return fields


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind is not None and kind not in ("text", "refusal"):
            raise ValueError(f"the model reads only text parts, got the type {quote(kind)}")
        if not isinstance(text := part.get(kind) if kind else part, str):
            raise ValueError(f"a part should have the type 'text' and a text, got {quote(part)}")
        texts.append(text)
    return "\n".join(texts)


class Message(Strict):
    """A chat message, as OpenAI's clients write it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | None, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, str]])
    ] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] = Field([])
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_echoes(cls, data: object) -> object:
        return _without(data, *_ECHOED)

    def request_fields(self) -> dict[str, Any]:
        fields = {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.refusal if self.content is None else self.content,
            "name": self.name,
            "reasoning": self.reasoning or self.reasoning_content,
            "tool_calls": [
                _without(call, "index")
                | {"function": _without(call.get("function"), "parsed_arguments")}
                for call in self.tool_calls
            ]
            or None,
            "tool_call_id": self.tool_call_id,
        }
        return {name: value for name, value in fields.items() if value is not None}


class Body(Strict):
    """The fields that chat and text completions share."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    structured_outputs: StructuredOutputs | None = None


class ChatBody(Body):
    """The body of a chat completion."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    reasoning_effort: str | None = None


class CompletionBody(Body):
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
        if self.echo and (self.logprobs is not None or not isinstance(self.prompt[0], str)):
            raise invalid("echo", "is supported only for text prompts, and without logprobs")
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


def _without(data: Any, *names: str) -> Any:
    return {k: v for k, v in data.items() if k not in names} if isinstance(data, dict) else data
