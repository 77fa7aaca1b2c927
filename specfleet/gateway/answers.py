"""Wraps an endpoint's choices in OpenAI's responses and chunks, and gives errors their status."""

import time
from collections.abc import Sequence
from typing import Any

from specfleet.gateway.endpoints.base import Endpoint
from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import (
    DoneEvent,
    ErrorEvent,
    Event,
    Generated,
    Json,
    StartEvent,
    TokensEvent,
)

_STATUS = {
    "invalid_request": 400,
    "model_not_found": 404,
    "timeout": 408,  # the deadline is the caller's own, so missing it is no fault of a server
    "too_large": 413,
    "overloaded": 429,
    "unavailable": 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_NOTHING = Generated(text="", token_ids=[])


class Answer:
    """The answer to one call, which has a choice for each of its requests."""

    def __init__(self, call: Endpoint[Any], id: str, start: StartEvent) -> None:
        self._call = call
        self._head = {
            "id": f"{call.id_prefix}-{id}",
            "object": call.whole_object,
            "created": int(time.time()),
            "model": start.model,
            "system_fingerprint": start.fingerprint or None,
        }

    def whole(self, dones: Sequence[DoneEvent]) -> Json:
        choices = [self._choice(index, done, done) for index, done in enumerate(dones)]
        return self._head | {"choices": choices, "usage": self._usage(dones)}

    def chunk(self, index: int, event: Event) -> Json | None:
        """Gives the chunk for an event, or None if it adds nothing that OpenAI's API shows."""
        part = event if isinstance(event, TokensEvent) else _NOTHING  # `done` only repeats
        if part is event and not (part.text or part.reasoning or part.tool_calls or part.logprobs):
            return None
        return self._chunk([self._choice(index, event, part)], None)

    def usage_chunk(self, dones: Sequence[DoneEvent]) -> Json:
        return self._chunk([], self._usage(dones))

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._head | {"object": self._call.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._call.body.stream_options.include_usage else chunk

    def _choice(self, index: int, event: Event, part: Generated) -> Json:
        is_whole = isinstance(part, DoneEvent)
        is_first = is_whole or isinstance(event, StartEvent)
        reason = event.finish_reason if isinstance(event, DoneEvent) else None
        choice = {"index": index, "logprobs": None, "finish_reason": reason}
        return choice | self._call.choice(index, part, is_first=is_first, is_whole=is_whole)

    def _usage(self, dones: Sequence[DoneEvent]) -> Json:
        firsts = dones[:: self._call.body.n]  # a prompt counts once, however many choices it has
        prompt = sum(done.usage["prompt_tokens"] for done in firsts)
        completion = sum(done.usage["completion_tokens"] for done in dones)
        cached = sum(done.stats.get("cached_tokens", 0) for done in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def error_answer(error: RequestError) -> tuple[int, Json]:
    """Gives an error's HTTP status and body."""
    event = ErrorEvent.of(error)
    field = event.field or None
    if error.limit == "context":
        # By this code clients know to shorten a chat. LangChain looks for it in the message.
        code = "context_length_exceeded"
        return 400, error_body(400, code, f"{event.message} ({code})", field)
    status = _STATUS.get(error.code, 500)
    return status, error_body(status, error.code, event.message, field if status < 429 else None)


def error_body(status: int, code: str, message: str, field: str | None = None) -> Json:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}
