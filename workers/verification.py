"""The `match` rule: follow the tree for as long as it carries the target's own samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.sampling import Sampling
from common.tree import ROOT, TokenTree
from workers.sampling import score


@dataclass(frozen=True)
class Verdict:
    path: list[int]
    bonus: int


def verify(tree: TokenTree, logits: Tensor, position: int, sampling: Sampling) -> Verdict:
    """`logits` has the root's row, then each node's. The root's is for output `position`."""
    positions = [position + tree.depth(node) for node in range(ROOT, len(tree))]
    best, picks = score(logits, positions, sampling).max(1)

    def on_device(values: object, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=logits.device)

    missed = picks[on_device(tree.parents) + 1] != on_device(tree.tokens)
    ancestry = on_device(tree.ancestry(), torch.bool).view(len(tree), len(tree))
    reached = torch.cat([on_device([True], torch.bool), ~(ancestry & missed).any(1)])
    # Siblings differ, so the reached rows are one path, and the last of them is its end.
    end = (reached * torch.arange(len(reached), device=logits.device)).amax(0, keepdim=True)
    sound = (best.isfinite() | ~reached).all(0, keepdim=True)

    end_row, bonus, is_sound = torch.cat([end, picks[end], sound]).tolist()  # the one transfer
    if not is_sound:
        raise ValueError("the model's logits leave no token with a finite score")
    return Verdict(tree.path(end_row - 1), bonus)
