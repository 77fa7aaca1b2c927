"""The workers that are alive, and which of them a request should use."""

import asyncio
import time
from collections import defaultdict

import structlog

from specfleet_common.model.card import ModelIdentity
from specfleet_common.protocol.member import Member, Role
from specfleet_orchestrator.rounds.budget import Average, Load
from specfleet_orchestrator.routing.exchange import PendingJob
from specfleet_orchestrator.routing.lockstep import Lockstep
from specfleet_orchestrator.routing.prefixes import Prefixes
from specfleet_orchestrator.state import RequestState

# A new request is taken to stay for this many passes, in weighing load against a cached prefix.
_EXPECTED_PASSES = 32
# A request leaves a target whose passes take this many times as long as another's would.
_SLOW = 4.0
# Trials of a drafter that does not pay, and waits for a late one, take this part of the time.
_TRIAL_SHARE, _LATE_SHARE = 0.01, 0.04
_MAX_REST_S = 10.0

log = structlog.get_logger()


class RemoteWorker:
    def __init__(self, member: Member) -> None:
        self.member, self.alive = member, True
        self.requests: set[str] = set()  # those of this orchestrator
        self.others = 0  # those of other orchestrators, as of its last heartbeat
        self.lockstep = Lockstep()
        self.prefixes = Prefixes(member.prefix_tokens)
        self.hop_s = 0.001
        # A drafter's, by kind of request. It is thought well of until it has shown otherwise.
        self.hit_rates: defaultdict[tuple[bool, ...], Average] = defaultdict(
            lambda: Average(0.9, weight=2, decay=0.95)
        )
        self._late: PendingJob | None = None
        self._rests_until = self._next_trial_at = self._hop_at = 0.0

    @property
    def load(self) -> int:
        return len(self.requests) + self.others

    @property
    def is_resting(self) -> bool:
        return bool(self._late and not self._late.reply and time.monotonic() < self._rests_until)

    def as_load(self, at_least: int = 1) -> Load:
        return Load(self.member.costs, max(at_least, self.load), self.hop_s)

    def competes_with(self, other: "RemoteWorker") -> bool:
        own, its = self.member.placement, other.member.placement
        return not (own and its) or own.competes_with(its)

    def record_hop(self, seconds: float) -> None:
        """Follows the median, since some jobs wait out a pass that was under way."""
        if (now := time.monotonic()) - self._hop_at < self.hop_s:
            return  # the replies of one batch are one hop
        self._hop_at = now
        self.hop_s = max(1e-5, self.hop_s * (1.1 if seconds > self.hop_s else 1 / 1.1))

    def rest(self, waited_s: float, late: PendingJob) -> None:
        """So that a frozen drafter does not hold up one request after another."""
        self._rests_until = time.monotonic() + min(_MAX_REST_S, waited_s / _LATE_SHARE)
        self._late = late

    def take_trial(self, cost_s: float) -> bool:
        if (now := time.monotonic()) < self._next_trial_at:
            return False
        self._next_trial_at = now + cost_s / _TRIAL_SHARE
        return True

    def wait_s(self, state: RequestState, num_passes: int) -> float:
        """About how much of this worker's time would go by before a newcomer had its passes."""
        costs = self.member.costs
        num_missing = self.prefixes.num_missing(state.tokens, state.setup.cache_salt)
        return costs(max(1, num_missing)) + num_passes * (self.load + 1) * costs(1)


class Router:
    def __init__(self, model: ModelIdentity) -> None:
        self._model = model
        self._workers: dict[str, RemoteWorker] = {}
        self._unfit: set[str] = set()
        self._updated = asyncio.Event()

    def update(self, members: list[Member]) -> None:
        workers = [member for member in members if member.role != "orchestrator"]
        alone = len(members) - len(workers) <= 1
        fit = {member.name: member for member in workers if member.serves(self._model)}
        for member in workers:
            if member.name not in fit and member.name not in self._unfit:
                log.warning(
                    "ignoring a worker of another model or release",
                    worker=member.name,
                    its_model=member.model.name,
                    served_model=self._model.name,
                )
        self._unfit = {member.name for member in workers} - fit.keys()
        for name in self._workers.keys() - fit.keys():
            self._workers.pop(name).alive = False
            log.info("worker left", worker=name)
        for name, member in fit.items():
            if name not in self._workers:
                self._workers[name] = RemoteWorker(member)
                log.info("worker joined", worker=name)
                if member.role == "target" and member.model.name != self._model.name:
                    log.warning(
                        "a target's model has another name; its weights are the ones served",
                        its_model=member.model.name,
                        served_model=self._model.name,
                    )
            worker = self._workers[name]
            worker.member = member
            worker.others = 0 if alone else max(0, member.load - len(worker.requests))
        self._updated.set()
        self._updated = asyncio.Event()

    def longest_target(self) -> Member | None:
        targets = (w.member for w in self._workers.values() if w.member.role == "target")
        return max(targets, key=lambda member: member.max_context, default=None)

    def choose(
        self, role: Role, context: int, state: RequestState, fingerprint: str | None = None
    ) -> RemoteWorker | None:
        """Of those that hold `context` tokens, the best by speed, load and cached prefix."""
        able = [
            worker
            for worker in self._workers.values()
            if worker.member.role == role
            and worker.member.max_context >= context
            and fingerprint in (None, worker.member.fingerprint)
            and not worker.is_resting
        ]
        if len(able) < 2:
            return next(iter(able), None)
        num_passes = min(state.num_remaining, _EXPECTED_PASSES)
        if able[0].member.tree_rows:  # a fixed budget goes by no measured time
            salt = state.setup.cache_salt
            return min(able, key=lambda w: (w.load, w.prefixes.num_missing(state.tokens, salt)))
        return min(able, key=lambda worker: worker.wait_s(state, num_passes))

    def is_too_slow(self, target: RemoteWorker, state: RequestState) -> bool:
        """Whether the request would gain by rebuilding its KV on another target."""
        own = target.member
        other = self.choose("target", own.max_context, state, own.fingerprint)
        if other is None or own.tree_rows or own.costs(1) < _SLOW * other.member.costs(1):
            return False
        num_passes = min(state.num_remaining, _EXPECTED_PASSES)
        return other.wait_s(state, num_passes) < num_passes * target.load * own.costs(1)

    async def next_update(self) -> None:
        await self._updated.wait()
