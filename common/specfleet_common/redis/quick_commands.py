"""The commands of a round, on redis-py's connections but past its client.

Its pool, retries, hooks and packer take several times as long as the command itself.
"""

import asyncio
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from specfleet_common.redis.primary import Primary


class QuickCommands:
    """A lean way to send commands. Replies come as Redis gives them, and nothing is retried."""

    def __init__(self, primary: Primary, max_connections: int, timeout_s: float) -> None:
        self._primary = primary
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
                self._primary.num_breaks += 1
                raise exceptions.TimeoutError("Redis did not answer in time") from None
            except exceptions.ConnectionError:
                self._primary.num_breaks += 1
                await self.aclose()  # the idle ones will have been cut too
                raise
            finally:
                self._idle.append(connection)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    def _new_connection(self) -> AbstractConnection:
        # Its own timeout would start a task for every write.
        return self._primary.new_connection(socket_timeout=None)
