"""The request as users write it, and the checks that need no model."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, JsonValue, ValidationError, field_validator, model_validator

from specfleet_common.errors import did_you_mean, invalid, quote
from specfleet_common.grammar.constraint import Constraint
from specfleet_common.protocol.chat import MAX_TOOLS, AllowedChoice, ChatMessage, NamedChoice, Tool
from specfleet_common.protocol.keys import EntryKey
from specfleet_common.protocol.prediction import PredictionField
from specfleet_common.validation import Strict, validate

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
# With `tokenize_only`, a prompt may have this many tokens, even if the context holds fewer.
MAX_COUNTED_TOKENS = 2**17
# Starts a tenant that is named after a key which nobody checked. Strangers send the same dummy key.
UNCHECKED_TENANT = "key-unchecked-"
# Starts a salt that says `store: false`, in a way that an earlier release does not refuse.
_UNSTORED_SALT = "unstored-"

_TEXT_CONSTRAINTS: Final = ("regex", "choice", "grammar")

_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")

TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


def is_valid_id(value: object) -> bool:
    return isinstance(value, str) and bool(_ID.fullmatch(value)) and not EntryKey.parse(value)


class NamedSchema(Strict):
    """A JSON schema in OpenAI's wrapper."""

    body: JsonValue = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(Strict):
    """Whether the answer is text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema if, and only if, the type is 'json_schema'")
        return self


class Request(Strict):
    """A request's fields, as docs/protocol.md lists them."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = Field(None, min_length=1, fail_fast=True)
    prompt_token_ids: list[TokenId] | None = Field(None, min_length=1, fail_fast=True)
    chat_template_kwargs: dict[str, JsonValue] = Field({})
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None
    return_prompt: bool = False
    tokenize_only: bool = False

    max_tokens: int | None = Field(None, ge=0)
    clip_max_tokens: bool = False
    min_tokens: int = Field(0, ge=0)
    stop: list[StopString] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    stop_token_ids: list[TokenId] = Field([], fail_fast=True)
    ignore_eos: bool = False

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    prompt_logprobs: int | None = Field(None, ge=0, le=20)
    return_origins: bool = False

    response_format: ResponseFormat | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None
    json_whitespace: Literal["fixed", "flexible"] = "fixed"

    prediction: PredictionField | None = None
    speculation: Literal["auto", "off"] = "auto"
    jump_forward: Literal["exact", "respell", "off"] = "exact"
    verification: Literal["match", "rejection"] = "match"

    id: str | None = None
    model: str | None = None
    timeout_s: float | None = Field(None, gt=0, le=10**9)
    reply_to: str | None = Field(None, pattern=f"^{_ID.pattern}$")
    tenant: str = Field("", max_length=256)
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str = Field("", max_length=256)
    store: bool = True
    traceparent: str | None = None
    metadata: JsonValue = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _named_apart(cls, tools: list[Tool]) -> list[Tool]:
        names = [tool.function.name for tool in tools]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two are named {quote(repeated)}")
        return tools

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _mode_or_name(cls, choice: object, check: Callable[[object], object]) -> object:
        try:
            return check(choice)
        except ValidationError:
            named = '{"type": "function", "function": {"name": ...}}'
            some = '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
            raise ValueError(
                f"should be 'none', 'auto', 'required', {named} or {some}, got {quote(choice)}"
            ) from None

    @field_validator("logit_bias")
    @classmethod
    def _keyed_by_token_id(cls, bias: dict[str, float]) -> dict[str, float]:
        for key in bias:
            if not re.fullmatch(r"0|[1-9][0-9]{0,17}", key):
                raise ValueError(f"its keys should be token ids, got {quote(key)}")
        return bias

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
        for name in ("chat_template_kwargs", "tools", "continue_final_message"):
            if getattr(self, name) and self.messages is None:
                raise invalid(name, "applies only to messages")
        if self.tool_choice not in ("none", "auto") and not self.tools:
            raise invalid("tool_choice", "needs tools")
        known = [tool.function.name for tool in self.tools]
        for name in self._chosen_names() or ():
            if name not in known:
                problem = f"no tool is named {name!r}{did_you_mean(name, known)}"
                raise invalid("tool_choice", problem)
        if self.continue_final_message:
            self._check_final_message()
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise invalid("max_tokens", "should be at least 1, unless prompt_logprobs is given")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise invalid("min_tokens", f"should be at most max_tokens ({self.max_tokens})")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        if len(given := self._constraint_fields()) > 1:
            raise ValueError(f"give at most one constraint; got {' and '.join(given)}")
        if self.callable_tools and (field := self.constraint_field) in _TEXT_CONSTRAINTS:
            raise invalid(field, "cannot go with tools; response_format can")
        return self

    def _check_final_message(self) -> None:
        if self.add_generation_prompt:
            raise invalid("add_generation_prompt", "cannot go with continue_final_message")
        last = (self.messages or [])[-1]
        if last.role == "tool" or last.tool_calls or last.content is None:
            problem = "the last message should be text, and not a tool's call or result"
            raise invalid("continue_final_message", problem)

    def _chosen_names(self) -> list[str] | None:
        if isinstance(choice := self.tool_choice, AllowedChoice):
            return [tool.function.name for tool in choice.allowed_tools.tools]
        if isinstance(choice, NamedChoice):
            return [choice.function.name]
        return [] if choice == "none" else None

    @property
    def callable_tools(self) -> list[Tool]:
        names = self._chosen_names()
        return [tool for tool in self.tools if names is None or tool.function.name in names]

    @property
    def must_call(self) -> bool:
        if isinstance(choice := self.tool_choice, AllowedChoice):
            return choice.allowed_tools.mode == "required"
        return choice not in ("auto", "none")

    @property
    def may_call_again(self) -> bool:
        """As in OpenAI's API, a tool that is chosen by name is called once."""
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedChoice)

    @property
    def is_stored(self) -> bool:
        """Whether later requests may draft from its answer."""
        return self.store and not self.cache_salt.startswith(_UNSTORED_SALT)

    @property
    def promised_tokens(self) -> int:
        """The room for the answer that the context must have."""
        return max(self.min_tokens, 0 if self.clip_max_tokens else self.max_tokens or 0)

    @property
    def constraint_field(self) -> str | None:
        """The field that gives the request a grammar."""
        return next(iter(self._constraint_fields()), "tools" if self.tools else None)

    def constraint(self) -> Constraint | None:
        for kind in _TEXT_CONSTRAINTS:
            if (value := getattr(self, kind)) is not None:
                return Constraint(kind, kind, value)
        if (wanted := self.response_format) and wanted.type != "text":
            schema = wanted.json_schema.body if wanted.json_schema else {"type": "object"}
            return Constraint("response_format", "json_schema", schema, self.json_whitespace)
        return None

    def _constraint_fields(self) -> list[str]:
        is_json = self.response_format is not None and self.response_format.type != "text"
        others = [name for name in _TEXT_CONSTRAINTS if getattr(self, name) is not None]
        return ["response_format", *others] if is_json else others

    def digest(self) -> str:
        """Hashes the body, to recognise a repeat. Defaults are left out, so new fields keep it."""
        body = self.model_dump(exclude_defaults=True)
        # The order of a schema's properties is part of its meaning.
        for name in body.keys() & {"response_format", "tools"}:
            body[name] = json.dumps(body[name])
        return digest_of(body)


def digest_of(body: Mapping[str, Any]) -> str:
    kept = {key: value for key, value in body.items() if key not in ("traceparent", "timeout_s")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:32]


def move_store_to_salt(body: dict[str, Any]) -> None:
    """Rewrites `store` for a fleet in which some orchestrator may not know that field."""
    if body.pop("store", True) is False:
        body["cache_salt"] = _UNSTORED_SALT + digest_of({"": body.get("cache_salt", "")})


def validate_request(body: Mapping[str, Any]) -> Request:
    return validate(Request, body)
