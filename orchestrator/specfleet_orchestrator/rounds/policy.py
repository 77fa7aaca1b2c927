"""Every choice that trades time for guesses: by measured costs, or by a stated number of rows."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from specfleet_common.drafting.limits import CHEAP, TreeLimits
from specfleet_common.settings import OrchestratorSettings
from specfleet_orchestrator.rounds.budget import Budget
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.routing.worker import RemoteWorker
from specfleet_orchestrator.state import RequestState

# A new request is taken to stay for this many passes, in weighing load against a cached prefix.
_EXPECTED_PASSES = 32
# In weighing a drafter's prefill, the answer is taken to go on this long, or as long again.
_EXPECTED_TOKENS = 128
# A request leaves a target whose passes take this many times as long as another's would.
_SLOW = 4.0
# A draft is late after this many plain rounds and this many of the drafter's steps.
_LATE_ROUNDS, _LATE_STEPS = 2, 16
_MIN_DEADLINE_S = 0.05
# Under a fixed policy, likely nodes may take a pass to this many times its nearly free rows.
_STRETCH = 3


class Policy(ABC):
    """Decides for one request which workers it uses, and how large its trees may be."""

    # Whether the drafter gets the prompt in the first round, even if no tree can come of it.
    prefills_drafter_early: ClassVar[bool] = False

    def __init__(self, state: RequestState, settings: OrchestratorSettings) -> None:
        self.max_nodes = settings.max_tree_nodes * (state.request.speculation == "auto")
        self.budget = Budget(self.max_nodes)
        self._state = state
        self._settings = settings

    @abstractmethod
    def limits(
        self, target: RemoteWorker, drafter: RemoteWorker | None, num_pending: int
    ) -> TreeLimits:
        """Prices this round's tree. `num_pending` tokens before the root have no KV yet."""

    def choose(self, workers: list[RemoteWorker]) -> RemoteWorker | None:
        return min(workers, key=self._rank) if len(workers) > 1 else next(iter(workers), None)

    def should_leave(self, target: RemoteWorker, others: list[RemoteWorker]) -> bool:
        """Whether the request would gain by rebuilding its KV on another target."""
        return False

    def drafter_pays(
        self, drafter: RemoteWorker, target: RemoteWorker, hit_rate: float, prefill_s: float
    ) -> bool:
        """Whether to ask a drafter, which needs `prefill_s` for the tokens that it has not seen."""
        return True

    def deadline_s(self, drafter: RemoteWorker, target: RemoteWorker) -> float:
        """Says how long to wait for a tree, prefill aside."""
        return self._settings.draft_timeout_s

    def drafts_ahead(self, drafter: RemoteWorker, target: RemoteWorker) -> bool:
        """Whether the drafter goes on drafting while the target verifies."""
        setting = self._settings.draft_ahead
        if setting == "never" or self._state.sampling.rejects:
            return False
        return setting == "always" or not drafter.competes_with(target)

    @abstractmethod
    def _rank(self, worker: RemoteWorker) -> Any:
        """Orders the workers, best first."""


class MeasuredPolicy(Policy):
    """The default policy, which goes by what passes and hops cost now."""

    prefills_drafter_early = True

    def limits(
        self, target: RemoteWorker, drafter: RemoteWorker | None, num_pending: int
    ) -> TreeLimits:
        draft_load = drafter.as_load() if drafter else None
        limits = self.budget.limits(
            target.as_load(), draft_load, num_pending, self._state.max_depth
        )
        if self._state.stats.target_passes:
            return limits
        # The first token waits for no row that is not nearly free.
        return replace(limits, prices=tuple(price for price in limits.prices if price <= CHEAP))

    def should_leave(self, target: RemoteWorker, others: list[RemoteWorker]) -> bool:
        pass_s = target.member.costs(1)
        if (other := self.choose(others)) is None or pass_s < _SLOW * other.member.costs(1):
            return False
        return self._rank(other) < self._expected_passes * target.load * pass_s

    def drafter_pays(
        self, drafter: RemoteWorker, target: RemoteWorker, hit_rate: float, prefill_s: float
    ) -> bool:
        state = self._state
        target_load = target.as_load()
        # Its prefill would run beside the target's passes, and slow those of other requests.
        if not state.stats.target_passes and target.load > 1 and drafter.competes_with(target):
            return False
        draft_load = drafter.as_load(target_load.num_requests)
        without_hop = replace(draft_load, hop_s=0.0)
        if self.drafts_ahead(drafter, target):
            draft_load = without_hop  # its trees travel while the target verifies
        saved_s = self.budget.drafter_saves_s(target_load, draft_load, hit_rate)
        num_expected = min(state.num_remaining, max(_EXPECTED_TOKENS, state.num_output_tokens))
        if saved_s * num_expected > prefill_s:
            return True
        # One that has been guessing badly, or slow to reach, is tried again now and then.
        at_best_s = self.budget.drafter_saves_s(target_load, without_hop, 1.0)
        could_pay = at_best_s * state.num_remaining > prefill_s
        return could_pay and drafter.take_trial(prefill_s + draft_load.plain_s)

    def deadline_s(self, drafter: RemoteWorker, target: RemoteWorker) -> float:
        steps_s = _LATE_STEPS * drafter.as_load().pass_s() + drafter.hop_s
        late_s = max(_MIN_DEADLINE_S, _LATE_ROUNDS * target.as_load().plain_s + steps_s)
        return min(self._settings.draft_timeout_s, late_s)

    @property
    def _expected_passes(self) -> int:
        return min(self._state.num_remaining, _EXPECTED_PASSES)

    def _rank(self, worker: RemoteWorker) -> float:
        """Estimates the worker's time that would go by until the request had had its passes."""
        costs = worker.member.costs
        prefill_s = costs(max(1, worker.num_uncached(self._state)))
        return prefill_s + self._expected_passes * (worker.load + 1) * costs(1)


class FixedPolicy(Policy):
    """The policy of `target.tree_rows`. It goes by no measured time, so trees can be repeated."""

    def __init__(self, state: RequestState, settings: OrchestratorSettings, rows: int) -> None:
        super().__init__(state, settings)
        self._rows = rows

    def limits(
        self, target: RemoteWorker, drafter: RemoteWorker | None, num_pending: int
    ) -> TreeLimits:
        """Shares the stated rows among the target's requests."""
        rows = target.member.tree_rows or self._rows
        max_depth = self._state.max_depth
        cheap = rows // target.load - 1  # the root takes one
        most = min(self.max_nodes, _STRETCH * rows // target.load - 1)
        return TreeLimits.fixed(cheap, most if cheap > 0 and max_depth else 0, max_depth)

    def _rank(self, worker: RemoteWorker) -> tuple[int, int]:
        return worker.load, worker.num_uncached(self._state)


def choose_policy(fleet: FleetView, state: RequestState) -> Policy:
    """Gives a request the policy that the fleet's targets are set to."""
    if (target := fleet.router.longest_target()) and target.tree_rows:
        return FixedPolicy(state, fleet.settings, target.tree_rows)
    return MeasuredPolicy(state, fleet.settings)
