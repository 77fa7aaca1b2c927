"""Learns how often each source is right: alone, and when others agree with it or differ."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from specfleet_common.drafting.calibration import Tally
from specfleet_common.drafting.sources import Hint, Source

# Their hints are nodes of a tree, whose chances the worker that grew it has measured.
FROM_TREES: tuple[Source, ...] = ("head", "model")
# Of the sources that are about as sure of a token, the first here gets the credit.
_CREDIT_ORDER: tuple[Source, ...] = ("prediction", "memory", "head", "model", "lookup")
_AS_SURE = 0.8
# Sources often have the same reason to agree, so a second one counts for only this much at first.
_SECOND_VOICE = 0.5
_RIVAL_LEVELS = 3
# However long a copy has gone well, it ends somewhere.
_MAX_CHANCE = 0.997


class Candidate(NamedTuple):
    """A token that some sources propose at one node."""

    token: int
    chance: float
    source: Source  # that gets the credit
    backers: list[Hint]
    evidence: Hashable  # names its tally. None if it has only a tree's word, which stands


class Acceptance:
    """Recent hit rates of the sources' hints, for one way of sampling."""

    def __init__(self) -> None:
        self._alone: defaultdict[tuple[Source, int], Tally] = defaultdict(Tally)
        self._together: defaultdict[Hashable, Tally] = defaultdict(Tally)

    def weigh(self, hints: list[Hint]) -> list[Candidate]:
        """Gives each token that is hinted at one node its chance. They add up to 1 at most."""
        rates = {hint: self._rate(hint) for hint in hints}
        by_token = defaultdict[int, list[Hint]](list)
        for hint in rates:
            by_token[hint.token].append(hint)
        candidates = [self._candidate(backers, rates) for backers in by_token.values()]
        if (total := sum(candidate.chance for candidate in candidates)) <= 1:
            return candidates
        return [one._replace(chance=one.chance / total) for one in candidates]

    def record(self, candidates: list[Candidate], token: int) -> None:
        for candidate in candidates:
            is_hit = candidate.token == token
            if candidate.evidence is not None:
                self._together[candidate.evidence].add(is_hit)
            for hint in candidate.backers:
                if hint.source not in FROM_TREES:
                    self._alone[hint.source, hint.level].add(is_hit)

    def _rate(self, hint: Hint) -> float:
        if hint.source in FROM_TREES:
            return hint.prior
        return _measured(self._alone[hint.source, hint.level], hint.prior)

    def _candidate(self, backers: list[Hint], rates: dict[Hint, float]) -> Candidate:
        sources = {hint.source for hint in backers}
        best, second, *_ = *sorted(map(rates.__getitem__, backers), reverse=True), 0.0
        rival = max((rate for hint, rate in rates.items() if hint.source not in sources), default=0)
        chance = best + (1 - best) * _SECOND_VOICE * second
        rival = min(rival, _MAX_CHANCE)
        chance *= (1 - rival) / (1 - chance * rival)  # they cannot both be right
        rival_level = int(rival * _RIVAL_LEVELS)
        evidence = None
        if len(backers) > 1 or rival_level or backers[0].source not in FROM_TREES:
            evidence = rival_level, *((hint.source, hint.level) for hint in backers)
            chance = _measured(self._together[evidence], chance)
        sure = (hint.source for hint in backers if rates[hint] >= _AS_SURE * best)
        source = min(sure, key=_CREDIT_ORDER.index)
        return Candidate(backers[0].token, chance, source, backers, evidence)


def _measured(tally: Tally, prior: float) -> float:
    return min(_MAX_CHANCE, tally.rate(min(_MAX_CHANCE, prior), least_misses=0.5))
