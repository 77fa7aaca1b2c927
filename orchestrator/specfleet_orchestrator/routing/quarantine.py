"""Counts the workers that died at a request's job, so that one request cannot kill them all."""

from specfleet_common.protocol.keys import EntryKey
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_orchestrator.routing.route import Route

MAX_WORKER_DEATHS = 3
_TTL_S = 86_400


class Quarantine:
    """A count of the workers that died at one request. After one, its jobs get their own passes.

    From then on it is blamed only if the worker had begun its job. The count is kept in Redis for
    the request's next owner. It is by position, so deaths that a long request merely witnesses do
    not add up.
    """

    def __init__(self, streams: Streams, entry: EntryKey) -> None:
        self.deaths = 0
        self._streams = streams
        self._key = streams.keys.deaths(entry)

    async def record_death(self, route: Route, position: int) -> None:
        """Counts the worker that left `route`'s job unanswered, unless it was stopped in order."""
        if not self.deaths or (route.job and route.job.has_started):
            self.deaths = await with_retries(lambda: self._record(route, position))

    async def _record(self, route: Route, position: int) -> int:
        worker = route.worker.member
        if await Registry(self._streams).was_stopped(worker.name):
            return self.deaths
        place = f"{worker.role} {position} "
        pipeline = self._streams.redis.pipeline()
        pipeline.hset(self._key, place + worker.name, 1)
        pipeline.expire(self._key, _TTL_S)
        pipeline.hkeys(self._key)
        *_, fields = await pipeline.execute()
        return sum(field.decode().startswith(place) for field in fields)
