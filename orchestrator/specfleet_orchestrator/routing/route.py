"""One request's tie to one worker, which holds its KV."""

import asyncio
from collections.abc import Callable
from typing import Any

from specfleet_common.protocol.messages import Job, Miss, Reply
from specfleet_orchestrator.routing.exchange import Exchange, PendingJob
from specfleet_orchestrator.routing.router import RemoteWorker
from specfleet_orchestrator.state import RequestState

_LIVENESS_CHECK_S = 0.25


class Route:
    def __init__(
        self, exchange: Exchange, worker: RemoteWorker, key: str, state: RequestState
    ) -> None:
        self.worker = worker
        self.asked: PendingJob | None = None  # the last job
        self.num_held = 0  # the tokens that the worker has been sent
        self._exchange, self._key, self._state = exchange, key, state
        self._num_held_before = 0
        worker.requests.add(key)
        worker.prefixes.add(state.tokens, state.setup.cache_salt)

    @property
    def unanswered(self) -> bool:
        return self.asked is not None and self.asked.reply is None

    def ask(self, make_job: Callable[..., Job], *, again: bool = False) -> None:
        """Sends a job with the tokens that the worker lacks. `again` repeats the last one's."""
        state = self._state
        base = self._num_held_before if again else self.num_held
        context: dict[str, Any] = {
            "request": self._key,
            "owner": self._exchange.owner,
            "base": base,
            "tokens": state.tokens[base:],
            "setup": None if base else state.setup,
            "bulk": self._key.startswith("batch:"),
        }
        self.asked = self._exchange.ask(self.worker.member.name, make_job(**context))
        self._num_held_before, self.num_held = base, len(state.tokens)

    async def answer(self, timeout_s: float) -> Reply | None:
        """The last job's reply; None if the time is up or the worker has left."""
        if self.asked is None:
            return None
        clock = asyncio.get_running_loop().time
        started = clock()
        while self.unanswered and self.worker.alive and clock() < started + timeout_s:
            await self.asked.wait(min(started + timeout_s - clock(), _LIVENESS_CHECK_S))
        if reply := self.collect():
            self.worker.record_hop(clock() - started - reply.held_s)
        return reply

    def collect(self) -> Reply | None:
        """The last job's reply, if it has come."""
        if isinstance(reply := self.asked.reply if self.asked else None, Miss):
            self.num_held = self._num_held_before = 0
        return reply

    def close(self, traceparent: str) -> None:
        self.worker.requests.discard(self._key)
        self.worker.lockstep.leave(self._key)
        self._exchange.release(self.worker.member.name, self._key, traceparent)
