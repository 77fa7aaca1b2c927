"""Takes request entries through the consumer group that all orchestrators share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

from redis.asyncio import ConnectionPool, Redis
from redis.exceptions import ResponseError

from specfleet_common.protocol.keys import GROUP, Keys
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import BLOCK_MS, Entry, Streams
from specfleet_orchestrator.queue.entry_parser import EntryParser

# Small, so that a burst spreads over the orchestrators.
BATCH = 16


@dataclass(frozen=True)
class Lane:
    stream: str
    is_bulk: bool

    @staticmethod
    def both(keys: Keys) -> tuple["Lane", "Lane"]:
        return Lane(keys.requests, is_bulk=False), Lane(keys.batch, is_bulk=True)


@dataclass(frozen=True)
class Ticket:
    """An entry that we hold."""

    lane: Lane
    entry_id: str
    strikes: int | None = None  # None unless it was taken over; see leases.py

    @property
    def key(self) -> str:
        """Unlike a user's id, or an entry id across the two lanes, it is never used twice."""
        return f"batch:{self.entry_id}" if self.lane.is_bulk else self.entry_id


class Intake:
    def __init__(self, streams: Streams, reader: Redis, consumer: str) -> None:
        self._streams, self._reader, self._consumer = streams, reader, consumer

    @classmethod
    @asynccontextmanager
    async def open(cls, streams: Streams, consumer: str) -> AsyncIterator[Self]:
        """On a connection of its own, which drops what an entry has past the limits."""
        pool = streams.redis.connection_pool
        options: dict[str, Any] = pool.connection_kwargs | {"parser_class": EntryParser}
        async with Redis.from_pool(ConnectionPool(pool.connection_class, **options)) as reader:
            reader.response_callbacks.clear()
            yield cls(streams, reader, consumer)

    async def read(self, lane: Lane) -> list[Entry]:
        """New entries. Those of a reply that was lost come back through `Leases.take_over`."""
        options = ("GROUP", GROUP, self._consumer, "COUNT", BATCH, "BLOCK", BLOCK_MS)
        try:
            reply = await self._ask("XREADGROUP", *options, "STREAMS", lane.stream, ">")
            return list(reply[0][1]) if reply else []
        except ResponseError as error:
            if "NOGROUP" not in str(error) and "UNBLOCKED" not in str(error):
                raise
        await with_retries(lambda: self._streams.create_group(lane.stream))
        return []

    async def fetch(self, ticket: Ticket) -> Entry | None:
        found = await self._ask("XRANGE", ticket.lane.stream, ticket.entry_id, ticket.entry_id)
        return found[0] if found else None

    async def _ask(self, *command: str | int) -> Any:
        return await with_retries(lambda: self._reader.execute_command(*command))
