"""Asks the Sentinels, over and over, which server is the primary."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from redis import exceptions
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError
from redis.backoff import NoBackoff

from specfleet_common.errors import first_line, quote
from specfleet_common.redis.urls import Address, RedisUrl

# For so long after a failover, a process may still write to a primary that has been replaced.
_POLL_S = 0.25
_TIMEOUT_S = 3.0


class Sentinels:
    """The Sentinels of a URL, each asked by a task of its own, so that none delays another.

    The answer with the highest epoch stands. redis-py's `master_for` would believe the first
    Sentinel to answer, and only when it connects, so it stays with a primary that has been
    replaced for as long as that does not say so.
    """

    def __init__(self, url: RedisUrl, on_move: Callable[[], None]) -> None:
        self._url = url
        self._on_move = on_move
        self._primary: Address | None = None
        self._epoch = -1
        self._failures: dict[Address, str] = {}
        self._has_news = asyncio.Event()  # one has named the primary, or all have failed to

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._ask_forever(one)) for one in self._url.sentinels]
        try:
            yield
        finally:
            while running := [task for task in tasks if not task.done()]:
                for task in running:
                    task.cancel()  # again if need be, since redis-py can swallow one
                await asyncio.wait(running, timeout=_POLL_S)

    async def primary(self) -> Address:
        """Gives the last that was named, so a fleet goes on while every Sentinel is away."""
        await self._has_news.wait()
        if self._primary is None:
            causes = (f"{host}:{port} {why}" for (host, port), why in self._failures.items())
            raise MasterNotFoundError(f"no Sentinel names a primary: {'; '.join(causes)}")
        return self._primary

    def doubt(self) -> None:
        """Lets any answer replace the primary. Sentinels that were set up afresh count from 0."""
        self._epoch = -1

    async def _ask_forever(self, address: Address) -> None:
        login = self._url.sentinel_login
        options = self._url.options.items()
        primary_login = {key: value for key, value in options if key in ("username", "password")}
        while True:
            connection = self._new_connection(address, login)
            try:
                while True:
                    async with asyncio.timeout(_TIMEOUT_S):
                        await self._ask(connection)
                    await asyncio.sleep(_POLL_S)
            except (exceptions.RedisError, OSError) as error:
                is_locked = isinstance(error, exceptions.AuthenticationError)
                if is_locked and primary_login and not login:
                    login = primary_login
                    continue
                self._failures[address] = self._explain(error)
                if self._failures.keys() == set(self._url.sentinels):
                    self._has_news.set()
            finally:
                await connection.disconnect(nowait=True)
            await asyncio.sleep(_POLL_S)

    def _new_connection(self, address: Address, login: dict[str, Any]) -> AbstractConnection:
        """Makes a bare one: through redis-py's client, asking would keep an idle process busy."""
        options = {name: value for name, value in self._url.options.items() if "ssl_" in name}
        options |= {"host": address[0], "port": address[1], "protocol": 2, **login}
        options |= {"socket_timeout": None, "retry": Retry(NoBackoff(), 0)}
        return self._url.connection_class(**options)

    async def _ask(self, connection: AbstractConnection) -> None:
        async def ask(question: str) -> Any:
            await connection.send_command("SENTINEL", question, self._url.name)
            return await connection.read_response()

        # In this order. While a failover ends, the first has the new epoch but the old address.
        state = await ask("MASTER")
        epoch = int(dict(zip(state[::2], state[1::2], strict=True))[b"config-epoch"])
        if epoch > self._epoch and (named := await ask("GET-MASTER-ADDR-BY-NAME")):
            self._hear(epoch, (named[0].decode(), int(named[1])))

    def _hear(self, epoch: int, primary: Address) -> None:
        if epoch > self._epoch:
            has_moved = self._primary not in (None, primary)
            self._epoch = epoch
            self._primary = primary
            self._has_news.set()
            if has_moved:
                self._on_move()

    def _explain(self, error: Exception) -> str:
        cause = first_line(error)
        if isinstance(error, TimeoutError):
            return "did not answer in time"
        if "No such master" in cause:
            return f"monitors nothing named {quote(self._url.name)}"
        if "unknown command" in cause:
            return "is not a Sentinel"
        if isinstance(error, exceptions.AuthenticationError):
            return f"wants another sentinel_password ({cause})"
        return f"failed ({cause})"
