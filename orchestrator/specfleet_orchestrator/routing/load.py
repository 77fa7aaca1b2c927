"""Estimates of what a worker's time costs a request."""

from dataclasses import dataclass

from specfleet_common.drafting.costs import CostCurve


class Average:
    """A moving average. What is believed beforehand counts as `weight` values."""

    def __init__(self, prior: float, weight: float, decay: float) -> None:
        self._sum = prior * weight
        self._weight = weight
        self._decay = decay

    @property
    def value(self) -> float:
        return self._sum / self._weight

    def add(self, value: float, weight: float = 1.0) -> None:
        self._sum = self._decay * self._sum + value * weight
        self._weight = self._decay * self._weight + weight


@dataclass(frozen=True)
class Load:
    """What a round on one worker costs: its cost curve, its requests, and the trip to it."""

    costs: CostCurve
    num_requests: int
    hop_s: float  # to it and back

    def pass_s(self, num_nodes: int = 0, num_extra_rows: int = 0) -> float:
        """Estimates a pass. Its requests all face the same prices, so are taken to choose alike."""
        return self.costs(self.num_requests * (1 + num_nodes) + num_extra_rows)

    @property
    def plain_s(self) -> float:
        return self.pass_s() + self.hop_s
