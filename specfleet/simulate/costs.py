"""How long a round takes."""

from dataclasses import dataclass, replace

from specfleet.simulate.shape import Shape


@dataclass(frozen=True)
class Costs:
    step_ms: float
    pass_ms: float  # of plain decoding
    root_ms: float  # a tree's first row; below `pass_ms` only if a tree was measured as faster
    row_ms: float
    network_ms: float  # to one worker and back

    @property
    def plain_ms(self) -> float:
        return self.pass_ms + self.network_ms

    def draft_ms(self, shape: Shape) -> float:
        return self.step_ms * shape.depth

    def verify_ms(self, shape: Shape) -> float:
        return self.root_ms + self.row_ms * shape.nodes

    def round_ms(self, shape: Shape) -> float:
        return self.draft_ms(shape) + self.verify_ms(shape) + 2 * self.network_ms

    def fitted(self, shape: Shape, draft_ms: float | None, verify_ms: float | None) -> "Costs":
        """Costs that give `shape` its measured times, and so can price other shapes too."""
        costs = self
        if draft_ms is not None:
            costs = replace(costs, step_ms=draft_ms / shape.depth)
        if verify_ms is not None:
            root_ms = min(self.pass_ms, verify_ms)
            costs = replace(costs, root_ms=root_ms, row_ms=(verify_ms - root_ms) / shape.nodes)
        return costs
