"""How long a round takes."""

from dataclasses import dataclass

from specfleet.simulate.shape import TreeShape


@dataclass(frozen=True)
class RoundCosts:
    """A cost model: the times of a round's parts, from which any shape's round is priced."""

    step_ms: float
    pass_ms: float  # of plain decoding
    root_ms: float  # a tree's first row; below `pass_ms` only if a tree was measured as faster
    row_ms: float
    network_ms: float  # to one worker and back

    @property
    def plain_ms(self) -> float:
        return self.pass_ms + self.network_ms

    def draft_ms(self, shape: TreeShape) -> float:
        return self.step_ms * shape.depth

    def verify_ms(self, shape: TreeShape) -> float:
        return self.root_ms + self.row_ms * shape.nodes

    def round_ms(self, shape: TreeShape) -> float:
        return self.draft_ms(shape) + self.verify_ms(shape) + 2 * self.network_ms
