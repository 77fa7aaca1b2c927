"""The shape of a round's tree, and the closed form for chains."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

MAX_DEPTH = 64
MAX_WIDTH = 8


@dataclass(frozen=True)
class TreeShape:
    """The widths of a tree's levels, and its mean depth and size."""

    widths: tuple[int, ...]  # the children of each node, level by level
    depth: float  # a mean: at 2.25, a quarter of the rounds have the third level
    nodes: float  # what the target pays for

    @classmethod
    def chain(cls, depth: float, nodes: float | None = None) -> "TreeShape":
        return cls((1,) * math.ceil(depth), depth, depth if nodes is None else nodes)

    @classmethod
    def tree(cls, widths: tuple[int, ...]) -> "TreeShape":
        return cls(widths, len(widths), sum(accumulate(widths, mul)))

    @property
    def is_chain(self) -> bool:
        return max(self.widths) == 1

    @property
    def name(self) -> str:
        return f"chain {self.depth:g}" if self.is_chain else ",".join(map(str, self.widths))


def chain_tokens(acceptance: float, depth: float) -> float:
    """Returns tokens a pass: the bonus, and each level's chance of being there and accepted."""
    levels = range(math.ceil(depth))
    return 1 + sum(min(1, depth - level) * acceptance ** (level + 1) for level in levels)


def fit_acceptance(accepted: float, depth: float) -> float:
    """Finds the acceptance at which a chain of `depth` has `accepted` nodes accepted a pass."""
    return invert(lambda acceptance: chain_tokens(acceptance, depth) - 1, accepted)


def invert(rising: Callable[[float], float], value: float) -> float:
    """Finds where in (0, 1) a rising function reaches `value`, never calling it at either end."""
    low, high = 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) < value else (low, middle)
    return (low + high) / 2
