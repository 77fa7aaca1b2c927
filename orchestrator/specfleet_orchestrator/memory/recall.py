"""Turns an index's counts into one request's guesses."""

from bisect import bisect
from collections.abc import Callable, Sequence

from specfleet_common.drafting.sources import Hint
from specfleet_orchestrator.memory.index import LONGEST, NgramIndex

# By a match's length: the chance that the text goes on in a new way counts as this many sightings.
_NOVELTY = {1: 4.0, 2: 2.0, 3: 1.0, 4: 0.6, 8: 0.3, 16: 0.15}
# The chances at which a hint's level rises. Only a long or frequent match gets to the last ones.
_LEVELS = (0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
_MIN_CHANCE = 0.08
_MAX_CHANCE = 0.98
_MAX_HINTS = 3
_PASSES_A_HIT = 16
_GOOD_CHANCE = 0.4


class Recall:
    """One request's `Hinter` on its scope's index. It says nothing until it is opened."""

    def __init__(self, index: NgramIndex, scope: object = None) -> None:
        self.is_open = False
        self._scope = scope  # which so lives on, and takes the answers that end meanwhile
        self._index = index
        self._recent: Sequence[int] = ()

    @property
    def can_guess(self) -> bool:
        return self.is_open and bool(self._index)

    def is_worth_asking(self, context: Sequence[int], num_passes: int, num_hits: int) -> bool:
        """Whether to take part in a round. After many with few hits, that takes a good match."""
        if not self.can_guess:
            return False
        if num_passes < _PASSES_A_HIT * (num_hits + 1):
            return True
        self.follow(context)
        return any(hint.prior >= _GOOD_CHANCE for hint in self.hints((), lambda _: True))

    def follow(self, context: Sequence[int]) -> None:
        self._recent = context[-LONGEST:]

    def hints(self, path: Sequence[int], allows: Callable[[int], bool]) -> list[Hint]:
        if not self.is_open:
            return []
        # The longest match that has a guess decides.
        for length, followers in self._index.matches((*self._recent, *path[-LONGEST:])):
            total = sum(followers.values()) + _NOVELTY[length]
            hints = [
                Hint(token, "memory", bisect(_LEVELS, chance), min(chance, _MAX_CHANCE))
                for token in sorted(followers, key=followers.__getitem__)[::-1]  # or else newest
                if (chance := followers[token] / total) >= _MIN_CHANCE and allows(token)
            ]
            if hints:
                return hints[:_MAX_HINTS]
        return []
