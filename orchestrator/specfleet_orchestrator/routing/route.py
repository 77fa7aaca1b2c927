"""One request's tie to one worker, which holds its KV."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from specfleet_common.drafting.sources import Hinter
from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.protocol.messages import Job, Miss, Reply
from specfleet_common.protocol.share import Share
from specfleet_orchestrator.routing.exchange import Exchange, PendingJob
from specfleet_orchestrator.routing.worker import RemoteWorker
from specfleet_orchestrator.state import RequestState

_LIVENESS_CHECK_S = 0.1
_run_numbers = count(1)


@dataclass
class Run:
    """One owner's time with one request. A takeover starts another run."""

    entry: EntryKey
    state: RequestState
    fingerprint: str  # that the request began under
    traceparent: str
    hinters: list[Hinter] = field(default_factory=list)  # besides lookup and the prediction

    def __post_init__(self) -> None:
        # We may have served this entry before Redis lost its tail, and the replies of that time
        # may come back too. Rounds count from 1 again, so the jobs need another name.
        self.name = f"{self.entry}/{next(_run_numbers)}"


class Route:
    """A request's tie to one worker, which holds its KV. It sends only the tokens that are new."""

    def __init__(self, exchange: Exchange, worker: RemoteWorker, run: Run) -> None:
        self.worker = worker
        self.job: PendingJob | None = None  # the last one
        self.num_sent = 0  # tokens
        self._exchange = exchange
        self._run = run
        self._num_sent_before = 0
        worker.requests.add(run.name)
        worker.prefixes.add(run.state.tokens, run.state.setup.cache_salt)

    @property
    def unanswered(self) -> bool:
        return self.job is not None and self.job.reply is None

    def ask(self, make_job: Callable[..., Job], *, again: bool = False) -> None:
        """Sends a job with the tokens that the worker lacks. `again` repeats the last one's."""
        state = self._run.state
        base = self._num_sent_before if again else self.num_sent
        context: dict[str, Any] = {
            "request": self._run.name,
            "owner": self._exchange.owner,
            "base": base,
            "tokens": state.tokens[base:],
            "setup": None if base else state.setup,
            "share": None if base else Share.of(state.request, str(self._run.entry)),
            "bulk": self._run.entry.lane is Lane.BULK,
        }
        self.job = self._exchange.ask(self.worker.member.name, make_job(**context))
        self._num_sent_before = base
        self.num_sent = len(state.tokens)

    async def answer(self, timeout_s: float) -> Reply | None:
        """Waits for the last job's reply. None if the time is up or the worker has left."""
        if self.job is None:
            return None
        clock = asyncio.get_running_loop().time
        started = clock()
        while self.unanswered and self.worker.alive and clock() < started + timeout_s:
            await self.job.wait(min(started + timeout_s - clock(), _LIVENESS_CHECK_S))
        if reply := self.collect():
            self.worker.record_hop(clock() - started - reply.held_s)
        return reply

    def collect(self) -> Reply | None:
        """Gives the last job's reply, if it has come."""
        if isinstance(reply := self.job.reply if self.job else None, Miss):
            self.num_sent = self._num_sent_before = 0
        return reply

    def close(self) -> None:
        state = self._run.state
        self.worker.prefixes.add(state.tokens[: self.num_sent], state.setup.cache_salt)
        self.worker.requests.discard(self._run.name)
        self.worker.lockstep.leave(self._run.name)
        self._exchange.release(self.worker.member.name, self._run.name, self._run.traceparent)
