"""Takes request entries through the consumer group that all orchestrators share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from redis.asyncio import ConnectionPool, Redis
from redis.exceptions import ResponseError

from specfleet_common.protocol.keys import GROUP, EntryKey, Lane
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import BLOCK_MS, Entry, Streams
from specfleet_orchestrator.queue.entry_parser import EntryParser

# Small, so that a burst spreads over the orchestrators.
MAX_TAKEN = 16


class Intake:
    """A reader of request entries."""

    def __init__(self, streams: Streams, reader: Redis, consumer: str) -> None:
        self._streams = streams
        self._reader = reader
        self._consumer = consumer

    @classmethod
    @asynccontextmanager
    async def open(cls, streams: Streams, consumer: str) -> AsyncIterator[Self]:
        """Opens a connection of its own, which drops what an entry has past the limits."""
        pool = streams.redis.connection_pool
        options: dict[str, Any] = pool.connection_kwargs | {"parser_class": EntryParser}
        async with Redis.from_pool(ConnectionPool(pool.connection_class, **options)) as reader:
            reader.response_callbacks.clear()
            yield cls(streams, reader, consumer)

    async def read(self, lane: Lane) -> list[Entry]:
        """Waits for new entries. Those of a lost reply come back through `Leases.take_over`."""
        stream = self._streams.keys.lane(lane)
        options = ("GROUP", GROUP, self._consumer, "COUNT", MAX_TAKEN, "BLOCK", BLOCK_MS)
        try:
            reply = await self._ask("XREADGROUP", *options, "STREAMS", stream, ">")
            return list(reply[0][1]) if reply else []
        except ResponseError as error:
            if "NOGROUP" not in str(error) and "UNBLOCKED" not in str(error):
                raise
        await with_retries(lambda: self._streams.create_group(stream))
        return []

    async def fetch(self, key: EntryKey) -> Entry | None:
        found = await self._ask("XRANGE", self._streams.keys.lane(key.lane), key.id, key.id)
        return found[0] if found else None

    async def _ask(self, *command: str | int) -> Any:
        return await with_retries(lambda: self._reader.execute_command(*command))
