"""Sets the prices of a request's rows and draft steps from what they cost now.

Time spent on a guess is time in which the request would have gained tokens at its present
rate. A guess that is expected to gain more raises that rate, and with it the prices, until no
choice can raise it further. When a target is saturated, a row costs a whole token and no guess
is worth one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from specfleet_common.drafting.limits import TreeLimits
from specfleet_orchestrator.routing.load import Average, Load

# A row that the pass would not notice still costs the orchestrator a little.
_MIN_PRICE = 0.02
_MAX_PRICE = 0.98
_SHARE_OF_LIMIT = 0.8
_MAX_STEP_NODES = 16


@dataclass(frozen=True)
class Guesser:
    """A drafter or a head: what its steps cost, and how often its first guess is right."""

    load: Load
    hit_rate: float
    block: int = 0  # how deep one step guesses, if deeper than one level


class Budget:
    """One request's recent speed-up, and the prices that follow from it."""

    def __init__(self, max_nodes: int) -> None:
        self._max_nodes = max_nodes
        self._speedup = Average(1.5, weight=3, decay=0.9)  # over plain decoding at the same load

    def limits(
        self, target: Load, drafter: Load | None, num_pending: int, max_depth: int
    ) -> TreeLimits:
        """Prices a round in which `num_pending` tokens besides the root get their KV."""
        rate = self.rate(target)
        prices = _prices(rate, target, num_pending, self._max_nodes if max_depth > 0 else 0)
        if drafter is None:
            return TreeLimits(prices, max_depth)
        step_rows = drafter.costs.rows_within(2.0, _MAX_STEP_NODES * drafter.num_requests)
        step_nodes = max(1, step_rows // drafter.num_requests)
        return TreeLimits(prices, max_depth, rate * drafter.pass_s(), step_nodes)

    def long_limits(
        self, target: Load, num_pending: int, max_depth: int, max_nodes: int
    ) -> TreeLimits:
        """Prices as many as `max_nodes` rows, for a long match."""
        rate = self.rate(target)
        prices = _prices(rate, target, num_pending, max_nodes)
        return TreeLimits(prices, max_depth, round_price=rate * target.plain_s)

    def rate(self, target: Load) -> float:
        """Estimates the request's tokens a second, at least those of plain decoding.

        Near the limit of arithmetic, a copied text goes as fast in few passes as in many, and
        noise would choose. So the rate is held a little under that limit, which chooses few.
        """
        row_s = target.pass_s(self._max_nodes + 1) - target.pass_s(self._max_nodes)
        rate = self._speedup.value / target.plain_s
        if rate * row_s > _SHARE_OF_LIMIT:
            rate = _SHARE_OF_LIMIT / row_s
        return max(1 / target.plain_s, rate)

    def saves_s(self, target: Load, guessers: Sequence[Guesser], hit_rate: float) -> float:
        """Estimates the time that their best chain saves a token, against plain decoding.

        `hit_rate` is that of all of them together.
        """
        plain_s = target.plain_s
        steps = [(one.load.pass_s() / plain_s, one.block or 1) for one in guessers]
        tokens = best = 1.0
        time = 1 + sum(one.load.hop_s for one in guessers) / plain_s  # in plain rounds
        for depth, price in enumerate(_prices(1 / plain_s, target, 0, self._max_nodes)):
            tokens += hit_rate ** (depth + 1)
            time += price
            for step_price, block in steps:
                if depth % block == 0:
                    time += step_price
            best = min(best, time / tokens)
        return (1 - best) * plain_s

    def record(self, target: Load, num_tokens: int, num_rows: int, draft_s: float) -> None:
        """Learns from a round. It takes the pass's modelled time, which no prefill disturbs."""
        rounds = (draft_s + target.pass_s(num_rows - 1) + target.hop_s) / target.plain_s
        self._speedup.add(num_tokens / rounds, weight=rounds)


def _prices(rate: float, target: Load, num_pending: int, max_nodes: int) -> tuple[float, ...]:
    prices: list[float] = []
    before_s = target.pass_s(0, num_pending)
    while len(prices) < max_nodes:
        after_s = target.pass_s(len(prices) + 1, num_pending)
        if (price := rate * (after_s - before_s)) > _MAX_PRICE:
            break
        prices.append(max(_MIN_PRICE, price))
        before_s = after_s
    return tuple(prices)
