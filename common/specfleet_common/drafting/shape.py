"""The shape of a tree that a device drafts without the host, which must be fixed beforehand.

A node is named by ranks: (0, 1) is the second guess after the best guess at the root.
"""

import math
from collections.abc import Sequence
from functools import cache

from specfleet_common.drafting.calibration import Calibration
from specfleet_common.drafting.limits import TreeLimits

Ranks = tuple[int, ...]
Shape = tuple[tuple[Ranks, ...], ...]  # the nodes that each step runs, after the root's

MAX_STEPS = 16  # with the root's
MAX_WIDTH = 4
# Where the best guess is wrong, the second and third are taken to be right this often.
_RUNNERS_UP = (0.4, 0.15)
_USUAL_HIT_RATE = 0.7
# Hits come in runs, so a deep level gains more than a product of hit rates says. At the whole
# price, SmolLM2's trees were a level or two too shallow.
_SHARE_OF_PRICE = 0.5


def choose_shape(
    limits: TreeLimits, calibration: Calibration, max_width: int, depth: int = 0, reach: float = 1.0
) -> Shape:
    """Takes steps for as long as one is expected to pay, by the recent guesses.

    The shape grows from the root, or from a node of this `depth` and `reach`.
    """
    width = min(MAX_WIDTH, max_width, limits.step_nodes)
    hit_rate = calibration.gain(1.0, 0.0)
    levels = _levels(width)[: max(0, min(limits.max_depth, limits.max_nodes) - depth - 1)]
    for count, level in enumerate(levels):
        price = limits.least_reach(depth + count + 2)  # of a chain down to the level's guesses
        gain = sum(calibration.gain(reach * _reach(ranks, hit_rate), price) for ranks in level)
        if not gain or gain < _SHARE_OF_PRICE * limits.step_price:
            return levels[:count]
    return levels


def mean_step(num_rows: int, shapes: Sequence[Shape], seconds: float) -> tuple[int, float]:
    """Shares out the rows and time of a pass, and of the shapes behind it, among their steps."""
    num_steps = 1 + max(map(len, shapes), default=0)
    num_rows += sum(len(level) for shape in shapes for level in shape)
    return round(num_rows / num_steps), seconds / num_steps


@cache
def _levels(width: int) -> Shape:
    """Gives each step the likeliest children of the step before. Of equals, the latest to stray."""
    levels: list[tuple[Ranks, ...]] = [((),)]
    while width and len(levels) < MAX_STEPS:
        children = [(*node, rank) for node in levels[-1] for rank in range(1 + len(_RUNNERS_UP))]
        children.sort(key=lambda ranks: (-_reach(ranks, _USUAL_HIT_RATE), ranks))
        levels.append(tuple(children[:width]))
    return tuple(levels[1:])


def _reach(ranks: Ranks, hit_rate: float) -> float:
    chances = [hit_rate, *((1 - hit_rate) * share for share in _RUNNERS_UP)]
    return math.prod(chances[rank] for rank in sorted(ranks))
