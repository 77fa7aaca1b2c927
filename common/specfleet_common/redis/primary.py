"""Makes connections that go to the current primary, and cuts them when it is one no more."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any
from weakref import WeakSet

from redis import exceptions
from redis.asyncio import Connection, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from specfleet_common.redis.sentinels import Sentinels
from specfleet_common.redis.urls import RedisUrl

SOCKET_TIMEOUT_S = 10


class Primary:
    """The server that takes writes, wherever it is now, and every connection to it.

    When it is demoted or replaced, all of them fail with `ConnectionError`, and each opens
    again at its next use.
    """

    def __init__(self, url: RedisUrl) -> None:
        self.sentinels = Sentinels(url, self.leave) if url.sentinels else None
        self.connection_class = _FOLLOWING[url.connection_class]
        # Every default that redis-py has changed between releases is stated. It must not retry
        # by itself: only the caller knows whether a command is safe to send twice.
        self.options: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": SOCKET_TIMEOUT_S,
            "socket_connect_timeout": 5,
            "retry": Retry(NoBackoff(), 0),
            **url.options,
            "primary": self,
        }
        self.connections: WeakSet[_Following] = WeakSet()
        # How often a connection has failed. Each time, Redis may have lost its last writes.
        self.num_breaks = 0

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        async with self.sentinels.following() if self.sentinels else nullcontext():
            yield

    def new_connection(self, **options: Any) -> AbstractConnection:
        """Makes a connection outside the pool. Its user calls `connect` and `disconnect`."""
        return self.connection_class(**self.options | options)

    def leave(self) -> None:
        self.num_breaks += 1
        for connection in list(self.connections):
            connection.cut()


class _Following(AbstractConnection):
    """What a redis-py connection of any kind gains by belonging to a `Primary`."""

    def __init__(self, *, primary: Primary, **options: Any) -> None:
        super().__init__(**options)
        self._primary = primary
        self._opening: asyncio.Timeout | None = None
        primary.connections.add(self)

    def cut(self) -> None:
        """Fails whatever waits on this connection, even for a server that is frozen."""
        if self._opening and not self._opening.expired():
            self._opening.reschedule(0)
        elif self._writer:
            self._writer.transport.abort()

    async def connect_check_health(
        self, check_health: bool = True, retry_socket_connect: bool = True
    ) -> None:
        sentinels = self._primary.sentinels
        if self.is_connected or not (sentinels and isinstance(self, Connection)):
            await super().connect_check_health(check_health, retry_socket_connect)
            return
        self.host, self.port = await sentinels.primary()
        try:
            async with asyncio.timeout(None) as self._opening:
                await super().connect_check_health(check_health, retry_socket_connect)
                # Unlike ROLE and INFO, HELLO is allowed to every user.
                await self.send_command("HELLO", 2)
                if b"replica" in await self.read_response():
                    raise exceptions.ConnectionError(f"{self._host_error()} is a replica")
        except TimeoutError:
            raise exceptions.ConnectionError("the primary has been replaced") from None
        except exceptions.RedisError:
            sentinels.doubt()
            await self.disconnect(nowait=True)
            raise
        finally:
            self._opening = None

    async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
        """Sends. On Python 3.11, redis-py's own swallows a cancel that comes as the write ends."""
        task = asyncio.current_task()
        assert task
        num_cancels = task.cancelling()
        try:
            await super().send_packed_command(*arguments, **options)
        finally:
            if task.cancelling() > num_cancels:
                await self.disconnect(nowait=True)  # or the next command would get this reply
                raise asyncio.CancelledError

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().read_response(*arguments, **options)
        except (exceptions.ConnectionError, exceptions.TimeoutError):
            self._primary.num_breaks += 1
            raise
        except exceptions.ResponseError as error:
            if not _is_from_replica(error):
                raise
            # Behind a name or a proxy, a new connection may reach the new primary.
            self._primary.leave()
            await self.disconnect(nowait=True)
            raise exceptions.ConnectionError(f"the server is a replica: {error}") from None


_FOLLOWING: dict[object, type[AbstractConnection]] = {
    kind: type(kind.__name__, (_Following, kind), {})
    for kind in (Connection, SSLConnection, UnixDomainSocketConnection)
}


def _is_from_replica(error: exceptions.ResponseError) -> bool:
    # A read is also unblocked when its stream is deleted.
    is_unblocked = str(error).startswith("UNBLOCKED") and "instance state changed" in str(error)
    return is_unblocked or isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError)
