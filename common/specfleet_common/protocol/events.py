"""The events of a result stream, and their form in Redis, where every value is text."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self, get_args

from specfleet_common.errors import ErrorCode, RequestError

Json = dict[str, Any]

_JSON_FIELDS = {
    *("token_ids", "logprobs", "tool_calls", "usage", "stats"),
    *("retryable", "seed", "prompt_tokens"),
}
_OPTIONAL_FIELDS = {"reasoning", "tool_calls", "checkpoint"}  # left out when they are empty


@dataclass(frozen=True, kw_only=True)
class StartEvent:
    """The first event of a request that was admitted."""

    type: ClassVar[str] = "start"
    seed: int
    prompt_tokens: int
    trace_id: str = ""
    model: str
    fingerprint: str
    checkpoint: str = ""  # for the next orchestrator


@dataclass(frozen=True, kw_only=True)
class Generated:
    """A part of an answer, or all of it. Calls and log-probabilities have OpenAI's shapes."""

    text: str
    token_ids: list[int]
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] | None = None


@dataclass(frozen=True, kw_only=True)
class TokensEvent(Generated):
    """What one round added to the answer."""

    type: ClassVar[str] = "tokens"
    checkpoint: str = ""


@dataclass(frozen=True, kw_only=True)
class DoneEvent(Generated):
    """The last event of a request that was answered. It repeats the whole answer."""

    type: ClassVar[str] = "done"
    finish_reason: str
    usage: dict[str, int]
    stats: Json
    metadata: Any = None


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


def as_json(event: Event) -> Json:
    """Gives the fields that the event has, as values."""
    head = {"finish_reason": event.finish_reason} if isinstance(event, DoneEvent) else {}
    return {"type": event.type, **head} | {
        name: value
        for name, value in vars(event).items()
        if (value if name in _OPTIONAL_FIELDS else value is not None)
    }


def encode_event(event: Event) -> dict[str, str]:
    return {
        name: json.dumps(value, separators=(",", ":")) if name in _JSON_FIELDS else value
        for name, value in as_json(event).items()
    }


def decode_event(texts: Mapping[str, str]) -> Event | None:
    """Reads an event. A later release's fields are ignored, and its types give None."""
    if texts["type"] not in _KINDS:
        return None
    kind, names = _KINDS[texts["type"]]
    values = {k: json.loads(v) if k in _JSON_FIELDS else v for k, v in texts.items() if k in names}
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
