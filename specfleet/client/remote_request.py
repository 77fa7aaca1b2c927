"""One request as its client sees it: each event once, whatever becomes of Redis meanwhile."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Self

from redis.exceptions import OutOfMemoryError, RedisError

from specfleet.client.delivered import Delivered
from specfleet.client.history import History
from specfleet.client.multiplex import Multiplexer, Subscription, position
from specfleet_common.errors import RequestError, first_line, invalid, quote
from specfleet_common.protocol.entry import encode_request, read_entry, read_request
from specfleet_common.protocol.events import (
    ErrorEvent,
    Event,
    LastEvent,
    StartEvent,
    decode_event,
    with_metadata,
)
from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.redis.retries import is_transient, with_retries
from specfleet_common.redis.streams import Entry, Streams, parse_entries

# After this much silence a reader looks whether Redis still has its request. The wait doubles.
_MIN_SILENCE_S, _MAX_SILENCE_S = 1.0, 4.0
_BULK_SILENCE_S = 20.0  # there, a long wait is the rule
_TIMEOUT_GRACE_S = 2.0
_FULL = "Redis is full (maxmemory), and takes no request until others have ended; try later"


def as_request_error(error: RequestError | RedisError) -> RequestError:
    """Turns a refusal by Redis, which no retry would mend, into an `internal` error."""
    if isinstance(error, RedisError):
        return RequestError("internal", f"Redis: {first_line(error)}")
    return error


async def add_cancel(streams: Streams, request_id: str) -> None:
    await _add_even_if_full(streams, streams.keys.cancel, "id", request_id)


async def _add_even_if_full(streams: Streams, key: str, name: str, value: str | bytes) -> str:
    """Adds an entry. Only a full Redis needs a script, which a client's ACL may forbid."""

    try:
        entry_id = await streams.quick.run("XADD", key, "*", name, value)
    except OutOfMemoryError:
        (entry_id,) = await streams.write(("XADD", key, "*", name, value))
    return os.fsdecode(entry_id)


