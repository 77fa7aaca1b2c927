"""The product's own client, in a thread. Nobody tells it when Redis has lost data."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from typing import Any, TypeVar

from chaos.workload import Body
from specfleet.client.remote_request import RemoteRequest
from specfleet.client.session import Session
from specfleet_common.protocol.events import encode_event
from specfleet_common.redis.connection import connect
from specfleet_common.settings import client_settings

Event = dict[str, str]
T = TypeVar("T")


class Readers:
    """One `Session`, for callers that have no event loop."""

    def __init__(self, session: Session, loop: asyncio.AbstractEventLoop) -> None:
        self._session = session
        self._loop = loop

    def send(self, body: Body, *, bulk: bool) -> Future[list[Event]]:
        """Returns once the request is queued. The future gives every event that its reader got."""
        sending = asyncio.run_coroutine_threadsafe(self._session.send(body, bulk=bulk), self._loop)
        return asyncio.run_coroutine_threadsafe(_read(sending.result()), self._loop)


@contextmanager
def open_readers(url: str) -> Iterator[Readers]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    stack = AsyncExitStack()

    def run(work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    streams = run(stack.enter_async_context(connect(client_settings(redis_url=url))))
    try:
        yield Readers(run(stack.enter_async_context(Session(streams, pause_s=0.02))), loop)
    finally:
        run(stack.aclose())
        loop.call_soon_threadsafe(loop.stop)


async def _read(remote: RemoteRequest) -> list[Event]:
    return [encode_event(event) async for event in remote]
