"""What chat and text completions share: most of a body, and the envelope around their choices."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from specfleet.gateway.endpoints.answer import Streamable, encode
from specfleet.gateway.endpoints.base import Endpoint
from specfleet.gateway.endpoints.choices.bodies import ChoicesBody
from specfleet.gateway.endpoints.errors import HttpError
from specfleet.gateway.endpoints.fields import schema_format
from specfleet_common.errors import RequestError, invalid
from specfleet_common.protocol.events import (
    DoneEvent,
    Event,
    Generated,
    Json,
    StartEvent,
    TokensEvent,
)
from specfleet_common.protocol.raw_json import join_lists

_NOTHING = Generated(text="", token_ids=[])
_END = b"data: [DONE]\n\n"

B = TypeVar("B", bound=ChoicesBody)


class ChoicesEndpoint(Endpoint[B]):
    """A dialect whose answer has a choice for each request."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    has_one_prompt: ClassVar[bool]  # so that what is told of it stands beside the choices

    def translate(self, body: B, shared: Json) -> list[Json]:
        self.includes_usage = body.stream_options.include_usage
        self.returns_ids = body.return_token_ids
        self.num_prompt_tops = shared.get("prompt_logprobs")
        if body.stream and self.num_prompt_tops is not None:
            raise invalid("prompt_logprobs", "cannot go with stream")
        if isinstance(wanted := shared.get("response_format"), dict):
            shared["response_format"] = _usual_format(wanted)
        if body.structured_outputs:
            ((name, value),) = body.structured_outputs.request_fields().items()
            if shared.get(name, {"type": "text"}) != {"type": "text"}:
                raise invalid("structured_outputs", f"give either it or {name}")
            shared[name] = value
            self.renamed[name] = "structured_outputs"
        if body.max_completion_tokens is not None:
            shared["max_tokens"] = body.max_completion_tokens
            self.renamed["max_tokens"] = "max_completion_tokens"
        if body.return_token_ids:
            shared["return_prompt"] = True
        return self.prompt_requests(body, shared)

    def answer(self, call_id: str, fleet: Json) -> "ChoicesAnswer":
        return ChoicesAnswer(self, call_id)

    @abstractmethod
    def prompt_requests(self, body: B, shared: Json) -> list[Json]:
        """Makes a request for each prompt of the body."""

    @abstractmethod
    def choice(self, index: int, part: Generated, start: StartEvent | None) -> Json:
        """Gives the dialect's own fields of a choice, but for its log-probabilities.

        `start` comes with the first part of a stream, and with a `done` that is the whole answer.
        """

    @abstractmethod
    def logprobs(self, index: int, part: Generated, start: StartEvent) -> Json | None:
        """Gives a choice's `logprobs` for its next part. Parts' lists are joined for the whole."""


