"""Learns how often guesses come true."""

from collections import defaultdict, deque
from dataclasses import dataclass

from specfleet_common.drafting.lookup import LONG_MATCH, MATCHES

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
class Tally:
    """How often one kind of guess has come true of late."""

    hits: float = 0.0
    trials: float = 0.0

    def add(self, is_hit: bool) -> None:
        self.hits = _DECAY * self.hits + is_hit
        self.trials = _DECAY * self.trials + 1

    def rate(self, prior: float, least_misses: float = 0.0) -> float:
        """Estimates the hit rate. The prior weighs enough to hold `least_misses`.

        A few hits say little about a rate near 1, on which a long chain's length depends.
        """
        weight = max(_PRIOR_WEIGHT, least_misses and least_misses / (1 - prior))
        return (self.hits + weight * prior) / (self.trials + weight)


class Calibration:
    """Recent hit rates by rank, confidence and lookup match, for one way of sampling.

    Confidence alone misleads both ways: a drafter that shares the target's doubts is right
    far more often than it thinks, and a useless one can be sure of itself.
    """

    def __init__(self) -> None:
        self._tallies: defaultdict[tuple[int, ...], Tally] = defaultdict(Tally)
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
        return self._tally(guess).rate(prior)

    def record(self, guesses: list[Guess], token: int) -> None:
        for guess in guesses:
            self._tally(guess).add(guess.token == token)

    def _tally(self, guess: Guess) -> Tally:
        if guess.rank is None:
            return self._tallies[guess.match, guess.lookup_only]
        # Later ranks have small confidences, so their bins are narrower.
        level = int(guess.confidence * (guess.rank + 1) * _NUM_BINS)
        return self._tallies[guess.rank, level, guess.match > 1, guess.match >= LONG_MATCH]
