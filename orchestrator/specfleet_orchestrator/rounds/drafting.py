"""The drafter's part in a round."""

from functools import partial
from typing import Literal

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.messages import Drafted, DraftJob, Failed
from specfleet_common.sampling import Draws
from specfleet_orchestrator.rounds.ahead import reroot
from specfleet_orchestrator.rounds.budget import Guesser
from specfleet_orchestrator.rounds.first_guesses import FirstGuesses
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.rounds.merging import Draft, usable
from specfleet_orchestrator.rounds.policy import Policy
from specfleet_orchestrator.routing.quarantine import MAX_WORKER_DEATHS, Quarantine
from specfleet_orchestrator.routing.route import Route, Run
from specfleet_orchestrator.routing.worker import RemoteWorker

# A draft's deadline allows this many times the expected time of its prefill.
_LATE_PREFILLS = 3

# A drafter's part in a round, as a `Profile` counts it.
Outcome = Literal["drafter", "late", "unpaid", "unaided"]


class DraftStep:
    """The first step of a request's rounds: gets a tree from a drafter.

    Whatever goes wrong here costs a round the drafter's guesses, and no more.
    """

    def __init__(self, fleet: FleetView, run: Run, policy: Policy) -> None:
        self.guesses = FirstGuesses(run.state)
        self.outcome: Outcome = "unaided"  # of the latest round
        self._fleet = fleet
        self._run = run
        self._state = run.state
        self._policy = policy
        self._quarantine = Quarantine(fleet.exchange.streams, run.entry)
        self._route: Route | None = None
        self._is_late = self._is_quarantined = False
        self._num_failures = 0  # in a row
        self._rounds_to_skip = 0
        self._unfinished_prefill_s = 0.0  # for the tokens that the drafter has been sent

    async def choose_drafter(
        self, target: RemoteWorker, rival: Guesser | None
    ) -> RemoteWorker | None:
        """Gives the drafter for this round, if there is one that pays beside `rival`, a head."""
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
        if drafter is None or drafter.is_resting:
            is_resting = any(one.alive and one.is_resting for one in self._fleet.late_drafters)
            self.outcome = "late" if is_resting else "unaided"
            return None
        if self._rounds_to_skip:
            self.outcome = "late"
            self._rounds_to_skip -= 1
            return None
        hit_rate, prefill_s = self.guesses.hit_rate(drafter), self._prefill_s(drafter)
        pays = self._policy.drafter_pays(drafter, target, hit_rate, prefill_s, rival)
        self.outcome = "unpaid"  # until it is asked, which takes room for a tree too
        return drafter if pays else None

    def as_rival(self, drafter: RemoteWorker, target: RemoteWorker) -> Guesser:
        """Describes the drafter, for the choice of whether to ask a head too."""
        return Guesser(self._policy.draft_load(drafter, target), self.guesses.hit_rate(drafter))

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
        self.outcome = "drafter"
        if ready is not None:
            return self._usable(ready, [], limits)
        prefill_s = _LATE_PREFILLS * self._unfinished_prefill_s * drafter.load
        reply = await route.answer(deadline_s + prefill_s)
        self._unfinished_prefill_s = 0.0
        if route.job and route.unanswered:
            self._is_late = True
            drafter.rest(deadline_s, late=route.job)
            self._fleet.late_drafters.add(drafter)
        if isinstance(reply, Failed):  # one costs only its round; more in a row cost more each
            # Unless a mask was slow, it has lost its KV, and may not have taken the job's tokens.
            if reply.code != "timeout":
                route.num_sent = 0
            self._rounds_to_skip = 2**self._num_failures - 1
            self._num_failures += 1
        if not isinstance(reply, Drafted):
            self.outcome = "late"
            return None
        self._is_quarantined = False
        self._num_failures = 0
        self.guesses.expect(drafter, reply.first_guess)
        return None if reply.first_guess is None else self._usable(reply.tree, reply.draws, limits)

    def close(self) -> None:
        if self._route:
            self._route.close()
            self._route = None

    async def _leave(self, route: Route) -> None:
        self.close()
        self._is_late = False
        self._num_failures = self._rounds_to_skip = 0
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
        tree = usable(tree, "model", limits.max_nodes, self._state)
        # Those of a node that has no row must not come into use if another source gives it one.
        draws = [
            node
            for node in draws
            if max(node.tokens, default=0) < vocab_size
            and len(tree.follow(node.path)) == len(node.path)
        ]
        return Draft(tree, draws)
