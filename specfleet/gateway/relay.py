"""Sends a call's requests to the fleet, merges their events, and cancels what is left unread."""

import asyncio
import time
from contextlib import suppress
from typing import Self

from redis.exceptions import RedisError

from specfleet.client.remote_request import RemoteRequest
from specfleet.client.session import Session
from specfleet_common.errors import RequestError, first_line
from specfleet_common.protocol.events import DoneEvent, ErrorEvent, Event, Json
from specfleet_common.protocol.member import is_ready
from specfleet_common.redis.registry import Registry

# A call outlasts a restart of Redis or of any role, but not a fleet that stays away.
PATIENCE_S = 60.0
_REDIS_WAIT_S = 5.0
_JOINING_POLLS, _POLL_S = 20, 0.1


async def read_fleet(session: Session) -> Json:
    try:
        async with asyncio.timeout(_REDIS_WAIT_S):
            fleet = await session.fleet()
    except (RedisError, TimeoutError) as error:
        raise RequestError("unavailable", f"cannot use Redis: {first_line(error)}") from None
    if fleet is None:
        raise RequestError("unavailable", "no orchestrator is running")
    return fleet


async def check_ready(session: Session) -> None:
    """Raises unless a request would be served. It waits for a target that has just joined."""
    if (await read_fleet(session))["ready"]:
        return
    for _ in range(_JOINING_POLLS):
        with suppress(RedisError):
            if not is_ready(await Registry(session.streams).members()):
                break
        await asyncio.sleep(_POLL_S)
        if (await read_fleet(session))["ready"]:
            return
    raise RequestError("unavailable", "no target worker is ready")


class Relay:
    """The requests of one call, with their events merged into one queue."""

    def __init__(self, session: Session, size: int, closing: asyncio.Event) -> None:
        self._dones: list[DoneEvent | None] = [None] * size
        self._session = session
        # Bounded, so that what a slow reader has not taken stays in Redis.
        self._events: asyncio.Queue[tuple[int, Event | Exception]] = asyncio.Queue(size)
        self._readers: list[tuple[RemoteRequest, asyncio.Task[None]]] = []
        self._watcher = asyncio.create_task(self._fail_on(closing))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watcher.cancel()
        for remote, reader in self._readers:
            reader.cancel()
            remote.close()

    @property
    def is_done(self) -> bool:
        return all(self._dones)

    @property
    def dones(self) -> list[DoneEvent]:
        return list(filter(None, self._dones))

    async def send(self, request: Json) -> None:
        remote = await self._session.send(request)
        if remote.failure:  # each further choice would wait as long for Redis
            raise remote.failure
        self._readers.append((remote, asyncio.create_task(self._read(len(self._readers), remote))))

    async def next_event(self) -> tuple[int, Event]:
        """Gives an event with the index of its request, or raises the first failure of any."""
        index, event = await self._next_while_served()
        if isinstance(event, Exception):
            raise event
        if isinstance(event, ErrorEvent):
            raise event.as_error()
        if isinstance(event, DoneEvent):
            self._dones[index] = event
        return index, event

    async def _next_while_served(self) -> tuple[int, Event | Exception]:
        last_served = time.monotonic()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE_S / 12):
                    return await self._events.get()
            try:
                await check_ready(self._session)
                last_served = time.monotonic()
            except RequestError:
                if time.monotonic() > last_served + PATIENCE_S:
                    raise

    async def _fail_on(self, closing: asyncio.Event) -> None:
        await closing.wait()
        await self._events.put((0, RequestError("unavailable", "the gateway is stopping")))

    async def _read(self, index: int, remote: RemoteRequest) -> None:
        try:
            async for event in remote:
                await self._events.put((index, event))
        except Exception as error:
            await self._events.put((index, error))
