"""What a tree's rows and a drafter's steps cost, counted in tokens."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from specfleet_common.settings import MAX_TREE_NODES

# The prices of a fixed budget, for a row that is nearly free and for any other.
CHEAP = 0.08
COSTLY = 0.4


@dataclass(frozen=True)
class TreeLimits:
    """The prices and bounds of one round's tree.

    A price is the tokens that the request would otherwise gain in the same time. So a node is worth
    its row if its reach, the chance that the target gets to it, beats the row's price.
    """

    prices: Annotated[tuple[float, ...], Field(max_length=MAX_TREE_NODES)]  # of each node in turn
    max_depth: Annotated[int, Field(ge=0)]
    step_price: float = 2 * CHEAP
    step_nodes: Annotated[int, Field(ge=1)] = 4  # so many rows of a draft step cost another step
    round_price: float | None = None  # of a round with no tree, where a long match needs it

    @classmethod
    def fixed(cls, cheap_nodes: int, max_nodes: int, max_depth: int) -> "TreeLimits":
        return cls(tuple(CHEAP if n < cheap_nodes else COSTLY for n in range(max_nodes)), max_depth)

    @property
    def max_nodes(self) -> int:
        return len(self.prices)

    def least_reach(self, size: int) -> float:
        """Gives the reach needed by the node that brings a tree to `size`."""
        return self.prices[size - 1] if size <= len(self.prices) else float("inf")

    def worth_a_row(self, reach: dict[int, float], taken: Sequence[int] = ()) -> list[int]:
        """Gives `taken`, then the likeliest other nodes, for as long as they earn their price."""
        best = list(taken)
        for node in sorted(reach.keys() - best, key=lambda node: (-reach[node], node)):
            price = self.least_reach(len(best) + 1)
            # A cheap row is never left empty.
            if reach[node] < price and (best or price > CHEAP):
                break
            best.append(node)
        return best
