"""The client for asyncio."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self, Unpack

from redis.exceptions import RedisError

from specfleet.client.fields import Chat, Fields, held_to, make_request
from specfleet.client.remote_request import RemoteRequest, as_request_error
from specfleet.client.results import FleetError, Model, Piece, Result, from_events, to_model
from specfleet.client.session import Session
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.protocol.events import ErrorEvent, LastEvent, TokensEvent
from specfleet_common.redis.connection import connect, without_secrets
from specfleet_common.redis.retries import with_retries
from specfleet_common.settings import LOCAL_REDIS_URL, RedisSettings, client_settings

_POLL_S = 0.2


class AsyncStream:
    """An answer's pieces. The request is sent on entering it, or at the first read."""

    def __init__(self, request_id: str, start: Callable[[], Awaitable[RemoteRequest]]) -> None:
        self.id = request_id
        self._start = start
        self._remote: RemoteRequest | None = None
        self._is_closed = False
        self._last: LastEvent | None = None

    async def result(self) -> Result:
        """Reads on to the end, and gives the whole answer."""
        async for _ in self:
            pass
        if isinstance(self._last, ErrorEvent):
            raise _as_error(self._last)
        if not (self._last and self._remote and self._remote.start):
            raise RuntimeError("the stream was closed before its end; use resume(id)")
        return from_events(Result, self._remote.start, self._last, id=self.id)

    async def close(self) -> None:
        """Stops reading. An unfinished request is cancelled, unless you chose its id."""
        self._is_closed = True
        if self._remote:
            self._remote.close()

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        async for event in await self._open():
            if isinstance(event, TokensEvent):
                return from_events(Piece, event)
            if isinstance(event, LastEvent):
                self._last = event
            if isinstance(event, ErrorEvent):
                raise _as_error(event)
        if not (self._is_closed or self._last):
            raise RuntimeError("the client was closed before the stream's end; use resume(id)")
        raise StopAsyncIteration

    async def _open(self) -> RemoteRequest:
        if self._remote is None:
            self._loop = asyncio.get_running_loop()
            self._remote = await self._start()
        return self._remote

    def __del__(self) -> None:
        """Cancels the request, so that a `break` outside any `with` leaves nothing running."""
        if self._remote:
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._remote.close)


class AsyncClient:
    """Sends requests to a running fleet. It connects at the first, and carries many at once."""

    def __init__(
        self,
        redis_url: str | None = None,
        *,
        namespace: str | None = None,
        connect_timeout_s: float = 10.0,
    ) -> None:
        self._settings = client_settings(redis_url=redis_url, namespace=namespace)
        self._patience_s = connect_timeout_s
        # A connection belongs to one loop, and a program may call asyncio.run many times.
        self._links: dict[asyncio.AbstractEventLoop, _Link] = {}

    async def generate(self, chat: Chat = None, /, **fields: Unpack[Fields]) -> Result:
        """Gives a whole answer. `chat` is a user's message or a list; `prompt=` is raw text."""
        async with self.stream(chat, **fields) as stream:
            return await stream.result()

    def stream(self, chat: Chat = None, /, **fields: Unpack[Fields]) -> AsyncStream:
        request = make_request(chat, fields)
        if not (is_named := request.get("id") is not None):
            request["id"] = uuid.uuid4().hex
        return AsyncStream(request["id"], partial(self._send, request, keep=is_named))

    async def parse(
        self, model: type[Model], chat: Chat = None, /, **fields: Unpack[Fields]
    ) -> Model:
        """Holds the answer to the schema of a pydantic model, and gives an instance of it."""
        return to_model(model, await self.generate(chat, **held_to(model, fields)))

    def resume(self, id: str) -> AsyncStream:
        """Streams a request that is queued, running or still kept, from its first piece."""

        async def start() -> RemoteRequest:
            return (await self._session()).resume(id)

        return AsyncStream(id, start)

    async def cancel(self, id: str) -> None:
        """Ends a request with the finish reason `cancelled`. An unknown id does nothing."""
        with _as_fleet_errors():
            await (await self._session()).cancel(id)

    async def close(self) -> None:
        if link := self._links.pop(asyncio.get_running_loop(), None):
            await link.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, request: dict[str, Any], *, keep: bool) -> RemoteRequest:
        session = await self._session()
        deadline = time.monotonic() + self._patience_s
        with _as_fleet_errors():
            # With a wrong namespace, the request would wait in silence for ever.
            while not await with_retries(session.fleet, self._patience_s):
                if time.monotonic() >= deadline:
                    url = without_secrets(self._settings.redis_url or LOCAL_REDIS_URL)
                    where = f"in the namespace {self._settings.namespace!r} at {url}"
                    raise FatalError(f"no fleet is running {where}; start one with `specfleet up`")
                await asyncio.sleep(_POLL_S)
        return await session.send(request, keep=keep)

    async def _session(self) -> Session:
        if (loop := asyncio.get_running_loop()) not in self._links:
            for old in [old for old in list(self._links) if old.is_closed()]:
                self._links.pop(old, None)
            self._links[loop] = _Link()
        with _as_fleet_errors():
            return await self._links[loop].session(self._settings, self._patience_s)


class _Link(AsyncExitStack):
    """One event loop's connection and session, opened at the first request."""

    def __init__(self) -> None:
        super().__init__()
        self._session: Session | None = None
        self._connecting = asyncio.Lock()

    async def session(self, settings: RedisSettings, patience_s: float) -> Session:
        async with self._connecting:
            if self._session is None:
                streams = await self.enter_async_context(connect(settings))
                session = Session(streams, patience_s=patience_s)
                self._session = await self.enter_async_context(session)
        return self._session


def _as_error(event: ErrorEvent) -> FleetError:
    return FleetError(event.message, event.code, event.retryable)


@contextmanager
def _as_fleet_errors() -> Iterator[None]:
    try:
        yield
    except FatalError as error:
        raise FleetError(str(error), "unavailable", retryable=True) from None
    except (RequestError, RedisError) as error:
        raise _as_error(ErrorEvent.of(as_request_error(error))) from None
