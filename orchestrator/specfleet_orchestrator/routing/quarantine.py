"""Counts the workers that died at a request's job, so that one request cannot kill them all."""

import asyncio
from importlib.resources import files

from specfleet_common.protocol.keys import EntryKey
from specfleet_common.protocol.member import Member
from specfleet_common.redis.lifeline.scripts import run_with_rules
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_orchestrator.routing.route import Route

MAX_WORKER_DEATHS = 3
_TTL_S = 86_400
_RECOUNT_S = 0.2
_RECORD_DEATH = (files(__package__) / "record_death.lua").read_text()


class Quarantine:
    """A count of the workers that died at one request. After one, its jobs get their own passes.

    From then on it is blamed only if the worker had begun its job. The count is kept in Redis for
    the request's next owner. It is by position, so deaths that a long request merely witnesses do
    not add up. A worker that was stopped in order does not count, nor one that was only cut off.
    """

    def __init__(self, streams: Streams, entry: EntryKey) -> None:
        self.deaths = 0
        self._streams = streams
        self._key = streams.keys.deaths(entry)

    async def record_death(self, route: Route, position: int) -> None:
        """Counts the worker that left `route`'s job unanswered.

        The last death of a target ends the request, so it waits until no lost one can return.
        """
        if self.deaths and not (route.job and route.job.has_started):
            return
        worker = route.worker.member
        while True:
            self.deaths, num_unsure = await with_retries(lambda: self._record(worker, position))
            if not (num_unsure and worker.role == "target" and self.deaths >= MAX_WORKER_DEATHS):
                return
            await asyncio.sleep(_RECOUNT_S)

    async def _record(self, worker: Member, position: int) -> list[int]:
        keys = [self._key, self._streams.keys.member("")]
        arguments = f"{worker.role} {position} ", worker.name, _TTL_S
        counts: list[int] = await run_with_rules(self._streams, _RECORD_DEATH, keys, *arguments)
        return counts
