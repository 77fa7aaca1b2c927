"""Sets the prices of a request's rows and draft steps from what they cost now.

Time spent on a guess is time in which the request would have gained tokens at its present
rate. A guess that is expected to gain more raises that rate, and with it the prices, until no
choice can raise it further. When a target is saturated, a row costs a whole token and no guess
is worth one.
"""

from specfleet_common.drafting.limits import TreeLimits
from specfleet_orchestrator.routing.load import Average, Load

# A row that the pass would not notice still costs the orchestrator a little.
_MIN_PRICE = 0.02
_MAX_PRICE = 0.98
_MAX_STEP_NODES = 16


class Budget:
    """One request's recent speed-up, and the prices that follow from it."""

    def __init__(self, max_nodes: int) -> None:
        self._max_nodes = max_nodes
        self._speedup = Average(1.5, weight=3, decay=0.9)  # over plain decoding at the same load

    def limits(
        self, target: Load, drafter: Load | None, num_pending: int, max_depth: int
    ) -> TreeLimits:
        """Prices a round in which `num_pending` tokens besides the root get their KV."""
        return self._limits(self.rate(target), target, drafter, num_pending, max_depth)

    def rate(self, target: Load) -> float:
        """Estimates the request's tokens a second, at least those of plain decoding."""
        return max(1.0, self._speedup.value) / target.plain_s

    def drafter_saves_s(self, target: Load, drafter: Load, hit_rate: float) -> float:
        """Estimates the time that a drafter's best chain saves a token, against plain decoding."""
        limits = self._limits(1 / target.plain_s, target, drafter, 0, self._max_nodes)
        tokens = best = 1.0
        time = 1 + drafter.hop_s / target.plain_s  # in plain rounds
        for depth, price in enumerate(limits.prices, 1):
            tokens += hit_rate**depth
            time = time + price + limits.step_price
            best = min(best, time / tokens)
        return (1 - best) * target.plain_s

    def record(self, target: Load, num_tokens: int, num_rows: int, draft_s: float) -> None:
        """Learns from a round. It takes the pass's modelled time, which no prefill disturbs."""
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
