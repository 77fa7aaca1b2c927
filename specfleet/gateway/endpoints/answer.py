"""What every dialect's answer does: it is made of events, and goes out whole or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import DoneEvent, Event, Json
from specfleet_common.protocol.raw_json import dump_json


class Answer(ABC):
    """The answer to one call. It is given each event, with the index of its request."""

    @abstractmethod
    def note(self, index: int, event: Event) -> None:
        """Takes an event towards `encode_whole`."""

    @abstractmethod
    def encode_whole(self, dones: Sequence[DoneEvent]) -> bytes:
        """Gives the answer as JSON, once every event has been noted."""


class Streamable(Answer):
    """An answer that can also go out as server-sent events."""

    keep_alive: ClassVar[bytes] = b""  # sent in a silence, such as a long prompt's

    @abstractmethod
    def stream(self, index: int, event: Event) -> Iterable[bytes]:
        """Takes an event in place of `note`, and gives the server-sent events that it makes."""

    @abstractmethod
    def fail(self, error: RequestError) -> Iterable[bytes]:
        """Ends a stream that has begun."""


def encode(value: object) -> bytes:
    """Writes JSON in ASCII, because some clients also split a stream at U+2028 and the like."""
    return dump_json(value, ensure_ascii=True, separators=(",", ":"), allow_nan=False)


def named_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def openai_logprobs(rows: list[Json], *, with_bytes: bool = True) -> list[Json]:
    names = ("token", "logprob", "bytes") if with_bytes else ("token", "logprob")
    return [
        {name: row[name] for name in names}
        | {"top_logprobs": [{name: top[name] for name in names} for top in row["top_logprobs"]]}
        for row in rows
    ]
