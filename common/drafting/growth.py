"""Decides which nodes a draft tree grows, and when it is done."""

import math
from dataclasses import replace

from common.drafting.calibration import Calibration, Guess
from common.drafting.limits import TreeLimits
from common.drafting.lookup import Lookup
from common.grammar.state import GrammarState
from common.request_setup import Setup
from common.tree import ROOT, TokenTree

# Another draft step is taken if the nodes that it would extend are this likely to be reached.
MIN_STEP_REACH = 0.3
MAX_STEP_NODES = 4
MAX_AHEAD = 8


class Growth:
    """Best-first growth: of all guesses so far, the tree is the likeliest that are worth a row."""

    def __init__(
        self,
        limits: TreeLimits,
        setup: Setup,
        calibration: Calibration,
        grammar: GrammarState | None = None,
        lookup: Lookup | None = None,
    ) -> None:
        self.candidates = TokenTree()
        self._limits, self._setup, self._calibration = limits, setup, calibration
        self._lookup = lookup
        self._states = {ROOT: grammar} if grammar else {}
        self._reach = {ROOT: 1.0}  # the chance that the target gets to a node
        self._extended: dict[int, list[Guess]] = {}

    def state(self, node: int) -> GrammarState | None:
        if self._states and node not in self._states:
            parent = self.state(self.candidates.parents[node])
            assert parent
            self._states[node] = parent.after(self.candidates.tokens[node])
        return self._states.get(node)

    def frontier(self) -> list[int]:
        """The tree's nodes that want guesses, likeliest first. Forced text is stepped over."""
        while True:
            best = self._best()
            # A child has to earn a new row, or displace the least likely node.
            floor = self._limits.least_reach(len(best) + 1)
            floor = min(floor, self._reach[best[-1]]) if best else floor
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
        """The nodes for a draft step to extend; none when it would not pay."""
        best = self._best()
        least = self._reach[best[-1]] if best and len(best) == self._limits.max_nodes else 0.0
        nodes = [node for node in self.frontier() if self._reach[node] > least][:MAX_STEP_NODES]
        return nodes if sum(self._reach[node] for node in nodes) >= MIN_STEP_REACH else []

    def ahead(self, node: int) -> int:
        """The end of the text that the grammar and lookup expect after `node`.

        A drafter runs it in the same step, which costs little and often saves a step a token.
        """
        for _ in range(MAX_AHEAD):
            if not self._open(node):
                break
            if (token := self._forced(node)) is None:
                copied = self._copied(node)
                if copied is None or copied.match < 2:
                    break
                token = copied.token
            node = self.candidates.add(node, token)
        return node

    def extend(self, node: int, guesses: list[Guess]) -> None:
        """Gives `node` the drafter's guesses, if any, and lookup's."""
        if copied := self._copied(node):
            same = [guess for guess in guesses if guess.token == copied.token]
            guesses = [guess for guess in guesses if guess not in same]
            guesses.append(replace(same[0], match=copied.match) if same else copied)
        self._extended[node] = guesses
        chances = [self._calibration.chance(guess) for guess in guesses]
        for guess, chance in zip(guesses, chances, strict=True):
            self._add(node, guess.token, chance / max(1.0, sum(chances)))

    def tree(self) -> TokenTree:
        return self.candidates.subtree(self._best())

    def learn(self, committed: list[int]) -> None:
        """Scores the guesses against the tokens that really followed the root."""
        for node, token in zip([ROOT, *self.candidates.follow(committed)], committed, strict=False):
            self._calibration.record(self._extended.get(node, []), token)

    def _add(self, parent: int, token: int, chance: float) -> None:
        node = self.candidates.add(parent, token)
        self.candidates.logprobs[node] = math.log(max(chance, 1e-9))
        self._reach[node] = self._reach[parent] * chance

    def _best(self) -> list[int]:
        """Likeliest first, and so parents first. The first guess is always offered."""
        # Under `rejection` an extended node keeps its row. Otherwise its own draws could decide
        # whether they are used, and that would bias them.
        pinned = self._extended.keys() if self._setup.sampling.rejects else ()
        order = sorted(self._reach.keys() - {ROOT}, key=lambda n: (-self._reach[n], n))
        best = [node for node in order if node in pinned]
        for node in order:
            least = self._limits.least_reach(len(best) + 1)
            if node not in pinned and (self._reach[node] >= least or (not best and least <= 1)):
                best.append(node)
        return sorted(best, key=order.index) if pinned else best

    def _open(self, node: int) -> bool:
        if node != ROOT and self.candidates.tokens[node] in self._setup.sampling.end_tokens:
            return False
        return self.candidates.depth(node) < self._limits.max_depth

    def _forced(self, node: int) -> int | None:
        state = self.state(node) if self._setup.jump else None
        return state.forced if state else None

    def _copied(self, node: int) -> Guess | None:
        if self._lookup is None:
            return None
        state = self.state(node)
        found = self._lookup.guess(
            self.candidates.spell(node), state.allows if state else lambda token: True
        )
        return Guess(found[0], match=found[1]) if found else None
