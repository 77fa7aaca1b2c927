"""A response of the Responses API, and the numbered events that stream it.

All follows from the setup and the request's events, so any gateway gives the same.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from specfleet.gateway.endpoints.answer import Streamable, encode, named_event, openai_logprobs
from specfleet.gateway.endpoints.blocks import Block, BlockWriter
from specfleet.gateway.endpoints.errors import HttpError
from specfleet.gateway.endpoints.responses.conversation import item_id
from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import (
    DoneEvent,
    ErrorEvent,
    Event,
    Json,
    StartEvent,
    TokensEvent,
)
from specfleet_common.protocol.raw_json import RawJson, join_lists

ID_PREFIX = "resp_"
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_STATUS = {"length": "incomplete", "cancelled": "cancelled"}
_ERROR_CODES = {
    "overloaded": "rate_limit_exceeded",
    **dict.fromkeys(("invalid_request", "too_large", "model_not_found"), "invalid_prompt"),
}
# A background response's delta: up to a word's end, or 16 characters. After a failover, Redis may
# hold the same text in other pieces, and the events must keep their numbers.
_WORD = re.compile(r".{0,14}?\S\s|.{16}", re.DOTALL)


@dataclass(frozen=True)
class ResponseSetup:
    """All that a response needs besides its request's events."""

    echo: str  # a JSON object of what it repeats of its body
    is_background: bool
    namespaces: dict[str, str]  # of the functions that have one, by their flat names
    model: str = ""
    created_at: int = 0


