"""Gets one request its draft trees: from a drafter, or else by lookup alone."""

from dataclasses import dataclass, field
from functools import partial

from common.drafting.growth import Growth
from common.drafting.limits import TreeLimits
from common.drafting.lookup import Lookup
from common.messages import Drafted, DraftJob
from common.sampling import Draws
from common.tree import TokenTree
from orchestrator.budget import DrafterRest
from orchestrator.fleet import Fleet
from orchestrator.route import Route
from orchestrator.state import RequestState


@dataclass(frozen=True)
class Draft:
    tree: TokenTree = field(default_factory=TokenTree)
    draws: list[Draws] = field(default_factory=list)


class Drafting:
    def __init__(self, fleet: Fleet, key: str, state: RequestState, traceparent: str) -> None:
        self._fleet, self._key, self._state = fleet, key, state
        self._traceparent = traceparent
        self._route: Route | None = None
        self._rest = DrafterRest()
        self._lookup = Lookup()
        self._growth: Growth | None = None  # this round's, if it was by lookup
        self._drafter_answered = False

    async def ask_drafter(self, limits: TreeLimits, number: int, traceparent: str) -> Draft | None:
        """Whatever goes wrong here costs a round the drafter's guesses, and no more."""
        if not self._rest.take_turn() or not (route := self._idle_route()):
            return None
        route.ask(partial(DraftJob, round=number, traceparent=traceparent, limits=limits))
        reply = await route.answer(self._fleet.settings.draft_timeout_s)
        if route.unanswered:
            self._rest.begin()
        if not isinstance(reply, Drafted) or not reply.tree:
            return None
        self._drafter_answered = True
        tree, vocab_size = reply.tree, self._state.sampling.vocab_size
        usable = (
            node
            for node in range(min(len(tree), limits.max_nodes))
            if tree.tokens[node] < vocab_size and tree.depth(node) <= limits.max_depth
        )
        draws = [node for node in reply.draws if max(node.tokens, default=0) < vocab_size]
        return Draft(tree.subtree(usable), draws)

    @property
    def num_unindexed(self) -> int:
        return len(self._state.tokens) - self._lookup.num_tokens

    def look_up(self, limits: TreeLimits) -> Draft:
        state = self._state
        if not state.setup.lookup:
            return Draft()
        self._lookup.extend(state.tokens[self._lookup.num_tokens :])
        calibration = self._fleet.calibrations[state.setup.kind]
        self._growth = Growth(limits, state.setup, calibration, state.grammar, self._lookup)
        while nodes := self._growth.frontier():
            self._growth.extend(nodes[0], [])
        return Draft(self._growth.tree())

    def learn(self, committed: list[int], *, hit: bool) -> None:
        if self._growth:
            self._growth.learn(committed)
        elif self._drafter_answered:
            self._rest.record(hit=hit)
        self._growth, self._drafter_answered = None, False

    def close(self) -> None:
        if self._route:
            self._route.close(self._traceparent)

    def _idle_route(self) -> Route | None:
        """A drafter that has missed its deadline gets no more jobs until it answers."""
        room_needed = len(self._state.tokens) + 1
        if route := self._route:
            if route.worker.alive and room_needed <= route.worker.member.max_context:
                return None if route.unanswered else route
            self.close()
        worker = self._fleet.router.choose("draft", room_needed)
        self._route = (
            Route(self._fleet.exchange, worker, self._key, self._state) if worker else None
        )
        return self._route
