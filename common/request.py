"""The request as users write it, and the checks that need no model."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from common.errors import RequestError, cause, did_you_mean, field_path, quote

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024

# Parts of the protocol that are not built. They are refused by name, never ignored.
UNSUPPORTED_FIELDS = (
    *("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("logprobs", "top_logprobs", "response_format", "regex", "choice", "grammar"),
    *("tools", "tool_choice", "parallel_tool_calls", "timeout_s", "reply_to"),
)
_UNSUPPORTED_IN_MESSAGES = ("tool_calls", "tool_call_id")
_UNSUPPORTED_VALUES = (("jump_forward", "respell"), ("verification", "rejection"))

_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_ENTRY_ID = re.compile(r"(batch:)?[0-9]+-[0-9]+")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")

TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


def is_valid_id(value: object) -> bool:
    return isinstance(value, str) and bool(_ID.fullmatch(value)) and not _ENTRY_ID.fullmatch(value)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class ChatMessage(_Strict):
    role: Literal["system", "user", "assistant"]
    content: str
    name: str | None = None


class Request(_Strict):
    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, fail_fast=True)
    prompt_token_ids: list[TokenId] | None = Field(None, min_length=1, fail_fast=True)
    chat_template_kwargs: dict[str, JsonValue] = {}

    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    stop_token_ids: list[TokenId] = Field([], fail_fast=True)
    ignore_eos: bool = False

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)

    speculation: Literal["auto", "off"] = "auto"
    jump_forward: Literal["exact", "off"] = "exact"
    verification: Literal["match"] = "match"

    id: str | None = None
    model: str | None = None
    traceparent: str | None = None
    metadata: JsonValue = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("id")
    @classmethod
    def _usable_id(cls, value: str) -> str:
        if not is_valid_id(value):
            raise ValueError(
                f"should match {_ID.pattern} and not look like an entry id, got {quote(value)}"
            )
        return value

    @field_validator("traceparent")
    @classmethod
    def _w3c(cls, value: str) -> str:
        if not _TRACEPARENT.fullmatch(value):
            raise ValueError(f"should be a W3C traceparent, got {quote(value)}")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        inputs = ("prompt", "messages", "prompt_token_ids")
        given = [name for name in inputs if getattr(self, name) is not None]
        if len(given) != 1:
            got = " and ".join(given) or "none"
            raise ValueError(f"give exactly one of {', '.join(inputs)}; got {got}")
        if self.chat_template_kwargs and self.messages is None:
            raise ValueError("chat_template_kwargs: applies only to messages")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens: should be at most max_tokens ({self.max_tokens})")
        return self

    def digest(self) -> str:
        """Equal for two sendings of one body. Defaults are left out, so new fields keep it."""
        return digest_of(self.model_dump(exclude_defaults=True))


def digest_of(body: Mapping[str, Any]) -> str:
    kept = {key: value for key, value in body.items() if key not in ("traceparent", "timeout_s")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:32]


def validate_request(body: Mapping[str, Any]) -> Request:
    try:
        return Request.model_validate(body)
    except ValidationError as error:
        detail = error.errors()[0]
        too_large = detail["type"] in ("too_long", "string_too_long")
        raise RequestError(
            "too_large" if too_large else "invalid_request", _describe(detail)
        ) from None


def _describe(detail: ErrorDetails) -> str:
    path = field_path(detail)
    if detail["type"] == "extra_forbidden":
        name = str(detail["loc"][-1])
        at_top = len(detail["loc"]) == 1
        known = (Request if at_top else ChatMessage).model_fields
        unsupported = UNSUPPORTED_FIELDS if at_top else _UNSUPPORTED_IN_MESSAGES
        if name in unsupported:
            return f"{path}: unsupported in this release"
        return f"{path}: unknown field{did_you_mean(name, [*known, *unsupported])}"
    if (path, detail["input"]) in _UNSUPPORTED_VALUES:
        return f"{path}: {quote(detail['input'])} is unsupported in this release"
    return f"{path}: {cause(detail)}" if path else cause(detail)
