"""Learns how often guesses come true."""

from collections import defaultdict, deque
from dataclasses import dataclass

from specfleet_common.drafting.lookup import MATCHES

_NUM_BINS = 10
# What is believed of a guess beforehand counts as this many outcomes.
_PRIOR_WEIGHT = 3.0
_DECAY = 0.995
_RECENT_NODES = 24


@dataclass(frozen=True)
class Guess:
    """A token proposed at one node, with the evidence for it."""

    token: int
    rank: int | None = None  # among the drafter's guesses at a node, if it is one of them
    confidence: float = 0.0  # the drafter's own probability
    match: int = 0  # the length of the lookup match that also gives it
    lookup_only: bool = False  # by lookup, where no drafter was asked


@dataclass
class _Tally:
    """How often one kind of guess has come true of late."""

    hits: float = 0.0
    trials: float = 0.0


class Calibration:
    """Recent hit rates by rank, confidence and lookup match, for one way of sampling.

    Confidence alone misleads both ways: a drafter that shares the target's doubts is right
    far more often than it thinks, and a useless one can be sure of itself.
    """

    def __init__(self) -> None:
        self._tallies: defaultdict[tuple[int, ...], _Tally] = defaultdict(_Tally)
        self._best_chances = deque([0.95, 0.65], maxlen=_RECENT_NODES)

    def expect(self, best_chance: float) -> None:
        """Notes how good a node's best guess turned out to be, before any verdict."""
        self._best_chances.append(best_chance)

    def gain(self, reach: float, price: float) -> float:
        """Estimates the tokens that a draft step at a node adds, less the price of their row."""
        chances = self._best_chances
        return sum(max(0.0, reach * chance - price) for chance in chances) / len(chances)

    def chance(self, guess: Guess) -> float:
        prior = 1 - (1 - guess.confidence) * (1 - MATCHES.get(guess.match, 0.0))
        tally = self._tally(guess)
        return (tally.hits + _PRIOR_WEIGHT * prior) / (tally.trials + _PRIOR_WEIGHT)

    def record(self, guesses: list[Guess], token: int) -> None:
        for guess in guesses:
            tally = self._tally(guess)
            tally.hits = _DECAY * tally.hits + (guess.token == token)
            tally.trials = _DECAY * tally.trials + 1

    def _tally(self, guess: Guess) -> _Tally:
        if guess.rank is None:
            return self._tallies[guess.match, guess.lookup_only]
        # Later ranks have small confidences, so their bins are narrower.
        level = int(guess.confidence * (guess.rank + 1) * _NUM_BINS)
        return self._tallies[guess.rank, level, guess.match > 1]
