"""The draft step of a round."""

from dataclasses import dataclass, field
from functools import partial

from specfleet_common.drafting.growth import TreeBuilder
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.lookup import Lookup
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.messages import Drafted, DraftJob, Failed
from specfleet_common.sampling import Draws
from specfleet_orchestrator.rounds.ahead import reroot
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.rounds.policy import Policy
from specfleet_orchestrator.routing.load import Average
from specfleet_orchestrator.routing.quarantine import MAX_WORKER_DEATHS, Quarantine
from specfleet_orchestrator.routing.route import Route, Run
from specfleet_orchestrator.routing.worker import RemoteWorker

# A draft's deadline allows this many times the expected time of its prefill.
_LATE_PREFILLS = 3
_NO_TOKEN = -1


@dataclass(frozen=True)
class Draft:
    """A tree to verify, with the drafter's draws if the rule is `rejection`."""

    tree: TokenTree = field(default_factory=TokenTree)
    draws: list[Draws] = field(default_factory=list)


class DraftStep:
    """The first step of a request's rounds: gets a tree from a drafter, or by lookup alone.

    Whatever goes wrong here costs a round the drafter's guesses, and no more.
    """

    def __init__(self, fleet: FleetView, run: Run, policy: Policy) -> None:
        self._fleet = fleet
        self._run = run
        self._state = run.state
        self._policy = policy
        self._quarantine = Quarantine(fleet.exchange.streams, run.entry)
        self._route: Route | None = None
        self._is_late = self._is_quarantined = self._has_failed = False
        self._unfinished_prefill_s = 0.0  # for the tokens that the drafter has been sent
        self._hit_rate: Average | None = None  # of the drafter's first guess, on this request
        self._first_guess: int | None = None  # this round's
        self._lookup = Lookup()
        self._builder: TreeBuilder | None = None  # this round's, if it was by lookup

    async def choose_drafter(self, target: RemoteWorker) -> RemoteWorker | None:
        """Gives the drafter for this round, if there is one that pays."""
        state, route = self._state, self._route
        if route and not (
            route.worker.alive and len(state.tokens) < route.worker.member.max_context
        ):
            await self._leave(route)
        drafter = None
        if route := self._route:
            self._is_late &= route.collect() is None and route.worker.is_resting
            drafter = None if self._is_late else route.worker
        elif self._quarantine.deaths < MAX_WORKER_DEATHS:
            drafter = self._policy.choose(self._fleet.router.able("draft", len(state.tokens) + 1))
        if drafter is None or drafter.is_resting or self._has_failed:
            return None
        hit_rate = (self._hit_rate or drafter.hit_rates[state.setup.kind]).value
        pays = self._policy.drafter_pays(drafter, target, hit_rate, self._prefill_s(drafter))
        return drafter if pays else None

    async def ask(
        self,
        drafter: RemoteWorker,
        target: RemoteWorker,
        limits: TreeLimits,
        number: int,
        traceparent: str,
    ) -> Draft | None:
        """Sends the drafter its job, and gives its tree. None if that is late or failed."""
        state, policy = self._state, self._policy
        self._unfinished_prefill_s += self._prefill_s(drafter)  # before a route notes it as sent
        route = self._route = self._route or Route(self._fleet.exchange, drafter, self._run)
        ahead = policy.drafts_ahead(drafter, target)
        is_first = not (route.num_sent or state.stats.target_passes)
        ready = None
        if route.job and route.job.ahead and route.num_sent:
            wait_price = limits.step_price + policy.budget.rate(target.as_load()) * drafter.hop_s
            ready = reroot(route.job.ahead, state.tokens[route.num_sent :], limits, wait_price)
        elif ahead and is_first and policy.prefills_drafter_early:
            ready = TokenTree()  # the two prefill side by side
        # A first job may have a grammar to compile. A dropped draw would bias `rejection`.
        deadline_s = self._fleet.settings.draft_timeout_s
        if route.num_sent and not state.sampling.rejects:
            deadline_s = policy.deadline_s(drafter, target)
        options = {"limits": limits, "ahead": ahead, "quarantined": self._is_quarantined}
        route.ask(partial(DraftJob, round=number, traceparent=traceparent, **options))
        if ready is not None:
            return self._usable(ready, [], limits)
        prefill_s = _LATE_PREFILLS * self._unfinished_prefill_s * drafter.load
        reply = await route.answer(deadline_s + prefill_s)
        self._unfinished_prefill_s = 0.0
        if route.job and route.unanswered:
            self._is_late = True
            drafter.rest(deadline_s, late=route.job)
        self._has_failed = isinstance(reply, Failed)
        if not isinstance(reply, Drafted):
            return None
        self._is_quarantined = False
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
        self._builder = TreeBuilder(limits, state.setup, calibration, state.grammar, self._lookup)
        self._builder.extend_by_lookup()
        return Draft(self._builder.tree())

    def learn(self, committed: list[int]) -> None:
        if self._builder:
            self._builder.learn(committed)
        if self._first_guess is not None and self._route and committed:
            shared = self._route.worker.hit_rates[self._state.setup.kind]
            self._hit_rate = self._hit_rate or Average(shared.value, weight=4, decay=0.95)
            for average in (shared, self._hit_rate):
                average.add(self._first_guess == committed[0])
        self._builder = self._first_guess = None

    def close(self) -> None:
        if self._route:
            self._route.close()
            self._route = None

    async def _leave(self, route: Route) -> None:
        self.close()
        self._is_late = self._has_failed = False
        if route.unanswered and not route.worker.alive:
            await self._quarantine.record_death(route, 0)
            self._is_quarantined = self._quarantine.deaths > 0

    def _prefill_s(self, drafter: RemoteWorker) -> float:
        """Estimates what the tokens that the drafter has not seen add to its first step."""
        state, route, costs = self._state, self._route, drafter.member.costs
        if route and route.num_sent:
            return costs(len(state.tokens) - route.num_sent) - costs(1)
        return costs(max(1, drafter.num_uncached(state))) - costs(1)

    def _usable(self, tree: TokenTree, draws: list[Draws], limits: TreeLimits) -> Draft:
        vocab_size = self._state.sampling.vocab_size
        usable = (
            node
            for node in range(min(len(tree), limits.max_nodes))
            if tree.tokens[node] < vocab_size and tree.depth(node) <= limits.max_depth
        )
        draws = [node for node in draws if max(node.tokens, default=0) < vocab_size]
        return Draft(tree.subtree(usable), draws)
