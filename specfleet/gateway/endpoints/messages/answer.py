"""A message of the Messages API, and the events that stream it."""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence

from pydantic_core import from_json

from specfleet.gateway.endpoints.answer import Streamable, encode, named_event
from specfleet.gateway.endpoints.blocks import Block, BlockWriter
from specfleet.gateway.endpoints.errors import HttpError
from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import DoneEvent, Event, Json, StartEvent, TokensEvent
from specfleet_common.protocol.raw_json import RawJson

# The type of each kind's deltas, and the key that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_NO_CACHE = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}


class MessageAnswer(BlockWriter, Streamable):
    """One message. With a `max_tokens` of 0, it shows nothing of what was generated."""

    keep_alive = named_event({"type": "ping"})

    def __init__(self, call_id: str, max_tokens: int) -> None:
        super().__init__()
        self._head = {"id": f"msg_{call_id}", "type": "message", "role": "assistant"}
        self._max_tokens = max_tokens

    def note(self, index: int, event: Event) -> None:
        deque(self._events(event), maxlen=0)

    def encode_whole(self, dones: Sequence[DoneEvent]) -> bytes:
        (done,) = dones
        content = [
            _content(block, is_whole=done.finish_reason == "tool_calls") for block in self.blocks
        ]
        ending = self._ending(done) | {"usage": self._usage(done)}
        return encode(self._head | {"content": content} | ending)

    def stream(self, index: int, event: Event) -> Iterator[bytes]:
        return map(named_event, self._events(event))

    def fail(self, error: RequestError) -> Iterator[bytes]:
        yield named_event(HttpError.of(error).for_anthropic()[1])

    def opened(self, block: Block) -> Iterator[Json]:
        empty = _content(block, is_whole=False)
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grew(self, block: Block, piece: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: piece})

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _signature(block)})
        yield {"type": "content_block_stop", "index": block.index}

    def _events(self, event: Event) -> Iterator[Json]:
        if isinstance(event, StartEvent):
            self._head["model"] = event.model
            usage = {"input_tokens": event.prompt_tokens, "output_tokens": 0} | _NO_CACHE
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": self._head | empty | {"usage": usage}}
        elif isinstance(event, TokensEvent) and self._max_tokens:
            yield from self.add(event)
        elif isinstance(event, DoneEvent):
            if self._max_tokens:
                yield from self.finish(event)
            ending = {"delta": self._ending(event), "usage": self._usage(event)}
            yield {"type": "message_delta"} | ending
            yield {"type": "message_stop"}

    def _ending(self, done: DoneEvent) -> Json:
        if not self._max_tokens or done.finish_reason == "cancelled":
            reason = "max_tokens"  # the API has no other word for an answer that was cut short
        elif done.finish_reason == "length":
            is_early = done.usage["completion_tokens"] < self._max_tokens
            reason = "model_context_window_exceeded" if is_early else "max_tokens"
        elif done.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if done.stop_string else "end_turn"
        stop = done.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self, done: DoneEvent) -> Json:
        """Here `input_tokens` leaves out those that were cached."""
        cached = done.stats.get("cached_tokens", 0)
        return _NO_CACHE | {
            "input_tokens": done.usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": min(self._max_tokens, done.usage["completion_tokens"]),
        }


def _content(block: Block, *, is_whole: bool) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    given = RawJson(block.text.encode()) if is_whole else _readable_part(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": given}


def _readable_part(arguments: str) -> object:
    """Reads arguments that may have been cut short, as the SDKs do with those of a stream."""
    try:
        given = from_json(arguments, allow_partial=True)
        encode(given)
    except ValueError:
        return {}
    return given


def _signature(block: Block) -> str:
    """Gives a digest, since clients drop a thinking block that has no signature."""
    return hashlib.sha256(block.text.encode()).hexdigest() if block.pieces else ""


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
