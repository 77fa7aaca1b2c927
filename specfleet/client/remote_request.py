"""One request as its client sees it: each event once, whatever becomes of Redis meanwhile."""

import asyncio
import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Self

from redis.exceptions import RedisError

from specfleet.client.delivered import Delivered, Event
from specfleet.client.multiplex import Multiplexer, Subscription, position
from specfleet.client.patience import Patience
from specfleet_common.errors import RequestError, first_line, quote
from specfleet_common.protocol.entry import read_entry
from specfleet_common.redis.streams import Entry, Streams, parse_entries

_JSON_FIELDS = {
    *("token_ids", "logprobs", "tool_calls", "usage", "stats"),
    *("retryable", "seed", "prompt_tokens"),
}
_INTERNAL_FIELDS = {"entry_id", "digest", "crc", "checkpoint"}
_BULK = "batch:"
# After this much silence a reader looks whether Redis still has its request. The wait doubles.
_MIN_SILENCE_S, _MAX_SILENCE_S = 1.0, 4.0
_BULK_SILENCE_S = 20.0  # there, a long wait is the rule
_TIMEOUT_GRACE_S = 2.0


def decode(entry: Entry) -> Event:
    fields = ((k, v) for k, v in entry.text().items() if k not in _INTERNAL_FIELDS)
    return {k: json.loads(v) if k in _JSON_FIELDS else v for k, v in fields}


def encode(request: object) -> bytes:
    """Half a surrogate pair becomes its JSON escape, which is then refused by name."""
    return json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace")


def error_event(error: RequestError | RedisError) -> Event:
    if isinstance(error, RedisError):
        error = RequestError("internal", f"Redis: {first_line(error)}")
    fields = {"code": error.code, "retryable": error.retryable, "message": str(error)}
    return {"type": "error", **fields}


def is_last(event: Event) -> bool:
    return event["type"] in ("done", "error")


