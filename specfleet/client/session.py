"""The client's side of the Redis protocol, which every command and client shares."""

import asyncio
import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self
from weakref import WeakSet

from redis.exceptions import RedisError

from specfleet.client.multiplex import Multiplexer
from specfleet.client.remote_request import RemoteRequest, add_cancel
from specfleet_common.errors import RequestError
from specfleet_common.grammar.constraint import translate
from specfleet_common.protocol.entry import read_request
from specfleet_common.protocol.events import LastEvent
from specfleet_common.protocol.keys import Lane
from specfleet_common.protocol.request import Request, is_valid_id
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams

_GOODBYE_S = 2.0


def check(request: Mapping[str, Any], *, compiles: bool = False) -> Request | RequestError:
    """Makes the fleet's checks that need no model; with `compiles`, those of a constraint too."""
    checked = read_request(request).request
    if compiles and isinstance(checked, Request) and (constraint := checked.constraint()):
        try:
            translate(constraint)
        except RequestError as error:
            return error
    return checked


class Session:
    """A client's sender and reader of any number of requests. Make one for each event loop.

    `patience_s` is how long Redis may be away before a request is `unavailable`; None is for ever.
    `pause_s` goes between reads, for a reader that wants little load more than prompt tokens.
    """

    def __init__(
        self, streams: Streams, *, patience_s: float | None = None, pause_s: float = 0.0
    ) -> None:
        self.streams = streams
        self._patience_s = patience_s
        self._multiplexer = Multiplexer(streams, pause_s)
        self._remotes: WeakSet[RemoteRequest] = WeakSet()
        self._cancels: set[asyncio.Task[None]] = set()
        self._fleet_read: asyncio.Task[bytes | None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._multiplexer.aclose()
        for remote in list(self._remotes):
            remote.close()
        if self._cancels:
            await asyncio.wait(self._cancels, timeout=_GOODBYE_S)
        for task in self._cancels:
            task.cancel()
        if self._fleet_read:
            self._fleet_read.cancel()

    async def send(
        self, request: Mapping[str, Any], *, bulk: bool = False, keep: bool = False
    ) -> RemoteRequest:
        """Queues a request. Closing it early cancels it, unless `keep` is set."""
        # With an id, an XADD whose reply was lost is safe to send again.
        body = {**request, "id": uuid.uuid4().hex} if request.get("id") is None else dict(request)
        request_id = body["id"] if is_valid_id(body["id"]) else ""
        on_abandon = None if keep else self._cancel_soon
        remote = RemoteRequest(
            self.streams, self._multiplexer, self._patience_s, request_id, on_abandon
        )
        self._remotes.add(remote)
        await remote.send(body, Lane.BULK if bulk else Lane.INTERACTIVE)
        return remote

    async def run(self, request: Mapping[str, Any]) -> LastEvent:
        """Sends a request, and waits for its `done` or `error`."""
        return await (await self.send(request)).last()

    def resume(self, request_id: str) -> RemoteRequest:
        """Reads an earlier request from its first event. Closing it cancels nothing."""
        return RemoteRequest(self.streams, self._multiplexer, self._patience_s, request_id, None)

    async def cancel(self, request_id: str) -> None:
        """Raises RequestError if Redis stays away."""
        for remote in self._remotes:
            remote.is_cancelled |= remote.id == request_id
        await with_retries(partial(add_cancel, self.streams, request_id), self._patience_s)

    async def fleet(self) -> dict[str, Any] | None:
        """Gives the fleet's public record, or None if no orchestrator is up. Raises RedisError.

        Callers that come at once share one read, so that a rush does not queue for connections.
        """
        if self._fleet_read is None or self._fleet_read.done():
            self._fleet_read = asyncio.create_task(self._read_fleet())
            # Its callers may all have left by the time that it fails.
            self._fleet_read.add_done_callback(lambda read: read.cancelled() or read.exception())
        text = await asyncio.shield(self._fleet_read)
        return json.loads(text) if text else None

    async def _read_fleet(self) -> bytes | None:
        text: bytes | None = await self.streams.quick.run("GET", self.streams.keys.fleet)
        if text is None:
            await self.streams.check_primary()
        return text

    def _cancel_soon(self, request_id: str) -> None:
        """Cancels in a task of its own, because the caller's may be cancelled at every await."""

        async def try_to_cancel() -> None:
            with suppress(RequestError, RedisError):
                await with_retries(partial(add_cancel, self.streams, request_id), self._patience_s)

        self._cancels.add(task := asyncio.create_task(try_to_cancel()))
        task.add_done_callback(self._cancels.discard)
