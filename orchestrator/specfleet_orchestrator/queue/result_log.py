"""A request's result stream, which is both its commit log and the fence around its owner."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from specfleet_common.errors import invalid
from specfleet_common.protocol.checksum import checksum
from specfleet_common.protocol.entry import Submission
from specfleet_common.protocol.events import (
    ErrorEvent,
    Event,
    LastEvent,
    decode_event,
    encode_event,
)
from specfleet_common.protocol.keys import GROUP, EntryKey
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_orchestrator.queue import lua

# With this many events unwritten, the next round waits.
MAX_UNWRITTEN = 32
_ID_IN_USE = -3


class NotOursError(Exception):
    """There is nothing more to write: the entry is settled, or has had another owner."""


@dataclass(frozen=True)
class Opened:
    """What Redis said when a result log was opened."""

    now_ms: int  # by Redis's clock, which gave the entry its id
    queue_position: int  # how many entries of its lane are before it


class ResultLog:
    """The writer of one request's events. It writes only while we hold the lease.

    Each event's `crc` covers all before it, so the last one tells whose history it is.
    """

    def __init__(
        self, streams: Streams, owner: str, key: EntryKey, submission: Submission, ttl_s: int
    ) -> None:
        self.id = submission.id or str(key)
        self.events: list[dict[str, str]] = []  # as Redis holds them
        self.num_score_bytes = 0  # of the log-probabilities in them
        self.is_damaged = False  # someone has deleted or added events
        self.expires_at_ms = 0  # by Redis's clock, once the last event is written
        self.on_failure: Callable[[Exception], None] = lambda _: None
        self._streams = streams
        self._owner = owner
        self._key = key
        self._submission = submission
        self._ttl_s = ttl_s
        self._has_ended = False
        self._num_written = self._num_missing = 0
        self._writer: asyncio.Task[None] | None = None
        self._failure: Exception | None = None

    async def open(self) -> Opened:
        """Claims the id, and reads the events of earlier owners.

        Called in the entries' order, so that an id goes to the first, however long it waits.
        """
        length, *rest = await self._run("open")
        await self._check(length)
        if length:
            key = self._streams.keys.results(self.id)
            written = await with_retries(lambda: self._streams.read(key, "0", block=False))
            self.events = [entry.text() for entry in written]
            self.num_score_bytes = sum(map(_score_bytes, self.events))
            self.is_damaged = not all(
                entry.id == f"{n}-0" and "crc" in event
                for n, (entry, event) in enumerate(zip(written, self.events, strict=True), 1)
            )
            self._num_written = len(written)
            self._num_missing = length - len(written) if self.is_damaged else 0
        return Opened(*rest)

    def history(self) -> Iterator[Event | None]:
        """Decodes the events so far, one at a time. One of a type that we do not know is None."""
        return map(decode_event, self.events)

    async def append(self, event: Event) -> None:
        """Writes in the background, in order. Waits only for the last event, or if Redis lags."""
        self._add(event)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_behind())
        if self._has_ended or len(self.events) - self._num_written >= MAX_UNWRITTEN:
            await self.flush()

    async def flush(self) -> None:
        if self._writer:
            await self._writer
        if self._failure:
            raise self._failure

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()

    def _add(self, event: Event) -> None:
        if self._failure:
            raise self._failure
        fields = encode_event(event)
        self.num_score_bytes += _score_bytes(fields)
        self._has_ended = isinstance(event, LastEvent)
        if self._has_ended and self._submission.metadata is not None:
            fields["metadata"] = self._submission.metadata
        if not self.events:
            fields |= {"entry_id": str(self._key), "digest": self._submission.digest}
        self.events.append(fields | {"crc": checksum(self._crc(len(self.events)), fields)})

    def _crc(self, length: int) -> str:
        return self.events[length - 1].get("crc", "") if length else ""

    async def _write_behind(self) -> None:
        await asyncio.sleep(0)  # the next round's job goes out first
        try:
            await self._write()
        except Exception as error:
            self._failure = error
            self.on_failure(error)

    async def _write(self) -> None:
        while (after := self._num_written) < len(self.events):
            batch = self.events[after : after + MAX_UNWRITTEN]
            is_last = self._has_ended and after + len(batch) == len(self.events)
            ttl_s = self._ttl_s if is_last else 0
            flat = [item for e in batch for item in (str(2 * len(e)), *chain(*e.items()))]
            expected = after + self._num_missing, self._crc(after)
            length, *rest = await self._run("append", *expected, ttl_s, *flat)
            await self._check(length)
            length -= self._num_missing
            if not 0 <= length <= len(self.events) or rest[0].decode() != self._crc(length):
                raise NotOursError  # if the entry is ours again, it is taken over afresh
            # If Redis has lost the stream's tail, this goes back and the same events are
            # written again, because readers have already passed their ids.
            self._num_written = length
            self.expires_at_ms = rest[1] if rest[1:] else 0

    async def _check(self, length: int) -> None:
        if length == _ID_IN_USE and self.id != str(self._key):
            refusal = invalid("id", f"{self.id!r} is in use by another request; choose a new id")
            self.id = str(self._key)
            self.events = []
            self._num_written = self._num_missing = 0
            self._add(ErrorEvent.of(refusal))
            await self._run("open")
            await self._write()
        if length < 0:
            raise NotOursError

    async def _run(self, step: str, *arguments: str | int) -> Any:
        keys, entry, submission = self._streams.keys, self._key, self._submission
        script = partial(self._streams.run_script, lua.source("fence", step))
        names = [keys.lane(entry.lane), keys.results(self.id), keys.claims, keys.deaths(entry)]
        names += [keys.requests, keys.batch, keys.attachment(self.id)]
        if submission.reply_to:
            names.append(keys.replies(submission.reply_to))
        who = GROUP, self._owner, entry.id, str(entry), self.id, submission.digest
        return await with_retries(lambda: script(names, *who, *arguments))


def _score_bytes(fields: Mapping[str, str]) -> int:
    return len(fields.get("logprobs", "")) + len(fields.get("prompt_logprobs", ""))
