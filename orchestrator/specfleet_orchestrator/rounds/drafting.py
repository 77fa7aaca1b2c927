"""Gets one request its draft trees: from a drafter, or else by lookup alone."""

from dataclasses import dataclass, field, replace
from functools import partial

from specfleet_common.drafting.growth import TreeBuilder
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.lookup import Lookup
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.messages import Drafted, DraftJob, Failed
from specfleet_common.sampling import Draws
from specfleet_orchestrator.rounds.ahead import reroot
from specfleet_orchestrator.rounds.budget import Average, Budget, Load
from specfleet_orchestrator.rounds.context import RoundContext
from specfleet_orchestrator.routing.quarantine import MAX_DEATHS, Quarantine
from specfleet_orchestrator.routing.route import Route
from specfleet_orchestrator.routing.router import RemoteWorker
from specfleet_orchestrator.state import RequestState

# In deciding whether to read a prompt, its answer is taken to go on this long, or as long again.
_EXPECTED_TOKENS = 128
# A draft is late after this many plain rounds, its own steps, and times its prompt's reading.
_LATE_ROUNDS, _LATE_STEPS, _LATE_PREFILLS = 2, 16, 3
_MIN_DEADLINE_S = 0.05
_NO_TOKEN = -1


@dataclass(frozen=True)
class Draft:
    tree: TokenTree = field(default_factory=TokenTree)
    draws: list[Draws] = field(default_factory=list)


