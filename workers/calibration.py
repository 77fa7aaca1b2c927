"""Learns how often the drafter's guesses come true."""

from collections import defaultdict
from dataclasses import dataclass

_NUM_BINS = 10
# The drafter's own confidence counts as this many outcomes.
_PRIOR_WEIGHT = 3.0
_DECAY = 0.995


@dataclass(frozen=True)
class Guess:
    token: int
    rank: int  # among its siblings
    confidence: float  # the drafter's own probability
    greedy: bool


@dataclass
class _Tally:
    hits: float = 0.0
    trials: float = 0.0


class Calibration:
    """Recent hit rates by rank and confidence.

    Confidence alone misleads both ways: a drafter that shares the target's doubts is right
    far more often than it thinks, and a useless one can be sure of itself.
    """

    def __init__(self) -> None:
        self._tallies: defaultdict[tuple[bool, int, int], _Tally] = defaultdict(_Tally)

    def chance(self, guess: Guess) -> float:
        tally = self._tally(guess)
        return (tally.hits + _PRIOR_WEIGHT * guess.confidence) / (tally.trials + _PRIOR_WEIGHT)

    def record(self, guesses: list[Guess], token: int) -> None:
        for guess in guesses:
            tally = self._tally(guess)
            tally.hits = _DECAY * tally.hits + (guess.token == token)
            tally.trials = _DECAY * tally.trials + 1

    def _tally(self, guess: Guess) -> _Tally:
        # Later ranks have small confidences, so their bins are narrower.
        return self._tallies[
            guess.greedy, guess.rank, int(guess.confidence * (guess.rank + 1) * _NUM_BINS)
        ]
