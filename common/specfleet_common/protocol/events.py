"""The events of a result stream, and their form in Redis, where every value is text."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, get_args

from specfleet_common.errors import ErrorCode, RequestError
from specfleet_common.protocol.raw_json import RawJson

Json = dict[str, Any]

_JSON_FIELDS = {
    *("token_ids", "logprobs", "prompt_logprobs", "tool_calls", "usage", "stats"),
    *("retryable", "seed", "prompt_tokens", "prompt_token_ids", "origins"),
}
_LAZY_FIELDS = {"logprobs", "prompt_logprobs", "origins"}  # of a `done` event
# These are left out when they are empty.
_OPTIONAL_FIELDS = {"reasoning", "tool_calls", "checkpoint", "stop_string"}


@dataclass(frozen=True, kw_only=True)
class StartEvent:
    """The first event of a request that was admitted."""

    type: ClassVar[str] = "start"
    seed: int
    prompt_tokens: int
    trace_id: str = ""
    model: str
    fingerprint: str
    prompt_token_ids: list[int] | None = None  # with `return_prompt`, as is the next
    prompt_text: str | None = None
    checkpoint: str = ""  # for the next orchestrator


@dataclass(frozen=True, kw_only=True)
class Generated:
    """A part of an answer, or all of it. Calls and log-probabilities have OpenAI's shapes."""

    text: str
    token_ids: list[int]
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] | None = None
    prompt_logprobs: list[Json] | None = None  # in the shape of `logprobs`, with a `rank`
    origins: list[Json] | None = None  # one for each token, with `return_origins`


@dataclass(frozen=True, kw_only=True)
class TokensEvent(Generated):
    """What one round added to the answer, or a piece of the prompt's log-probabilities."""

    type: ClassVar[str] = "tokens"
    checkpoint: str = ""


class _Lazy:
    """A field that may be given as `RawJson`, and is then decoded when it is first read."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, event: object, _: type) -> Any:
        if event is None:
            return None  # the field's default
        if isinstance(value := vars(event)[self._name], RawJson):
            value = vars(event)[self._name] = json.loads(value.data)
        return value

    def __set__(self, event: object, value: object) -> None:
        vars(event)[self._name] = value


@dataclass(frozen=True, kw_only=True)
class DoneEvent(Generated):
    """The last event of a request that was answered. It repeats the whole answer."""

    type: ClassVar[str] = "done"
    finish_reason: str
    stop_string: str = ""  # the one that ended it
    usage: Json
    stats: Json
    metadata: Any = None
    # They can take seconds to decode, and one who has read the pieces has no need to.
    logprobs: Any = _Lazy()
    prompt_logprobs: Any = _Lazy()
    origins: Any = _Lazy()


@dataclass(frozen=True, kw_only=True)
class ErrorEvent:
    """The last event of a request that was refused or failed."""

    type: ClassVar[str] = "error"
    code: ErrorCode
    retryable: bool
    message: str  # it opens with the field, if there is one
    field: str = ""
    limit: Any = None
    metadata: Any = None

    @classmethod
    def of(cls, error: RequestError) -> Self:
        """Reports `error`. Half a surrogate pair, which it may quote, becomes its escape."""
        return cls(
            code=error.code,
            retryable=error.retryable,
            message=_writable(str(error)),
            field=_writable(error.field or ""),
            limit=error.limit,
        )

    def as_error(self) -> RequestError:
        detail = self.message.removeprefix(f"{self.field}: " if self.field else "")
        return RequestError(self.code, detail, self.field or None, self.limit)


LastEvent = DoneEvent | ErrorEvent
Event = StartEvent | TokensEvent | LastEvent

_KINDS = {kind.type: (kind, {one.name for one in fields(kind)}) for kind in get_args(Event)}


def with_metadata(event: LastEvent, metadata: object) -> LastEvent:
    """As `dataclasses.replace`, which would decode the log-probabilities."""
    values: Json = vars(event) | {"metadata": metadata}
    return type(event)(**values)


def as_json(event: Event) -> Json:
    """Gives the fields that the event has, as values."""
    return {name: getattr(event, name) for name in _given(event)}


def encode_event(event: Event) -> dict[str, str]:
    return {
        name: _encode(value) if name in _JSON_FIELDS else value
        for name, value in _given(event).items()
    }


def _given(event: Event) -> Json:
    head = {"finish_reason": event.finish_reason} if isinstance(event, DoneEvent) else {}
    return {"type": event.type, **head} | {
        name: value
        for name, value in vars(event).items()
        if (value if name in _OPTIONAL_FIELDS else value is not None)
    }


def _encode(value: object) -> str:
    if isinstance(value, RawJson):
        return value.data.decode()
    return json.dumps(value, separators=(",", ":"))


def decode_event(texts: Mapping[str, str]) -> Event | None:
    """Reads an event. A later release's fields are ignored, and its types give None."""
    if texts["type"] not in _KINDS:
        return None
    kind, names = _KINDS[texts["type"]]
    values: Json = {name: text for name, text in texts.items() if name in names}
    for name in values.keys() & _JSON_FIELDS:
        is_lazy = kind is DoneEvent and name in _LAZY_FIELDS
        values[name] = RawJson(texts[name].encode()) if is_lazy else json.loads(texts[name])
    if kind is ErrorEvent and "field" not in values:
        values |= _migrate_error(texts["code"], texts["message"])
    event: Event = kind(**values)
    return event


def _migrate_error(code: str, message: str) -> Json:
    """Gives an error of format 1 the `field` and `limit` that it had only in its message."""
    opening = re.match(r"[\w.\[\]]+(?=: )", message)
    limit = "context" if code == "too_large" and "the context of" in message else None
    return {"field": opening[0] if opening else "", "limit": limit}


def _writable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