class RemoteRequest:
    """A sent request, as an iterator of events. Even if Redis fails, it has a last event."""

    def __init__(
        self,
        streams: Streams,
        multiplexer: Multiplexer,
        patience_s: float | None,
        request_id: str,
        on_abandon: Callable[[str], None] | None,
    ) -> None:
        self.id = request_id
        self._streams = streams
        self._multiplexer = multiplexer
        self._patience_s = patience_s
        self._on_abandon = on_abandon
        self._body: dict[str, Any] | None = None  # a resumed request has none
        self._lane = Lane.INTERACTIVE
        self._made_at = time.monotonic()
        self._sent: EntryKey | None = None  # our entry
        self._queued = EntryKey.parse(request_id)  # the entry being served, as far as we know
        self._is_original = False  # whether that is our entry
        self._delivered = Delivered()
        self._history = History()
        self._subscription: Subscription | None = None
        self._subscribed = ExitStack()
        self._silence_s = _MIN_SILENCE_S
        self._is_over = False
        self.failure: RequestError | None = None  # of sending it
        self.is_cancelled = False  # by its sender, who still reads it

    @property
    def start(self) -> StartEvent | None:
        return self._delivered.start

    @property
    def entry(self) -> EntryKey:
        """The entry that it was last sent as."""
        assert self._sent
        return self._sent

    async def send(self, body: dict[str, Any], lane: Lane) -> None:
        self._body = body
        self._lane = lane
        num_breaks = self._streams.primary.num_breaks
        try:
            await with_retries(self._add, self._patience_s, when=self._is_worth_waiting)
        except OutOfMemoryError:
            self.failure = RequestError("overloaded", _FULL)
            if num_breaks == self._streams.primary.num_breaks:
                self._on_abandon = None  # nothing was queued, and a cancel would take room
        except (RequestError, RedisError) as error:
            self.failure = as_request_error(error)
        except asyncio.CancelledError:
            self.close()
            raise

    async def last(self) -> LastEvent:
        with self:
            while not isinstance(event := await anext(self), LastEvent):
                pass
        return event

    async def forget(self) -> None:
        """Deletes the ended result, unless a repeat of ours would then be generated again."""
        with suppress(RedisError):  # it expires anyway
            if self._is_original or not await self._is_queued(self._sent):
                await self._streams.redis.delete(self._streams.keys.results(self.id))

    def keep(self) -> None:
        """Lets it go on when nobody reads it."""
        self._on_abandon = None

    def close(self) -> None:
        """Stops reading, and cancels a request that has not ended. It is safe to repeat."""
        self._unsubscribe()
        if not self._is_over and self._on_abandon and self.id:
            self._on_abandon(self.id)
        self._is_over = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._is_over:
            raise StopAsyncIteration
        try:
            event = await self._next()
        except (RequestError, RedisError) as error:
            event = ErrorEvent.of(as_request_error(error))
            self.close()  # the fleet may still be at work on it
        if isinstance(event, LastEvent):
            self._is_over = True
            self._unsubscribe()
            if self._body and self._body.get("metadata") is not None:
                return with_metadata(event, self._body["metadata"])  # as a value, not as text
        return event

    def _is_worth_waiting(self, error: Exception) -> bool:
        """Says whether to send again. Only bulk work waits for room in a full Redis."""
        if isinstance(error, OutOfMemoryError):
            return self._lane is Lane.BULK
        return is_transient(error)

    async def _next(self) -> Event:
        if self.failure:
            raise self.failure
        self._silence_s = _BULK_SILENCE_S if self._lane is Lane.BULK else _MIN_SILENCE_S
        while not self._is_over:
            if event := await with_retries(self._poll, self._patience_s):
                return event
        raise StopAsyncIteration

    async def _poll(self) -> Event | None:
        """Gives the next event if it is new. After a silence, looks for what Redis has lost."""
        if self._is_over:
            return None
        try:
            if self.is_cancelled and not self._subscription:  # Redis may have lost the cancel
                await add_cancel(self._streams, self.id)
            self._subscription = subscription = self._subscription or self._subscribe_from_start()
            if arrival := await subscription.next(self._silence_s):
                if self._is_a_strangers(*arrival):
                    return None
                fields = (await self._accept(subscription, *arrival)).text()
                if not self._history.extend(fields):
                    self._unsubscribe()  # what we had read was lost, and written in other pieces
                    return None
                event = decode_event(fields)
                return event and self._delivered.news(event)
            if not self._is_over:
                self._check_deadline()
                await self._recover(subscription)
                longest_s = _BULK_SILENCE_S if self._lane is Lane.BULK else _MAX_SILENCE_S
                self._silence_s = min(2 * self._silence_s, longest_s)
        except RedisError:
            self._unsubscribe()  # Redis may come back with less than we have read
            self._silence_s = _MIN_SILENCE_S
            self._check_deadline()
            raise
        return None

    def _check_deadline(self) -> None:
        """Raises `timeout` when that is overdue, for the case that no fleet is there to."""
        limit_s = self._body and self._body.get("timeout_s")
        waited_s = time.monotonic() - self._made_at - _TIMEOUT_GRACE_S
        if isinstance(limit_s, int | float) and 0 < limit_s < waited_s:
            raise RequestError("timeout", f"the fleet gave no answer in {limit_s} s", "timeout_s")

    def _subscribe_from_start(self) -> Subscription:
        self._delivered.rewind()
        self._history.rewind()
        names = [str(name) for name in (self.id, self._sent) if name]
        subscription = self._multiplexer.subscribe(map(self._streams.keys.results, names))
        return self._subscribed.enter_context(subscription)

    def _unsubscribe(self) -> None:
        self._subscription = None
        self._subscribed.close()

    def _is_a_strangers(self, key: str, entry: Entry) -> bool:
        """Under our entry's id we get only a refusal. A new primary may reuse that id."""
        is_refusal = entry.id == "1-0" and entry.text().get("type") == ErrorEvent.type
        return key != self._streams.keys.results(self.id) and not is_refusal

    async def _accept(self, subscription: Subscription, key: str, entry: Entry) -> Entry:
        """Gives the entry, or our refusal if the entry is of another body that has our id."""
        results = self._streams.keys.results
        if not self._sent or key != results(self.id) or entry.id != "1-0":
            return entry
        first = entry.text()
        self._is_original = first.get("entry_id") == str(self._sent)
        if not self._is_original and first.get("digest") != read_request(self._body).digest:
            # The fleet may be of another release, with other digests, so it has the last word.
            while await self._is_queued(self._sent):
                await asyncio.sleep(0.05)
            if refusal := await self._streams.first(results(self._sent)):
                return refusal
        subscription.cursors.pop(results(self._sent), None)
        return entry

    async def _recover(self, subscription: Subscription) -> None:
        """Starts the reading again if Redis has lost some of the result, or the whole request."""
        key = self._streams.keys.results(self.id or self._queued or "")
        await self._streams.check_primary()
        # In this order, because an entry goes only after its result is there.
        is_queued = await self._is_queued(self._queued) or (
            not await self._streams.redis.exists(key) and await self._find_entry()
        )
        cursor = position(subscription.cursors.get(key, "0-0"))
        if newest := await self._streams.last(key):
            is_other = not self._history.ends_with(newest.text())
            if position(newest.id) < cursor or (position(newest.id) == cursor and is_other):
                self._unsubscribe()
        elif is_queued or await self._was_refused():
            if any(cursor):
                self._unsubscribe()
        elif self._body is None:
            gone = f"no request {quote(self.id)} is known; its result may have expired"
            raise invalid("id", gone)
        else:
            self._unsubscribe()
            if self._delivered.start:  # a new entry would get a new seed, and so another answer
                self._body = self._body | {"seed": self._delivered.start.seed}
            # It was taken once, so a full Redis does not refuse it now.
            lane = self._streams.keys.lane(self._lane)
            data = encode_request(self._body)
            self._note_sent(await _add_even_if_full(self._streams, lane, "json", data))

    async def _add(self) -> None:
        stream = self._streams.keys.lane(self._lane)
        entry_id = await self._streams.redis.xadd(stream, {"json": encode_request(self._body)})
        self._note_sent(entry_id)

    def _note_sent(self, entry_id: str | bytes) -> None:
        self._sent = self._queued = EntryKey(self._lane, os.fsdecode(entry_id))

    async def _was_refused(self) -> bool:
        key = self._streams.keys.results(self._sent or "")
        first = await self._streams.first(key) if self._sent else None
        return bool(first and not self._is_a_strangers(key, first))

    async def _is_queued(self, entry: EntryKey | None) -> bool:
        redis, keys = self._streams.redis, self._streams.keys
        return bool(entry and await redis.xrange(keys.lane(entry.lane), entry.id, entry.id))

    async def _find_entry(self) -> bool:
        """Looks for an earlier sending of our id, which has no result while it waits its turn."""
        redis, keys = self._streams.redis, self._streams.keys
        wanted = self.id.encode()
        for lane in Lane:
            after = "-"
            while entries := parse_entries(await redis.xrange(keys.lane(lane), after, count=256)):
                for entry in entries:
                    is_likely = any(wanted in value for _, value in entry.fields)
                    if is_likely and read_entry(entry.fields).id == self.id:
                        self._queued = EntryKey(lane, entry.id)
                        return True
                after = f"({entries[-1].id}"
        return False
