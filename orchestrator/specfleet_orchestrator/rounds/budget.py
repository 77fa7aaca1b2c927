"""Sets the prices of a request's rows and draft steps from what they cost now.

Time spent on a guess is time in which the request would have gained tokens at its present
rate. A guess that is expected to gain more raises that rate, and with it the prices, until no
choice can raise it further. When a target is saturated, a row costs a whole token and no guess
is worth one.
"""

from dataclasses import dataclass

from specfleet_common.drafting.costs import CostCurve
from specfleet_common.drafting.limits import TreeLimits

# A row that the pass would not notice still costs the orchestrator a little.
_MIN_PRICE = 0.02
_MAX_PRICE = 0.98
_MAX_STEP_NODES = 16
# Under a fixed budget, likely nodes may take a pass to this many times its nearly free rows.
_STRETCH = 3


class Average:
    """Of recent values. What is believed beforehand counts as `weight` of them."""

    def __init__(self, prior: float, weight: float, decay: float) -> None:
        self._sum, self._weight, self._decay = prior * weight, weight, decay

    @property
    def value(self) -> float:
        return self._sum / self._weight

    def add(self, value: float, weight: float = 1.0) -> None:
        self._sum = self._decay * self._sum + value * weight
        self._weight = self._decay * self._weight + weight


@dataclass(frozen=True)
class Load:
    """A worker as one of its requests finds it."""

    costs: CostCurve
    num_requests: int
    hop_s: float  # to it and back

    def pass_s(self, num_nodes: int = 0, num_extra_rows: int = 0) -> float:
        """Its requests all face the same prices, so they are taken to choose alike."""
        return self.costs(self.num_requests * (1 + num_nodes) + num_extra_rows)

    @property
    def plain_s(self) -> float:
        return self.pass_s() + self.hop_s


class Budget:
    def __init__(self, max_nodes: int) -> None:
        self._max_nodes = max_nodes
        self._speedup = Average(1.5, weight=3, decay=0.9)  # over plain decoding at the same load

    def limits(
        self, target: Load, drafter: Load | None, num_pending: int, max_depth: int
    ) -> TreeLimits:
        """`num_pending` tokens besides the root's get their KV in this pass."""
        return self._limits(self.rate(target), target, drafter, num_pending, max_depth)

    def rate(self, target: Load) -> float:
        """The request's tokens a second. Plain decoding is always to be had."""
        return max(1.0, self._speedup.value) / target.plain_s

    def drafter_saves_s(self, target: Load, drafter: Load, hit_rate: float) -> float:
        """For each token, against plain decoding, if the drafter guesses the best chain."""
        limits = self._limits(1 / target.plain_s, target, drafter, 0, self._max_nodes)
        tokens, time, best = 1.0, 1 + drafter.hop_s / target.plain_s, 1.0
        for depth, price in enumerate(limits.prices, 1):
            tokens, time = tokens + hit_rate**depth, time + price + limits.step_price
            best = min(best, time / tokens)
        return (1 - best) * target.plain_s

    def record(self, target: Load, num_tokens: int, num_rows: int, draft_s: float) -> None:
        """By the modelled time of the pass, which other requests' prompts do not disturb."""
        rounds = (draft_s + target.pass_s(num_rows - 1) + target.hop_s) / target.plain_s
        self._speedup.add(num_tokens / rounds, weight=rounds)

    def _limits(
        self, rate: float, target: Load, drafter: Load | None, num_pending: int, max_depth: int
    ) -> TreeLimits:
        prices: list[float] = []
        before_s = target.pass_s(0, num_pending)
        while max_depth and len(prices) < self._max_nodes:
            after_s = target.pass_s(len(prices) + 1, num_pending)
            if (price := rate * (after_s - before_s)) > _MAX_PRICE:
                break
            prices.append(max(_MIN_PRICE, price))
            before_s = after_s
        if drafter is None:
            return TreeLimits(tuple(prices), max_depth)
        step_rows = drafter.costs.rows_within(2.0, _MAX_STEP_NODES * drafter.num_requests)
        step_nodes = max(1, step_rows // drafter.num_requests)
        return TreeLimits(tuple(prices), max_depth, rate * drafter.pass_s(), step_nodes)


def fixed_limits(tree_rows: int, num_requests: int, max_nodes: int, max_depth: int) -> TreeLimits:
    """Shares a stated number of rows among a target's requests, whatever they cost."""
    cheap = tree_rows // num_requests - 1  # the root takes one
    most = min(max_nodes, _STRETCH * tree_rows // num_requests - 1)
    return TreeLimits.fixed(cheap, most if cheap > 0 and max_depth else 0, max_depth)
