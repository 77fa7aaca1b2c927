"""Decides which nodes a draft tree grows, and when it is done."""

import math
from dataclasses import replace

from specfleet_common.drafting.calibration import Calibration, Guess
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.lookup import MATCHES, Lookup
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.grammar.state import GrammarState
from specfleet_common.request_setup import RequestSetup

_MAX_EXPECTED = 8


class TreeBuilder:
    """Grows one round's tree, best first.

    It keeps every guess as a candidate. The tree is the likeliest of those that are worth a row.
    """

    def __init__(
        self,
        limits: TreeLimits,
        setup: RequestSetup,
        calibration: Calibration,
        grammar: GrammarState | None = None,
        lookup: Lookup | None = None,
    ) -> None:
        self.candidates = TokenTree()
        self.limits = limits
        self._setup = setup
        self.calibration = calibration
        self._lookup = lookup
        self._states = {ROOT: grammar} if grammar else {}
        self._reach = {ROOT: 1.0}  # the chance that the target gets to a node
        self._path_tokens: dict[int, tuple[int, ...]] = {ROOT: ()}
        self._extended: dict[int, list[Guess]] = {}

    def state(self, node: int) -> GrammarState | None:
        if self._states and node not in self._states:
            parent = self.state(self.candidates.parents[node])
            assert parent
            self._states[node] = parent.after(self.candidates.tokens[node])
        return self._states.get(node)

    def path_tokens(self, node: int) -> tuple[int, ...]:
        if node not in self._path_tokens:
            parent = self.path_tokens(self.candidates.parents[node])
            self._path_tokens[node] = (*parent, self.candidates.tokens[node])
        return self._path_tokens[node]

    def reach(self, node: int) -> float:
        return self._reach[node]

    def frontier(self) -> list[int]:
        """Gives the nodes that want guesses, likeliest first. Forced text is stepped over."""
        while True:
            best = self._best()
            floor = self._floor(best)
            nodes = [
                node
                for node in (ROOT, *best)
                if node not in self._extended and self._reach[node] >= floor and self._open(node)
            ]
            forced = {n: token for n in nodes if (token := self._forced(n)) is not None}
            if not forced:
                return nodes
            for node, token in forced.items():
                self._extended[node] = []
                if token not in self._setup.sampling.end_tokens:
                    self._add(node, token, 1.0)

    def next_step(self) -> list[int]:
        """Gives the nodes for a draft step to extend, or none if the step would not pay."""
        limits = self.limits
        nodes = self.frontier()[: self.limits.step_nodes]
        floor = self._floor(self._best())
        gains = [self.calibration.gain(self._reach[node], floor) for node in nodes]
        gains = [gain for gain in gains if gain > limits.step_price / limits.step_nodes / 2]
        return nodes[: len(gains)] if sum(gains) >= limits.step_price else []

    def expected_end(self, node: int) -> int:
        """Adds the text that the grammar and lookup expect after `node`, and gives its last node.

        A drafter runs it in the same step, and saves a step for each token that proves right.
        """
        chance = 1.0
        for _ in range(_MAX_EXPECTED):
            if not self._open(node):
                break
            if (token := self._forced(node)) is None:
                if (copied := self._copied(node)) is None:
                    break
                token = copied.token
                chance = chance * MATCHES[copied.match]
                if chance * self.limits.step_nodes < 1:
                    break
            node = self.candidates.add(node, token)
        return node

    def extend(self, node: int, guesses: list[Guess]) -> None:
        """Gives `node` the drafter's guesses, if any, and lookup's."""
        was_asked = bool(guesses)
        if copied := self._copied(node):
            same = [guess for guess in guesses if guess.token == copied.token]
            guesses = [guess for guess in guesses if guess not in same]
            guesses.append(
                replace(same[0] if same else copied, match=copied.match, lookup_only=not was_asked)
            )
        self._extended[node] = guesses
        chances = [self.calibration.chance(guess) for guess in guesses]
        total = max(1.0, sum(chances))
        for guess, chance in zip(guesses, chances, strict=True):
            self._add(node, guess.token, chance / total, "lookup" if guess.rank is None else "")
        if was_asked:
            self.calibration.expect(max(chances) / total)

    def extend_by_lookup(self) -> None:
        while nodes := self.frontier():
            for node in nodes:
                self.extend(node, [])

    def tree(self) -> TokenTree:
        return self.candidates.subtree(self._best())

    def learn(self, committed: list[int]) -> None:
        """Scores the guesses against the tokens that really followed the root."""
        for node, token in zip([ROOT, *self.candidates.follow(committed)], committed, strict=False):
            self.calibration.record(self._extended.get(node, []), token)

    def _add(self, parent: int, token: int, chance: float, source: str = "") -> None:
        node = self.candidates.add(parent, token)
        self.candidates.logprobs[node] = math.log(max(chance, 1e-9))
        self.candidates.sources[node] = source
        self._reach[node] = self._reach[parent] * chance

    def _best(self) -> list[int]:
        """Gives the nodes that are worth a row: likeliest first, and so parents first."""
        reach = {node: chance for node, chance in self._reach.items() if node != ROOT}
        if not self._setup.sampling.rejects:
            return self.limits.worth_a_row(reach)
        # Under `rejection` an extended node keeps its row. Otherwise its own draws could decide
        # whether they are used, and that would bias them.
        best = self.limits.worth_a_row(reach, [node for node in self._extended if node != ROOT])
        return sorted(best, key=lambda node: (-reach[node], node))

    def _floor(self, best: list[int]) -> float:
        """Gives the reach that a new node needs to earn a row, or to displace the least likely."""
        price = self.limits.least_reach(len(best) + 1)
        return min(price, self._reach[best[-1]]) if best else price

    def _open(self, node: int) -> bool:
        if node != ROOT and self.candidates.tokens[node] in self._setup.sampling.end_tokens:
            return False
        return len(self.path_tokens(node)) < self.limits.max_depth

    def _forced(self, node: int) -> int | None:
        state = self.state(node) if self._setup.jump else None
        return state.forced if state else None

    def _copied(self, node: int) -> Guess | None:
        if self._lookup is None:
            return None
        state = self.state(node)
        found = self._lookup.guess(
            self.path_tokens(node), state.allows if state else lambda token: True
        )
        return Guess(found[0], match=found[1]) if found else None
