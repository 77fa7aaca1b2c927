"""Decides which nodes a draft tree grows, and when it is done."""

import math

from common.tree import ROOT, TokenTree
from workers.calibration import Calibration, Guess

# A node less likely to be reached than this is not worth its row in the target's pass.
MIN_REACH = 0.08
# Another draft step is taken if the nodes that it would extend are this likely to be reached.
MIN_STEP_REACH = 0.3
MAX_STEP_NODES = 4


class Growth:
    """Best-first growth: of all guesses so far, the tree is the `max_nodes` likeliest."""

    def __init__(
        self, max_nodes: int, max_depth: int, end_tokens: tuple[int, ...], calibration: Calibration
    ) -> None:
        self.candidates = TokenTree()
        self._max_nodes, self._max_depth = max_nodes, max_depth
        self._end_tokens = end_tokens
        self._calibration = calibration
        self._reach = {ROOT: 1.0}  # the chance that the target gets to a node
        self._guesses: dict[int, list[Guess]] = {}

    def extend(self, node: int, guesses: list[Guess]) -> None:
        self._guesses[node] = guesses
        chances = [self._calibration.chance(guess) for guess in guesses]
        total = max(1.0, sum(chances))
        for guess, chance in zip(guesses, chances, strict=True):
            child = self.candidates.add(node, guess.token, math.log(guess.confidence))
            self._reach[child] = self._reach[node] * chance / total

    def frontier(self) -> list[int]:
        """The nodes for the next draft step to extend; none when it would not pay."""
        best = self._best()
        # In a full tree, a child has to displace the least likely node.
        floor = self._reach[best[-1]] if best and len(best) == self._max_nodes else MIN_REACH
        nodes = [
            node
            for node in best
            if node not in self._guesses
            and self._reach[node] > floor
            and self.candidates.depth(node) < self._max_depth
            and self.candidates.tokens[node] not in self._end_tokens
        ][:MAX_STEP_NODES]
        return nodes if sum(self._reach[node] for node in nodes) >= MIN_STEP_REACH else []

    def tree(self) -> TokenTree:
        return self.candidates.subtree(self._best())

    def learn(self, committed: list[int]) -> None:
        """Scores the guesses against the tokens that really followed the root."""
        for node, token in zip([ROOT, *self.candidates.follow(committed)], committed, strict=False):
            self._calibration.record(self._guesses.get(node, []), token)

    def _best(self) -> list[int]:
        """Likeliest first, and so parents first. The first guess is always offered."""
        nodes = [n for n in range(len(self.candidates)) if n == 0 or self._reach[n] >= MIN_REACH]
        return sorted(nodes, key=lambda node: -self._reach[node])[: self._max_nodes]
