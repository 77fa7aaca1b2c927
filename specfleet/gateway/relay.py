"""Sends a call's requests to the fleet, merges their events, and cancels what is left unread."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Self

from specfleet.client.remote_request import RemoteRequest
from specfleet.client.session import Session
from specfleet.gateway.readiness import check_ready
from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import DoneEvent, ErrorEvent, Event, Json, StartEvent

# A call outlasts a restart of Redis or of any role, but not a fleet that stays away.
PATIENCE_S = 60.0


class Relay:
    """The requests of one call, with their events merged into one queue.

    Iterating gives each event with the index of its request, or raises the first failure of any.
    """

    def __init__(
        self,
        session: Session,
        size: int,
        closing: asyncio.Event,
        reword: Callable[[RequestError], RequestError] = lambda error: error,
    ) -> None:
        self.remotes: list[RemoteRequest] = []
        self._dones: list[DoneEvent | None] = [None] * size
        self._session = session
        self._reword = reword
        # Bounded, so that what a slow reader has not taken stays in Redis.
        self._events: asyncio.Queue[tuple[int, Event | Exception]] = asyncio.Queue(size)
        self._early: deque[tuple[int, Event]] = deque()
        self._tasks = [asyncio.create_task(self._fail_on(closing))]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        for remote in self.remotes:
            remote.close()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Event]]:
        while self._early:
            yield self._early.popleft()
        while not all(self._dones):
            yield await self.next_event()

    @property
    def dones(self) -> list[DoneEvent]:
        return list(filter(None, self._dones))

    async def send(self, request: Json) -> None:
        remote = await self._session.send(request)
        if remote.failure:  # each further choice would wait as long for Redis
            raise remote.failure
        self.follow(remote)

    def follow(self, remote: RemoteRequest) -> None:
        self._tasks.append(asyncio.create_task(self._read(len(self.remotes), remote)))
        self.remotes.append(remote)

    async def until_started(self) -> None:
        """Waits for every `start`. The events so far are kept for the iteration."""
        num_waiting = len(self._dones)
        while num_waiting:
            self._early.append(await self.next_event())
            num_waiting -= isinstance(self._early[-1][1], StartEvent)
        # OpenAI's own client takes the choices to open in the order of their indices.
        self._early = deque(sorted(self._early, key=lambda pair: pair[0]))

    async def forget(self) -> None:
        for remote in self.remotes:
            await asyncio.shield(remote.forget())  # the caller has its answer, and may hang up

    async def next_event(self) -> tuple[int, Event]:
        index, event = await self._next_while_served()
        if isinstance(event, Exception):
            raise event
        if isinstance(event, ErrorEvent):
            raise self._reword(event.as_error())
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