class DraftStep:
    """Whatever goes wrong here costs a round the drafter's guesses, and no more."""

    def __init__(
        self, fleet: RoundContext, key: str, state: RequestState, budget: Budget, traceparent: str
    ) -> None:
        self._fleet, self._key, self._state, self._budget = fleet, key, state, budget
        self._traceparent = traceparent
        self._deaths = Quarantine(fleet.exchange.streams, key, "draft")
        self._route: Route | None = None
        self._is_late = self._is_suspect = self._has_failed = False
        self._unread_s = 0.0  # what the drafter may still need for the tokens sent to it
        self._hit_rate: Average | None = None  # of the drafter's first guess, on this request
        self._first_guess: int | None = None  # this round's
        self._lookup = Lookup()
        self._growth: TreeBuilder | None = None  # this round's, if it was by lookup

    async def choose_drafter(self, target: RemoteWorker) -> RemoteWorker | None:
        """The drafter for this round, if there is one that pays."""
        state, route = self._state, self._route
        if route and not (
            route.worker.alive and len(state.tokens) < route.worker.member.max_context
        ):
            await self._leave(route)
        if route := self._route:
            self._is_late &= route.collect() is None and route.worker.is_resting
            drafter = None if self._is_late else route.worker
        elif self._deaths.count < MAX_DEATHS:
            drafter = self._fleet.router.choose("draft", len(state.tokens) + 1, state)
        else:
            drafter = None
        if drafter is None or drafter.is_resting or self._has_failed:
            return None
        if target.member.tree_rows:
            return drafter
        # Its prompt would be read beside the target's passes, and slow those of other requests.
        if not state.stats.target_passes and target.load > 1 and drafter.competes_with(target):
            return None
        return drafter if self._pays(drafter, target) else None

    async def ask(
        self,
        drafter: RemoteWorker,
        target: RemoteWorker,
        limits: TreeLimits,
        number: int,
        traceparent: str,
    ) -> Draft | None:
        state, load = self._state, target.as_load()
        self._unread_s += self._reading_s(drafter)  # before a new route notes the prompt as sent
        route = self._route = self._route or Route(self._fleet.exchange, drafter, self._key, state)
        ahead, ready = self._drafts_ahead(drafter, target), None
        if route.asked and route.asked.ahead and route.num_held:
            wait_price = limits.step_price + self._budget.rate(load) * drafter.hop_s
            ready = reroot(route.asked.ahead, state.tokens[route.num_held :], limits, wait_price)
        elif ahead and not (route.num_held or state.stats.target_passes or target.member.tree_rows):
            ready = TokenTree()  # both read the prompt at once
        deadline_s = self._deadline_s(route, load, target)
        options = {"limits": limits, "ahead": ahead, "quarantined": self._is_suspect}
        route.ask(partial(DraftJob, round=number, traceparent=traceparent, **options))
        if ready is not None:
            return self._usable(ready, [], limits)
        reply = await route.answer(deadline_s + _LATE_PREFILLS * self._unread_s * drafter.load)
        self._unread_s = 0.0
        if route.asked and route.unanswered:
            self._is_late = True
            drafter.rest(deadline_s, late=route.asked)
        self._has_failed = isinstance(reply, Failed)
        if not isinstance(reply, Drafted):
            return None
        self._is_suspect = False
        if reply.first_guess is None:
            self._first_guess = _NO_TOKEN
            return None
        self._first_guess = reply.first_guess
        return self._usable(reply.tree, reply.draws, limits)

    @property
    def num_unindexed(self) -> int:
        return len(self._state.tokens) - self._lookup.num_tokens

    def look_up(self, limits: TreeLimits) -> Draft:
        state = self._state
        if not state.setup.lookup:
            return Draft()
        self._lookup.follow(state.tokens)
        calibration = self._fleet.calibrations[state.setup.kind]
        self._growth = TreeBuilder(limits, state.setup, calibration, state.grammar, self._lookup)
        self._growth.extend_by_lookup()
        return Draft(self._growth.tree())

    def learn(self, committed: list[int]) -> None:
        if self._growth:
            self._growth.learn(committed)
        if self._first_guess is not None and self._route and committed:
            shared = self._route.worker.hit_rates[self._state.setup.kind]
            self._hit_rate = self._hit_rate or Average(shared.value, weight=4, decay=0.95)
            for average in (shared, self._hit_rate):
                average.add(self._first_guess == committed[0])
        self._growth = self._first_guess = None

    def close(self) -> None:
        if self._route:
            self._route.close(self._traceparent)
            self._route = None

    async def _leave(self, route: Route) -> None:
        self.close()
        self._is_late = self._has_failed = False
        if route.asked and route.unanswered and not route.worker.alive:
            name = route.worker.member.name
            await self._deaths.record(name, 0, had_started=route.asked.has_started)
            self._is_suspect = self._deaths.count > 0

    def _pays(self, drafter: RemoteWorker, verifier: RemoteWorker) -> bool:
        state, target = self._state, verifier.as_load()
        own = drafter.as_load(target.num_requests)
        if self._drafts_ahead(drafter, verifier):
            own = replace(own, hop_s=0.0)  # its trees travel while the target verifies
        hit_rate = self._hit_rate or drafter.hit_rates[state.setup.kind]
        saved_s = self._budget.drafter_saves_s(target, own, hit_rate.value)
        reading_s = self._reading_s(drafter)
        num_expected = min(state.num_remaining, max(_EXPECTED_TOKENS, state.num_output_tokens))
        if saved_s * num_expected > reading_s:
            return True
        # One that has been guessing badly, or slow to reach, is tried again now and then.
        at_best_s = self._budget.drafter_saves_s(target, replace(own, hop_s=0.0), 1.0)
        could_pay = at_best_s * state.num_remaining > reading_s
        return could_pay and drafter.take_trial(reading_s + own.plain_s)

    def _reading_s(self, drafter: RemoteWorker) -> float:
        """What the tokens that the drafter has not seen add to its first step."""
        state, route, costs = self._state, self._route, drafter.member.costs
        if route and route.num_held:
            return costs(len(state.tokens) - route.num_held) - costs(1)
        num_missing = drafter.prefixes.num_missing(state.tokens, state.setup.cache_salt)
        return costs(max(1, num_missing)) - costs(1)

    def _deadline_s(self, route: Route, load: Load, target: RemoteWorker) -> float:
        """A first job may have a grammar to compile. A dropped draw would bias `rejection`."""
        longest_s = self._fleet.settings.draft_timeout_s
        if target.member.tree_rows or not route.num_held or self._state.sampling.rejects:
            return longest_s
        steps_s = _LATE_STEPS * route.worker.as_load().pass_s() + route.worker.hop_s
        return min(longest_s, max(_MIN_DEADLINE_S, _LATE_ROUNDS * load.plain_s + steps_s))

    def _drafts_ahead(self, drafter: RemoteWorker, target: RemoteWorker) -> bool:
        setting = self._fleet.settings.draft_ahead
        if setting == "never" or self._state.sampling.rejects:
            return False
        return setting == "always" or not drafter.competes_with(target)

    def _usable(self, tree: TokenTree, draws: list[Draws], limits: TreeLimits) -> Draft:
        vocab_size = self._state.sampling.vocab_size
        usable = (
            node
            for node in range(min(len(tree), limits.max_nodes))
            if tree.tokens[node] < vocab_size and tree.depth(node) <= limits.max_depth
        )
        draws = [node for node in draws if max(node.tokens, default=0) < vocab_size]
        return Draft(tree.subtree(usable), draws)