class ChoicesAnswer(Streamable):
    """OpenAI's envelope, and its chunks."""

    def __init__(self, call: ChoicesEndpoint[Any], call_id: str) -> None:
        self._call = call
        self._id = f"{call.id_prefix}-{call_id}"
        self._created = int(time.time())
        self._starts: dict[int, StartEvent] = {}
        self._dones: dict[int, DoneEvent] = {}
        # By choice, the pieces of its log-probabilities as JSON lists: by field, and its prompt's.
        self._logprobs: dict[int, dict[str, list[bytes]]] = {}
        self._prompt_logprobs: dict[int, list[bytes]] = {}
        self._origins: dict[int, list[bytes]] = {}  # likewise

    def note(self, index: int, event: Event) -> None:
        """Writes out a piece's log-probabilities at once. All together would take seconds."""
        if isinstance(event, StartEvent):
            self._starts[index] = event
        if not isinstance(event, TokensEvent):
            return
        for name, rows in (self._call.logprobs(index, event, self._starts[index]) or {}).items():
            if isinstance(rows, list):
                self._logprobs.setdefault(index, {}).setdefault(name, []).append(encode(rows))
        if event.prompt_logprobs and (num_tops := self._call.num_prompt_tops) is not None:
            rows = [_by_token_id(row, num_tops) for row in event.prompt_logprobs]
            self._prompt_logprobs.setdefault(index, []).append(encode(rows))
        if event.origins:
            self._origins.setdefault(index, []).append(encode(event.origins))

    def encode_whole(self, dones: Sequence[DoneEvent]) -> bytes:
        choices = [self._whole_choice(index, done) for index, done in enumerate(dones)]
        return encode(
            self._envelope(self._call.whole_object, choices) | {"usage": self._usage(dones)}
        )

    def stream(self, index: int, event: Event) -> Iterator[bytes]:
        if isinstance(event, StartEvent):
            self._starts[index] = event
            yield self._chunk([self._choice(index, _NOTHING, event)])
        elif isinstance(event, TokensEvent):
            logprobs = self._call.logprobs(index, event, self._starts[index])
            has_news = event.text or event.reasoning or event.tool_calls or logprobs
            origins = {"origins": event.origins} if event.origins else {}
            if has_news or origins or self._call.returns_ids:
                yield self._chunk([self._choice(index, event) | {"logprobs": logprobs} | origins])
        elif isinstance(event, DoneEvent):  # which only repeats the pieces
            self._dones[index] = event
            ending = {"finish_reason": event.finish_reason}
            yield self._chunk([self._choice(index, _NOTHING) | ending])
            if len(self._dones) == len(self._call.requests):
                if self._call.includes_usage:
                    yield self._chunk(
                        [], self._usage([one for _, one in sorted(self._dones.items())])
                    )
                yield _END

    def fail(self, error: RequestError) -> Iterator[bytes]:
        yield b"data: %b\n\n" % encode(HttpError.of(error).for_openai()[1])
        yield _END

    def _whole_choice(self, index: int, done: DoneEvent) -> Json:
        start = self._starts[index]
        choice = self._choice(index, done, start) | {"finish_reason": done.finish_reason}
        if self._call.requests[index].get("logprobs"):
            empty = self._call.logprobs(index, replace(_NOTHING, logprobs=[]), start) or {}
            pieces = self._logprobs.pop(index, {})
            choice["logprobs"] = empty | {name: join_lists(one) for name, one in pieces.items()}
        if self._call.num_prompt_tops is not None:
            choice["prompt_logprobs"] = join_lists(self._prompt_logprobs.pop(index, []))
        if self._call.requests[index].get("return_origins"):
            choice["origins"] = join_lists(self._origins.pop(index, []))
        return choice

    def _choice(self, index: int, part: Generated, start: StartEvent | None = None) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None}
        ids: Json = {"token_ids": part.token_ids} if self._call.returns_ids else {}
        if ids and start:
            ids["prompt_token_ids"] = start.prompt_token_ids
        return choice | self._call.choice(index, part, start) | ids

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        start = self._starts[0]
        names = ("prompt_token_ids", "prompt_logprobs") if self._call.has_one_prompt else ()
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": start.model,
            "system_fingerprint": start.fingerprint or None,
            **{name: one.pop(name) for one in choices for name in names if name in one},
            "choices": choices,
        }

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = self._envelope(self._call.chunk_object, choices)
        if self._call.includes_usage:
            chunk["usage"] = usage
        return b"data: %b\n\n" % encode(chunk)

    def _usage(self, dones: Sequence[DoneEvent]) -> Json:
        firsts = dones[:: self._call.num_choices]  # a prompt counts once for all its choices
        prompt = sum(done.usage["prompt_tokens"] for done in firsts)
        completion = sum(done.usage["completion_tokens"] for done in dones)
        cached = sum(done.stats.get("cached_tokens", 0) for done in firsts)
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        details = Counter[str]()  # of a prediction
        for done in dones:
            details.update(done.usage.get("completion_tokens_details"))
        return usage | {"completion_tokens_details": dict(details)} if details else usage


def reasoning_fields(part: Generated) -> Json:
    """Gives the reasoning, if there is any, under both names that clients know it by."""
    names = ("reasoning", "reasoning_content") if part.reasoning else ()
    return dict.fromkeys(names, part.reasoning)


def _usual_format(wanted: Json) -> Json:
    """Reads a schema that stands beside the type, as llama.cpp and the Responses API have it."""
    is_flat = wanted.get("type") in ("json_object", "json_schema") and "json_schema" not in wanted
    if not is_flat or wanted.get("schema") is None:
        return wanted
    wrapper = {name: value for name, value in wanted.items() if name != "type"}
    return schema_format(wanted["schema"]) | {"json_schema": wrapper}


def _by_token_id(row: Json, num_tops: int) -> Json | None:
    """Writes one of the prompt's positions as vLLM does. The first has nothing before it."""
    if row["logprob"] is None:
        return None
    ranked = [(row["rank"], row), *enumerate(row["top_logprobs"][:num_tops], 1)]
    return {
        one["token_id"]: {"logprob": one["logprob"], "rank": rank, "decoded_token": one["token"]}
        for rank, one in ranked
    }
