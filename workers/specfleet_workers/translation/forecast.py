"""From a drafter's chances for its own tokens to those of the target's tokens.

Each of the drafter's tokens counts for the target's that it begins with. Two things mend that:

- The target may split one of the drafter's tokens. After the first part, the row before tells more
  of what follows than the next row does.
- The target may merge several. If the drafter expects a line break after ".", then that share of
  the chance of "." belongs to ".\\n", its sibling. So a node's row revises its parent's guesses.
"""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass

from specfleet_workers.translation.translator import Translator
from specfleet_workers.translation.vocabulary import Tokens

Weights = dict[int, float]  # by the target's token

# A node's likeliest tokens are tried for a merge.
_NUM_TRIED, _MIN_TRIED_CHANCE = 8, 0.005
# A token that the target splits may reach back over so many of the drafter's.
_SPLIT_ROWS = 3
_TINY = 1e-30


@dataclass(frozen=True)
class Row:
    """The drafter's likeliest next tokens, at one node of its own tree."""

    chances: dict[int, float]
    log_total: float  # with this, a chance becomes a logit again

    @classmethod
    def of(cls, tokens: list[int], logits: list[float], log_total: float) -> "Row":
        pairs = zip(tokens, logits, strict=True)
        chances = {token: math.exp(logit - log_total) for token, logit in pairs}
        return cls({token: chance for token, chance in chances.items() if chance > 0}, log_total)


@dataclass(frozen=True)
class _Merge:
    """A next token that would take the place of the last few."""

    token: int
    num_replaced: int
    replacement: int


class Forecast:
    """One round's chances for the target's tokens.

    A path is the target's tokens below the root. Its spelling is the drafter's tokens for the
    context's last word and the path, and so names a row.
    """

    def __init__(self, translator: Translator, word: Tokens, rows: dict[Tokens, Row]) -> None:
        self.rows = rows
        self.weights: dict[Tokens, Weights] = {}  # after merges, so they need not add up to 1
        self._translator = translator
        self._word = word
        self._spellings: dict[Tokens, tuple[Tokens, Tokens]] = {}
        self._unmerged: dict[Tokens, Weights] = {}
        self._merges: dict[Tokens, list[_Merge]] = {}

    def spelling(self, path: Tokens) -> Tokens:
        return self._spell(path)[0]

    def log_total(self, path: Tokens) -> float:
        return self.rows[self.spelling(path)].log_total

    def add(self, paths: list[Tokens]) -> list[Tokens]:
        """Takes in paths that have rows. Gives all whose weights are new, or have changed."""
        for path in paths:
            self._unmerged[path] = weights = self._weigh(self.spelling(path))
            if merges := self._find_merges(self._spell(path)[1], weights):
                self._merges[path] = merges
        before = self.weights
        self.weights = self._merged()
        return [
            path
            for path, weights in self.weights.items()
            if weights is not before.get(path) and weights != before.get(path)
        ]

    def _spell(self, path: Tokens) -> tuple[Tokens, Tokens]:
        """Gives a path's spelling and its last word."""
        if path not in self._spellings:
            whole, word = self._translator.translate((*self._word, *path))
            self._spellings[path] = (*whole, *self._translator.spell(word)), word
        return self._spellings[path]

    def _weigh(self, spelling: Tokens) -> Weights:
        translator = self._translator
        pieces = translator.drafter.pieces
        first = len(spelling)
        while first > max(0, len(spelling) - _SPLIT_ROWS) and (
            pieces[spelling[first - 1]] and spelling[: first - 1] in self.rows
        ):
            first -= 1
        weights: Weights = defaultdict(float)
        reach = 1.0  # of the spelling so far, from `first`
        for index in range(first, len(spelling)):
            chances = self.rows[spelling[:index]].chances
            start = translator.drafter.decode(spelling[index:])
            for token, chance in chances.items():
                if pieces[token].startswith(start) and (
                    (after := translator.token_after(token, start)) is not None
                ):
                    weights[after] += reach * chance
            reach *= chances.get(spelling[index]) or min(chances.values(), default=1.0) / 2
        total = max(_TINY, reach + sum(weights.values()))
        for token, chance in self.rows[spelling].chances.items():
            weights[translator.firsts[token]] += reach * chance
        weights.pop(translator.target.size, None)
        return {token: weight / total for token, weight in weights.items()}

    def _find_merges(self, word: Tokens, weights: Weights) -> list[_Merge]:
        tried = heapq.nlargest(_NUM_TRIED, weights, weights.__getitem__) if word else []
        return [
            _Merge(token, *merge)
            for token in tried
            if weights[token] >= _MIN_TRIED_CHANCE
            and (merge := self._translator.merge(word, token))
        ]

    def _merged(self) -> dict[Tokens, Weights]:
        """Moves each merge's share to where it belongs. Short texts go first, and feed the long."""
        merged = dict(self._unmerged)

        def editable(path: Tokens) -> Weights:
            if merged[path] is self._unmerged[path]:
                merged[path] = dict(merged[path])
            return merged[path]

        decode = self._translator.target.decode
        for path in sorted(self._merges, key=lambda path: len(decode(path))):
            for merge in self._merges[path]:
                weights = editable(path)
                whole = self._total(path, weights)
                moved = weights.pop(merge.token)
                top = len(path) - merge.num_replaced  # above the root, it can no longer be
                for size in range(len(path) - 1, max(0, top) - 1, -1):
                    if path[size] not in merged.get(path[:size], ()):
                        break
                    weights = editable(path[:size])
                    moved = weights[path[size]] * moved / whole
                    whole = self._total(path[:size], weights)
                    weights[path[size]] -= moved
                    if size == top:
                        weights[merge.replacement] = weights.get(merge.replacement, 0.0) + moved
        return merged

    def _total(self, path: Tokens, weights: Weights) -> float:
        """Gives what merges have left of a node's chances, with those that its row left out."""
        return max(_TINY, 1 - sum(self._unmerged[path].values()) + sum(weights.values()))
