"""Follows any number of streams over a few connections."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from redis.exceptions import ResponseError

from specfleet_common.redis.streams import BLOCK_MS, MAX_CONNECTIONS, Entry, Streams, parse_entries

_MAX_READS = MAX_CONNECTIONS // 2


def position(entry_id: str) -> tuple[int, ...]:
    return tuple(map(int, entry_id.split("-")))


class Subscription:
    """One reader's place in some streams, and what has come for it."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.cursors = dict.fromkeys(keys, "0-0")
        self._arrived: deque[tuple[str, Entry]] = deque()
        self._error: Exception | None = None
        self._stirred = asyncio.Event()

    async def next(self, timeout_s: float) -> tuple[str, Entry] | None:
        """Gives the next entry with its key, or None after that much silence."""
        if not self._arrived and not self._error:
            self._stirred.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._stirred.wait()
        if self._arrived:
            return self._arrived.popleft()
        if self._error:
            raise self._error
        return None

    def offer(self, key: str, entries: list[Entry]) -> None:
        """Takes the entries that it lacks. Reads overlap, so it may have some already."""
        for entry in entries:
            if key in self.cursors and position(entry.id) > position(self.cursors[key]):
                self.cursors[key] = entry.id
                self._arrived.append((key, entry))
                self._stirred.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self.cursors = {}
        self._stirred.set()


class Multiplexer:
    """One blocking XREAD covers every subscription.

    A blocked read cannot take another key, so a newcomer starts a new read at once, on another
    connection. The older read is left to end by itself, which keeps its connection usable.
    """

    def __init__(self, streams: Streams, pause_s: float = 0.0) -> None:
        self._streams = streams
        self._pause_s = pause_s
        self._subscriptions: set[Subscription] = set()
        self._reads: list[asyncio.Task[None]] = []  # in flight, oldest first
        self._newest: asyncio.Task[None] | None = None
        self._is_starting = False

    @contextmanager
    def subscribe(self, keys: Iterable[str]) -> Iterator[Subscription]:
        """Follows these streams, each from its start."""
        self._subscriptions.add(subscription := Subscription(keys))
        self._start_read()
        try:
            yield subscription
        finally:
            self._subscriptions.discard(subscription)

    async def aclose(self) -> None:
        self._fail(self._subscriptions, RuntimeError("the client is closed"))
        for read in self._reads:
            read.cancel()
        await asyncio.gather(*self._reads, return_exceptions=True)

    def _start_read(self) -> None:
        if self._is_starting:
            return
        self._is_starting = True
        self._reads = [read for read in self._reads if not read.done()]
        if len(self._reads) >= _MAX_READS:
            # Not the oldest: under a steady rush of newcomers, no read would live to its reply.
            self._reads.pop().cancel()
        self._newest = asyncio.create_task(self._read())
        self._reads.append(self._newest)

    async def _read(self) -> None:
        await asyncio.sleep(self._pause_s)  # even at 0, readers whose stream just ended leave
        self._is_starting = False
        readers: dict[str, list[Subscription]] = {}
        cursors: dict[str, str] = {}
        for subscription in (subscriptions := set(self._subscriptions)):
            for key, cursor in subscription.cursors.items():
                readers.setdefault(key, []).append(subscription)
                cursors[key] = min(cursor, cursors[key], key=position) if key in cursors else cursor
        if not cursors:
            return
        try:
            reply = await self._streams.redis.execute_command(
                "XREAD", "BLOCK", BLOCK_MS, "STREAMS", *cursors, *cursors.values()
            )
            for name, raw in reply or ():
                entries = parse_entries(raw)
                for subscription in readers[name.decode()]:
                    subscription.offer(name.decode(), entries)
        except Exception as error:
            self._fail(await self._to_blame(readers, error) or subscriptions, error)
        if asyncio.current_task() is self._newest:
            self._start_read()

    async def _to_blame(
        self, readers: dict[str, list[Subscription]], error: Exception
    ) -> set[Subscription]:
        """Finds the readers of a key that is no stream, which fails the whole read."""
        if isinstance(error, ResponseError) and "WRONGTYPE" in str(error):
            with suppress(Exception):
                for key, subscriptions in readers.items():
                    if await self._streams.redis.type(key) not in (b"stream", b"none"):
                        return set(subscriptions)
        return set()

    def _fail(self, subscriptions: set[Subscription], error: Exception) -> None:
        for subscription in subscriptions:
            subscription.fail(error)
        self._subscriptions = self._subscriptions - subscriptions
