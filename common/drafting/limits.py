"""How large a tree may be, and which nodes are worth their rows."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from common.tree import MAX_NODES

# How likely the target must be to reach a node, for a row that is nearly free and for any other.
CHEAP_REACH = 0.08
COSTLY_REACH = 0.4


@dataclass(frozen=True)
class TreeLimits:
    cheap_nodes: Annotated[int, Field(ge=0)]
    max_nodes: Annotated[int, Field(ge=0, le=MAX_NODES)]
    max_depth: Annotated[int, Field(ge=0)]

    def least_reach(self, size: int) -> float:
        """What the node that brings a tree to `size` needs."""
        if size > self.max_nodes:
            return float("inf")
        return CHEAP_REACH if size <= self.cheap_nodes else COSTLY_REACH