class ResponseAnswer(BlockWriter, Streamable):
    """One response. Its stream leaves out the events up to the number `starting_after`."""

    keep_alive = b": keep-alive\n\n"

    def __init__(self, call_id: str, setup: ResponseSetup, starting_after: int = -1) -> None:
        super().__init__()
        self.setup = setup
        self._call_id = call_id
        self._starting_after = starting_after
        self._num_events = 0
        self._state: Json = {"status": "queued" if setup.is_background else "in_progress"}
        self._unsent = ""  # the start of a word
        self._logprobs: list[bytes] = []  # JSON lists, of every token so far
        self._bare_logprobs: list[bytes] = []  # without bytes, as the text's own events have them
        self._num_sent_logprobs = 0
        self._text_logprobs = RawJson(b"[]")  # those up to the end of the text

    @property
    def has_ended(self) -> bool:
        return self._state["status"] not in ("queued", "in_progress")

    def note(self, index: int, event: Event) -> None:
        deque(self._events(event), maxlen=0)

    def encode_whole(self, dones: Sequence[DoneEvent] = ()) -> bytes:
        """Gives the response as it stands, which may be before its end."""
        return self._response().data

    def open(self) -> Iterator[bytes]:
        """Gives the first events, which need none of the request's."""
        kinds = ["response.created", *["response.queued"] * self.setup.is_background]
        return self._numbered({"type": kind, "response": self._response()} for kind in kinds)

    def stream(self, index: int, event: Event) -> Iterator[bytes]:
        if not self._num_events:
            yield from self.open()
        yield from self._numbered(self._events(event))

    def fail(self, error: RequestError) -> Iterator[bytes]:
        return self.stream(0, ErrorEvent.of(error))

    def break_off(self, error: RequestError) -> Iterator[bytes]:
        """Ends the stream of a response that goes on. The event takes no number of its own."""
        number = max(self._num_events - 1, self._starting_after)
        message = f"{error}; read the response again, starting after {number}"
        details = {"code": error.code, "message": message, "param": None}
        yield named_event({"type": "error", **details, "sequence_number": number})

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if block.kind != "call":
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def grew(self, block: Block, piece: str) -> Iterator[Json]:
        if not self.setup.is_background:
            yield self._delta(block, piece)
            return
        self._unsent += piece
        while word := _WORD.match(self._unsent):
            self._unsent = self._unsent[word.end() :]
            yield self._delta(block, word[0])

    def closed(self, block: Block) -> Iterator[Json]:
        if self._unsent:
            yield self._delta(block, self._unsent)
            self._unsent = ""
        whole: Json = {"arguments" if block.kind == "call" else "text": block.text}
        if block.kind == "text":
            whole["logprobs"] = join_lists(self._bare_logprobs)
            self._text_logprobs = join_lists(self._logprobs)
        yield self._about(block, f"{_STREAMS[block.kind]}.done", **whole)
        if block.kind != "call":
            yield self._about(block, "content_part.done", part=self._part(block))
        item = self._item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _events(self, event: Event) -> Iterator[Json]:
        if isinstance(event, TokensEvent):
            if event.logprobs:
                self._logprobs.append(encode(openai_logprobs(event.logprobs)))
                self._bare_logprobs.append(
                    encode(openai_logprobs(event.logprobs, with_bytes=False))
                )
            yield from self.add(event)
            return
        if isinstance(event, StartEvent):
            self._state = {"status": "in_progress"}
        elif isinstance(event, DoneEvent):
            self._state = _ending(event)
            yield from self.finish(event)
        else:
            code = _ERROR_CODES.get(event.code, "server_error")
            message = HttpError.of(event.as_error()).for_openai()[1]["error"]["message"]
            self._state = {"status": "failed", "error": {"code": code, "message": message}}
        # The API has no event for a response that was cancelled.
        status = self._state["status"].replace("cancelled", "incomplete")
        yield {"type": f"response.{status}", "response": self._response()}

    def _numbered(self, events: Iterable[Json]) -> Iterator[bytes]:
        for event in events:
            number = self._num_events
            self._num_events += 1
            if number > self._starting_after:
                yield named_event(event | {"sequence_number": number})

    def _response(self) -> RawJson:
        head = {
            "id": ID_PREFIX + self._call_id,
            "object": "response",
            "created_at": self.setup.created_at,
            "model": self.setup.model,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "output": list(map(self._item, self.blocks)),
        }
        return RawJson(b"%b,%b" % (encode(head | self._state)[:-1], self.setup.echo[1:].encode()))

    def _item(self, block: Block) -> Json:
        is_cut = (
            block is self.blocks[-1] and self._state["status"] != "completed" and self.has_ended
        )
        status = "incomplete" if is_cut else "in_progress" if block.is_open else "completed"
        item = {"id": item_id(block.kind, self._call_id, block.index), "status": status}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        if namespace := self.setup.namespaces.get(block.name):
            call |= {"namespace": namespace, "name": block.name[len(namespace) + 1 :]}
        return item | {"type": "function_call"} | call

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _STREAMS[block.kind], "text": block.text}
        more = {"annotations": [], "logprobs": self._text_logprobs}
        return part | more if block.kind == "text" else part

    def _delta(self, block: Block, piece: str) -> Json:
        event = self._about(block, f"{_STREAMS[block.kind]}.delta", delta=piece)
        if block.kind == "text":
            news = self._bare_logprobs[self._num_sent_logprobs :]
            self._num_sent_logprobs += len(news)
            event["logprobs"] = [] if self.setup.is_background else join_lists(news)
        return event

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        place = {"output_index": block.index} | (
            {} if block.kind == "call" else {"content_index": 0}
        )
        about = {"item_id": item_id(block.kind, self._call_id, block.index)}
        return {"type": f"response.{kind}", **about, **place, **fields}


def _ending(done: DoneEvent) -> Json:
    usage = {
        "input_tokens": done.usage["prompt_tokens"],
        "input_tokens_details": {
            "cached_tokens": done.stats.get("cached_tokens", 0),
            "cache_write_tokens": 0,
        },
        "output_tokens": done.usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": done.stats.get("reasoning_tokens", 0)},
        "total_tokens": done.usage["prompt_tokens"] + done.usage["completion_tokens"],
    }
    details = {"reason": "max_output_tokens"} if done.finish_reason == "length" else None
    status = _STATUS.get(done.finish_reason, "completed")
    return {"status": status, "incomplete_details": details, "usage": usage}