class RemoteRequest:
    """Iterates over decoded events. The last is always `done` or `error`, even if Redis fails."""

    def __init__(
        self,
        streams: Streams,
        multiplexer: Multiplexer,
        patience_s: float | None,
        request_id: str,
        on_abandon: Callable[[str], None] | None,
    ) -> None:
        self.id = request_id
        self._streams, self._multiplexer = streams, multiplexer
        self._patience_s, self._on_abandon = patience_s, on_abandon
        self._body: dict[str, Any] | None = None  # a resumed call has none
        self._bulk = False
        self._made_at = time.monotonic()
        self._sent: str | None = None  # our entry's name: its id, after `batch:` in the bulk lane
        self._queued = request_id  # the name of the entry being served, as far as we know
        self._is_original = False  # whether that is our entry
        self._delivered = Delivered()
        self._subscription: Subscription | None = None
        self._watching = ExitStack()
        self._is_over = False
        self.failure: RequestError | RedisError | None = None  # of sending it

    @property
    def start(self) -> Event | None:
        return self._delivered.start

    async def send(self, body: dict[str, Any], *, bulk: bool) -> None:
        self._body, self._bulk = body, bulk
        try:
            await Patience(self._patience_s).repeat(self._add)
        except (RequestError, RedisError) as error:
            self.failure = error
        except asyncio.CancelledError:
            self.close()
            raise

    async def last(self) -> Event:
        with self:
            while not is_last(event := await anext(self)):
                pass
        return event

    async def forget(self) -> None:
        """Deletes the ended result, unless a repeat of ours would then be generated again."""
        with suppress(RedisError):  # it expires anyway
            if self._is_original or not await self._is_queued(self._sent or ""):
                await self._streams.redis.delete(self._streams.keys.results(self.id))

    def close(self) -> None:
        """Stops reading, and cancels a request that has not ended. It is safe to repeat."""
        self._unwatch()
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
            event = error_event(error)
            self.close()  # the fleet may still be at work on it
        if is_last(event):
            self._is_over = True
            self._unwatch()
            if self._body and self._body.get("metadata") is not None:
                event["metadata"] = self._body["metadata"]  # as a value, not as text
        return event

    async def _next(self) -> Event:
        if self.failure:
            raise self.failure
        patience = Patience(self._patience_s)
        longest_s = _BULK_SILENCE_S if self._bulk else _MAX_SILENCE_S
        silence_s = longest_s if self._bulk else _MIN_SILENCE_S
        while not self._is_over:
            try:
                self._subscription = subscription = self._subscription or self._watch_from_start()
                if arrival := await subscription.next(silence_s):
                    if event := self._delivered.news(await self._accept(subscription, *arrival)):
                        return event
                elif not self._is_over:
                    self._check_deadline()
                    await self._recover(subscription)
                    silence_s = min(2 * silence_s, longest_s)
                patience = Patience(self._patience_s)
            except RedisError as error:
                self._unwatch()  # Redis may come back with less than we have read
                silence_s = _MIN_SILENCE_S
                self._check_deadline()
                await patience.wait(error)
        raise StopAsyncIteration

    def _check_deadline(self) -> None:
        """The fleet ends a late request, but only while there is a fleet."""
        limit_s = self._body and self._body.get("timeout_s")
        waited_s = time.monotonic() - self._made_at - _TIMEOUT_GRACE_S
        if isinstance(limit_s, int | float) and 0 < limit_s < waited_s:
            raise RequestError("timeout", f"timeout_s: the fleet gave no answer in {limit_s} s")

    def _watch_from_start(self) -> Subscription:
        self._delivered.rewind()
        names = filter(None, (self.id, self._sent))
        subscription = self._multiplexer.subscription(map(self._streams.keys.results, names))
        return self._watching.enter_context(subscription)

    def _unwatch(self) -> None:
        self._subscription = None
        self._watching.close()

    async def _accept(self, subscription: Subscription, key: str, entry: Entry) -> Event:
        """The event; or our refusal, if the event is of another body that has our id."""
        results = self._streams.keys.results
        if not self._sent or key != results(self.id) or entry.id != "1-0":
            return decode(entry)
        first = entry.text()
        self._is_original = first.get("entry_id") == self._sent
        if not self._is_original and first.get("digest") != self._digest():
            # The fleet may be of another release, with other digests, so it has the last word.
            while await self._is_queued(self._sent):
                await asyncio.sleep(0.05)
            if refusal := await self._streams.first(results(self._sent)):
                return decode(refusal)
        subscription.cursors.pop(results(self._sent), None)
        return decode(entry)

    def _digest(self) -> str:
        return read_entry([(b"json", encode(self._body))]).digest

    async def _recover(self, subscription: Subscription) -> None:
        """Starts the reading again if Redis has lost some of the result, or the whole request."""
        key = self._streams.keys.results(self.id or self._queued)
        # In this order, because an entry goes only after its result is there.
        is_queued = await self._is_queued(self._queued) or (
            not await self._streams.redis.exists(key) and await self._find_entry()
        )
        if newest := await self._streams.redis.xrevrange(key, count=1):
            if position(os.fsdecode(newest[0][0] or "")) < position(
                subscription.cursors.get(key, "0-0")
            ):
                self._unwatch()
        elif is_queued or await self._was_refused():
            if subscription.cursors.get(key, "0-0") != "0-0":
                self._unwatch()
        elif self._body is None:
            gone = f"id: no request {quote(self.id)} is known; its result may have expired"
            raise RequestError("invalid_request", gone)
        else:
            self._unwatch()
            if self._delivered.start:  # a new entry would get a new seed, and so another answer
                self._body = self._body | {"seed": self._delivered.start["seed"]}
            await self._add()

    async def _add(self) -> None:
        keys = self._streams.keys
        lane, prefix = (keys.batch, _BULK) if self._bulk else (keys.requests, "")
        entry_id = await self._streams.redis.xadd(lane, {"json": encode(self._body)})
        self._sent = self._queued = prefix + os.fsdecode(entry_id)

    async def _was_refused(self) -> bool:
        results = self._streams.keys.results
        return bool(self._sent and await self._streams.redis.exists(results(self._sent)))

    async def _is_queued(self, name: str) -> bool:
        keys, entry_id = self._streams.keys, name.removeprefix(_BULK)
        with suppress(ValueError):
            if len(position(entry_id)) == 2:
                lane = keys.requests if entry_id == name else keys.batch
                return bool(await self._streams.redis.xrange(lane, entry_id, entry_id))
        return False

    async def _find_entry(self) -> bool:
        """Looks for an earlier sending of our id, which has no result while it waits its turn."""
        keys, wanted = self._streams.keys, self.id.encode()
        for lane, prefix in ((keys.requests, ""), (keys.batch, _BULK)):
            after = "-"
            while entries := parse_entries(
                await self._streams.redis.xrange(lane, after, count=256)
            ):
                for entry in entries:
                    is_likely = any(wanted in value for _, value in entry.fields)
                    if is_likely and read_entry(entry.fields).id == self.id:
                        self._queued = prefix + entry.id
                        return True
                after = f"({entries[-1].id}"
        return False
