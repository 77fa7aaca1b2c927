"""Counts the workers that died at a request's job, so that one request cannot kill them all."""

from specfleet_common.redis.registry import Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams

MAX_DEATHS = 3
_TTL_S = 86_400


class Quarantine:
    """After one, the request runs alone, and is blamed only if the worker had begun its job.

    The count is kept in Redis for the request's next owner. It is by position, so deaths that
    a long request merely witnesses do not add up.
    """

    def __init__(self, streams: Streams, key: str, role: str) -> None:
        self.count = 0
        self._streams, self._key, self._role = streams, streams.keys.deaths(key), role

    async def record(self, worker: str, position: int, *, had_started: bool) -> None:
        if had_started or not self.count:
            self.count = await with_retries(lambda: self._record(worker, position))

    async def _record(self, worker: str, position: int) -> int:
        redis, place = self._streams.redis, f"{self._role} {position} "
        if await Registry(self._streams).was_stopped(worker):
            return self.count
        pipeline = redis.pipeline()
        pipeline.hset(self._key, place + worker, 1)
        pipeline.expire(self._key, _TTL_S)
        pipeline.hkeys(self._key)
        *_, fields = await pipeline.execute()
        return sum(field.decode().startswith(place) for field in fields)
