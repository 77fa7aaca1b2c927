"""Every choice that trades time for guesses: by measured costs, or by a stated number of rows."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from specfleet_common.drafting.limits import CHEAP, TreeLimits
from specfleet_common.settings import MAX_TREE_NODES, OrchestratorSettings
from specfleet_orchestrator.rounds.budget import Budget, Guesser
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.routing.load import Load
from specfleet_orchestrator.routing.worker import RemoteWorker
from specfleet_orchestrator.state import RequestState

# Unless `max_tree_nodes` is set, a tree has at most this many nodes besides those of a long match.
_USUAL_NODES = 23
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
        bound = settings.max_tree_nodes if state.request.speculation == "auto" else 0
        self.max_nodes = _USUAL_NODES if bound is None else bound
        self.max_long_nodes = MAX_TREE_NODES if bound is None else bound
        self.budget = Budget(self.max_nodes)
        self._state = state
        self._settings = settings

    @abstractmethod
    def limits(
        self, target: RemoteWorker, drafter: RemoteWorker | None, num_pending: int
    ) -> TreeLimits:
        """Prices this round's tree. `num_pending` tokens before the root have no KV yet."""

    @abstractmethod
    def long_limits(self, target: RemoteWorker, num_pending: int) -> TreeLimits:
        """As `limits`, with further rows for a long match."""

    @abstractmethod
    def head_limits(self, target: RemoteWorker) -> TreeLimits:
        """Prices the next round's tree, which a head grows under this round's bonus."""

    def choose(self, workers: list[RemoteWorker]) -> RemoteWorker | None:
        return min(workers, key=self._rank) if len(workers) > 1 else next(iter(workers), None)

    def should_leave(self, target: RemoteWorker, others: list[RemoteWorker]) -> bool:
        """Whether the request would gain by rebuilding its KV on another target."""
        return False

    def drafter_pays(
        self,
        drafter: RemoteWorker,
        target: RemoteWorker,
        hit_rate: float,
        prefill_s: float,
        rival: Guesser | None,
    ) -> bool:
        """Whether to ask a drafter, which needs `prefill_s` for the tokens that it has not seen.

        `rival` is the target's head, if that is in use.
        """
        return True

    def head_pays(self, head: Guesser, target: RemoteWorker, rival: Guesser | None) -> bool:
        """Whether to ask a target's head. `rival` is the drafter, if one is in use."""
        return True

    def draft_load(self, drafter: RemoteWorker, target: RemoteWorker) -> Load:
        """Gives what a drafter costs. Trees that are drafted ahead travel during the pass."""
        load = drafter.as_load(max(1, target.load))
        return replace(load, hop_s=0.0) if self.drafts_ahead(drafter, target) else load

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
        return self._sparing_first_token(limits)

    def long_limits(self, target: RemoteWorker, num_pending: int) -> TreeLimits:
        limits = self.budget.long_limits(
            target.as_load(), num_pending, self._state.max_depth, self.max_long_nodes
        )
        return self._sparing_first_token(limits)

    def head_limits(self, target: RemoteWorker) -> TreeLimits:
        max_depth = max(0, self._state.max_depth - 1)
        return self.budget.limits(target.as_load(), target.head_load(), 0, max_depth)

    def should_leave(self, target: RemoteWorker, others: list[RemoteWorker]) -> bool:
        pass_s = target.member.costs(1)
        if (other := self.choose(others)) is None or pass_s < _SLOW * other.member.costs(1):
            return False
        return self._rank(other) < self._expected_passes * target.load * pass_s

    def drafter_pays(
        self,
        drafter: RemoteWorker,
        target: RemoteWorker,
        hit_rate: float,
        prefill_s: float,
        rival: Guesser | None,
    ) -> bool:
        state = self._state
        # Its prefill would run beside the target's passes, and slow those of other requests.
        if not state.stats.target_passes and target.load > 1 and drafter.competes_with(target):
            return False
        draft_load = self.draft_load(drafter, target)
        saved_s = self._adds_s(Guesser(draft_load, hit_rate), target, rival)
        num_expected = min(state.num_remaining, max(_EXPECTED_TOKENS, state.num_output_tokens))
        if saved_s * num_expected > prefill_s:
            return True
        # One that has been guessing badly, or slow to reach, is tried again now and then.
        at_best_s = self._adds_s(Guesser(replace(draft_load, hop_s=0.0), 1.0), target, rival)
        could_pay = at_best_s * state.num_remaining > prefill_s
        return could_pay and drafter.take_trial(prefill_s + draft_load.plain_s)

    def head_pays(self, head: Guesser, target: RemoteWorker, rival: Guesser | None) -> bool:
        if self._adds_s(head, target, rival) > 0:
            return True
        could_pay = self._adds_s(replace(head, hit_rate=1.0), target, rival) > 0
        return could_pay and target.take_trial(head.load.plain_s)

    def deadline_s(self, drafter: RemoteWorker, target: RemoteWorker) -> float:
        steps_s = _LATE_STEPS * drafter.as_load().pass_s() + drafter.hop_s
        late_s = max(_MIN_DEADLINE_S, _LATE_ROUNDS * target.as_load().plain_s + steps_s)
        return min(self._settings.draft_timeout_s, late_s)

    def _adds_s(self, guesser: Guesser, target: RemoteWorker, rival: Guesser | None) -> float:
        """Estimates the time that it saves a token, beside `rival` or in its place."""
        saves_s = partial(self.budget.saves_s, target.as_load())
        alone_s = saves_s([guesser], guesser.hit_rate)
        if rival is None:
            return alone_s
        joint = target.joint_hit_rates[self._state.setup.kind].value
        both_s = saves_s([guesser, rival], max(joint, guesser.hit_rate, rival.hit_rate))
        return max(alone_s, both_s) - saves_s([rival], rival.hit_rate)

    def _sparing_first_token(self, limits: TreeLimits) -> TreeLimits:
        """The first token waits for no row that is not nearly free."""
        if self._state.stats.target_passes:
            return limits
        return replace(limits, prices=tuple(price for price in limits.prices if price <= CHEAP))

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
        return self._share(target, self._state.max_depth)

    def long_limits(self, target: RemoteWorker, num_pending: int) -> TreeLimits:
        return self._share(target, self._state.max_depth, is_long=True)

    def head_limits(self, target: RemoteWorker) -> TreeLimits:
        return self._share(target, max(0, self._state.max_depth - 1))

    def _share(self, target: RemoteWorker, max_depth: int, *, is_long: bool = False) -> TreeLimits:
        """Shares the stated rows among the target's requests."""
        rows = target.member.tree_rows or self._rows
        cheap = rows // target.load - 1  # the root takes one
        most = min(self.max_nodes, _STRETCH * rows // target.load - 1)
        if is_long:
            most = max(most, min(self.max_long_nodes, MAX_TREE_NODES // target.load))
        return TreeLimits.fixed(cheap, most if cheap > 0 and max_depth else 0, max_depth)

    def _rank(self, worker: RemoteWorker) -> tuple[int, int]:
        return worker.load, worker.num_uncached(self._state)


def choose_policy(fleet: FleetView, state: RequestState) -> Policy:
    """Gives a request the policy that the fleet's targets are set to."""
    if (target := fleet.router.longest_target()) and target.tree_rows:
        return FixedPolicy(state, fleet.settings, target.tree_rows)
    return MeasuredPolicy(state, fleet.settings)
