"""Takes request entries through the consumer group that all orchestrators share."""

from collections.abc import AsyncIterator

from redis.exceptions import ResponseError

from common.keys import GROUP
from common.streams import Entry, Streams, persist

# Small, so that a burst spreads over the orchestrators.
_BATCH = 16


class Intake:
    def __init__(self, streams: Streams, consumer: str) -> None:
        self._streams, self._consumer = streams, consumer
        self._key = streams.keys.requests
        self._cursor = "0"

    async def read(self) -> list[Entry]:
        """After a failure, gives the entries that we already hold again: a reply may be lost."""
        return await persist(self._read)

    async def pending(self) -> AsyncIterator[list[Entry]]:
        """Every entry that we hold, with those of a read that was cut short."""
        after = "0"
        while entries := await self._streams.read_group(self._key, self._consumer, after, _BATCH):
            yield entries
            after = entries[-1].id

    async def leave(self) -> None:
        """Deleting a consumer would delete its pending entries, so only an idle one goes."""
        redis = self._streams.redis
        if not await redis.xpending_range(self._key, GROUP, "-", "+", 1, self._consumer):
            await redis.xgroup_delconsumer(self._key, GROUP, self._consumer)

    async def _read(self) -> list[Entry]:
        cursor, self._cursor = self._cursor, "0"
        if cursor == "0":
            await self._streams.create_group(self._key)
        try:
            entries = await self._streams.read_group(self._key, self._consumer, cursor, _BATCH)
        except ResponseError as error:
            if "NOGROUP" in str(error) or "UNBLOCKED" in str(error):
                return []
            raise
        self._cursor = entries[-1].id if entries and cursor != ">" else ">"
        return entries
