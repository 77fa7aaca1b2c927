"""Follows the cancel stream. Every orchestrator reads all of it."""

from collections.abc import Callable

from specfleet_common.protocol.keys import Lane
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Entry, Streams, entry_time

# Another orchestrator may be this far behind in reading.
_GRACE_MS = 10_000
_MAX_ID_LENGTH = 128


class Cancels:
    """The recent cancels. Each covers the entries with its id that are no later than itself."""

    def __init__(self, streams: Streams, on_cancel: Callable[[str], None]) -> None:
        self._streams = streams
        self._on_cancel = on_cancel
        self._cursor = "0-0"
        self._num_breaks = 0
        self._latest: dict[str, int] = {}

    def covers(self, request_id: str, entry_id: str) -> bool:
        return self._latest.get(request_id, -1) >= entry_time(entry_id)

    async def catch_up(self, *, block: bool = False) -> None:
        for entry in await with_retries(lambda: self._read(block)):
            self._cursor = entry.id
            request_id = entry.text().get("id", "")[: _MAX_ID_LENGTH + 1]
            self._latest[request_id] = max(self._latest.get(request_id, 0), entry_time(entry.id))
            self._on_cancel(request_id)

    async def follow_forever(self) -> None:
        while True:
            await self.catch_up(block=True)

    async def trim(self) -> None:
        """Drops the cancels that are older than every request."""
        if not self._latest:
            return
        streams = self._streams
        seconds, _ = await streams.redis.time()
        horizon = seconds * 1000 - _GRACE_MS
        for lane in Lane:
            if oldest := await streams.first_id(streams.keys.lane(lane)):
                horizon = min(horizon, entry_time(oldest))
        await streams.redis.xtrim(streams.keys.cancel, minid=horizon, approximate=False)
        self._latest = {name: time for name, time in self._latest.items() if time >= horizon}

    async def _read(self, block: bool) -> list[Entry]:
        streams = self._streams
        if self._num_breaks != streams.primary.num_breaks:
            # A new primary may give ids that the old one had passed.
            self._num_breaks = streams.primary.num_breaks
            self._cursor = "0-0"
        return await streams.read(streams.keys.cancel, self._cursor, block=block)
