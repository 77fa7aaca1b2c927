"""A member's end of its lifeline: a task that keeps beats queued in Redis."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from specfleet_common.redis.lifeline import scripts
from specfleet_common.redis.streams import Streams

BEAT_S = 0.2
# A member that is held up for longer than its queued beats last is left to its lease.
_BEATS_A_BATCH = 10
_QUEUED_BATCHES = 3
_TTL_S = 600
_RECONNECT_S = 0.1
# A connection is given up if a batch outlasts so many waits of a beat's length. One long wait
# would also run out while this process is held up.
_MAX_WAITS = 3 * _BEATS_A_BATCH


@asynccontextmanager
async def lifeline(streams: Streams, name: str) -> AsyncIterator[None]:
    """Holds the member's lifeline for the length of the block, and mends it when it breaks."""
    task = asyncio.create_task(_Holder(streams, name).hold_forever())
    try:
        yield
    finally:
        await _stop(task)


class _Holder:
    """One member's lifeline, over one connection after another."""

    def __init__(self, streams: Streams, name: str) -> None:
        self._streams = streams
        self._name = name
        self._num_connections = 0

    async def hold_forever(self) -> None:
        # fakeredis runs its clients in threads, in no set order, so their silence proves nothing.
        while self._streams.has_script_flags:
            # The member's other connections meet the same failures, and report them.
            with suppress(exceptions.RedisError, OSError):
                await self._hold()
            await asyncio.sleep(_RECONNECT_S)

    async def _hold(self) -> None:
        connection = self._streams.primary.new_connection(socket_timeout=None)
        try:
            sha = await self._streams.load_script(scripts.with_rules(scripts.source("beat")))
            await _in_time(connection.connect())
            self._num_connections += 1
            batch = self._batch(sha)
            await connection.send_packed_command(batch * (_QUEUED_BATCHES - 1), check_health=False)
            while True:
                await _in_time(_add_batch(connection, batch))
        finally:
            await connection.disconnect(nowait=True)

    def _batch(self, sha: str) -> list[bytes]:
        """Packs some beats. The last says that no more are queued, which the next batch undoes."""
        keys = self._streams.keys
        beat = ("EVALSHA", sha, 1, keys.lifeline(""), self._name, self._num_connections)
        wait = ("BLPOP", keys.lifeline(f"{self._name}:empty"), BEAT_S)
        commands: list[Any] = [*[(*beat, 1, _TTL_S), wait] * _BEATS_A_BATCH, (*beat, 0, _TTL_S)]
        return list(map(hiredis.pack_command, commands))


async def _add_batch(connection: AbstractConnection, batch: list[bytes]) -> None:
    """Queues one more batch, and waits until Redis has worked through the oldest."""
    await connection.send_packed_command(batch, check_health=False)
    for _ in batch:
        await connection.read_response()


async def _in_time(step: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(step)
    try:
        for _ in range(_MAX_WAITS):
            await asyncio.wait([task], timeout=BEAT_S)
            if task.done():
                return task.result()
        raise exceptions.TimeoutError("Redis did not answer in time")
    finally:
        await _stop(task)


async def _stop(task: asyncio.Task[None]) -> None:
    while task.cancel():  # again if need be: an error in closing can take its place
        await asyncio.wait([task], timeout=BEAT_S)
    if not task.cancelled():
        with suppress(exceptions.RedisError, OSError):
            task.result()
