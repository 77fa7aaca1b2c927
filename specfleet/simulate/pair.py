"""Synthetic draft and target models."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet.simulate.options import Rule
from specfleet.simulate.shape import MAX_WIDTH, invert


@dataclass(frozen=True)
class ModelPair:
    """A target and a drafter, each a table of probabilities by [previous token, next token]."""

    target: Tensor
    draft: Tensor

    @classmethod
    def rotating(cls, target: Sequence[float], draft: Sequence[float]) -> "ModelPair":
        """Makes a pair whose distributions turn with the token, so acceptance stays the same."""

        def rotations(probabilities: Sequence[float]) -> Tensor:
            row = torch.tensor(probabilities, dtype=torch.float64)
            return torch.stack([row.roll(token) for token in range(len(row))])

        return cls(rotations(target), rotations(draft))


def pair_with_acceptance(acceptance: float, rule: Rule) -> ModelPair:
    """Makes a pair whose first candidate is accepted with the chance `acceptance` under `rule`.

    Tokens are shared, the drafter's alone, or the target's alone. A sibling can make up for a guess
    of the second kind but never for a sample of the third, so width has diminishing returns.
    """
    miss = 1 - acceptance
    waste = miss if rule == "rejection" else invert(_match_miss, miss)

    def spread(*masses: float) -> list[float]:
        return [mass / MAX_WIDTH for mass in masses for _ in range(MAX_WIDTH)]

    return ModelPair.rotating(spread(1 - waste / 2, 0, waste / 2), spread(1 - waste, waste, 0))


def _match_miss(waste: float) -> float:
    """Returns the chance that, under one noise, a private token beats the best shared one."""
    return 1 - 1 / (1 + waste / (1 - waste) + waste / (2 - waste))
