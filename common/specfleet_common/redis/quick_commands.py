"""The commands of a round, on redis-py's connections but past its client.

Its pool, retries, hooks and packer take several times as long as the command itself.
"""

import asyncio
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection


class QuickCommands:
    """A lean way to send commands. Replies come as Redis gives them, and nothing is retried."""

    def __init__(self, pool: ConnectionPool, max_connections: int, timeout_s: float) -> None:
        self._pool = pool
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(max_connections)
        self._idle: list[AbstractConnection] = []

    async def run(self, *arguments: str | bytes | int) -> Any:
        command = hiredis.pack_command(arguments)  # type: ignore[arg-type]
        async with self._slots:
            connection = self._idle.pop() if self._idle else self._new_connection()
            try:
                async with asyncio.timeout(self._timeout_s):
                    # Both drop the connection on any failure, and the first opens it again.
                    await connection.send_packed_command(command, check_health=False)
                    return await connection.read_response()
            except TimeoutError:
                raise exceptions.TimeoutError("Redis did not answer in time") from None
            except exceptions.ConnectionError:
                await self.aclose()  # the idle ones will have been cut too
                raise
            finally:
                self._idle.append(connection)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    def _new_connection(self) -> AbstractConnection:
        # Its own timeout would start a task for every write.
        options: dict[str, Any] = self._pool.connection_kwargs | {"socket_timeout": None}
        connection: AbstractConnection = self._pool.connection_class(**options)
        return connection
