"""Sends a call's requests to the fleet, merges their events, and cancels what is left unread."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from redis.exceptions import RedisError

from common.errors import FatalError, RequestError, first_line
from common.streams import Streams
from specfleet import protocol
from specfleet.gateway.translate import Json

# A call outlasts a restart of Redis or of any role, but not a fleet that stays away.
PATIENCE_S = 60.0
_REDIS_WAIT_S = 5.0


async def read_fleet(streams: Streams) -> Json:
    try:
        async with asyncio.timeout(_REDIS_WAIT_S):
            record = await streams.redis.get(streams.keys.fleet)
    except (RedisError, TimeoutError) as error:
        raise _no_redis(error) from None
    if record is None:
        raise RequestError("unavailable", "no orchestrator is running")
    fleet: Json = json.loads(record)
    return fleet


def check_ready(fleet: Json) -> None:
    if not fleet["ready"]:
        raise RequestError("unavailable", "no target worker is ready")


class Relay:
    def __init__(self, streams: Streams, size: int) -> None:
        self.ids: list[str] = []
        self.dones: list[Json] = [{}] * size
        self._streams = streams
        # Bounded, so that what a slow reader has not taken stays in Redis.
        self._events: asyncio.Queue[tuple[int, Json | Exception]] = asyncio.Queue(size)
        self._readers: list[asyncio.Task[None]] = []
        self._unended: set[str] = set()

    @property
    def is_done(self) -> bool:
        return all(self.dones)

    async def next_event(self) -> tuple[int, Json]:
        """With the index of its request. The first failure of any request is raised."""
        index, event = await self._next_while_served()
        if isinstance(event, FatalError | RedisError):
            raise RequestError("unavailable", first_line(event))
        if isinstance(event, Exception):
            raise event
        if event["type"] == "error":
            raise RequestError(event["code"], event["message"])
        if event["type"] == "done":
            self.dones[index] = event
        return index, event

    async def _next_while_served(self) -> tuple[int, Json | Exception]:
        last_served = time.monotonic()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE_S / 12):
                    return await self._events.get()
            try:
                check_ready(await read_fleet(self._streams))
                last_served = time.monotonic()
            except RequestError:
                if time.monotonic() > last_served + PATIENCE_S:
                    raise

    async def send(self, requests: list[Json]) -> None:
        for index, request in enumerate(requests):
            try:
                request_id = await protocol.submit(self._streams, request)
            except RedisError as error:
                raise _no_redis(error) from None
            self.ids.append(request_id)
            self._unended.add(request_id)
            self._readers.append(asyncio.create_task(self._read(index, request_id)))

    async def close(self) -> None:
        for reader in self._readers:
            reader.cancel()
        with suppress(RedisError):
            for request_id in list(self._unended):
                await protocol.cancel(self._streams, request_id)

    async def _read(self, index: int, request_id: str) -> None:
        try:
            async for event in protocol.read_events(self._streams, request_id):
                if event["type"] in ("done", "error"):
                    self._unended.discard(request_id)
                if event["type"] in ("start", "tokens", "done", "error"):
                    await self._events.put((index, event))
        except Exception as error:
            await self._events.put((index, error))


@asynccontextmanager
async def relayed(streams: Streams, requests: list[Json]) -> AsyncIterator[Relay]:
    relay = Relay(streams, len(requests))
    sending = asyncio.create_task(relay.send(requests))
    try:
        await asyncio.shield(sending)  # a request whose id we never learn could not be cancelled
        yield relay
    finally:
        await asyncio.wait([sending])
        await relay.close()


def _no_redis(error: Exception) -> RequestError:
    return RequestError("unavailable", f"cannot use Redis: {first_line(error)}")
