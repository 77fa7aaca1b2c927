"""Picks a token for every row of a tree, and follows the tree as far as it carries the picks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from common.sampling import Draws, Logprobs, Sampling
from common.tree import TokenTree
from workers import rejection
from workers.sampling import Rows, process, score


@dataclass(frozen=True)
class Verdict:
    path: list[int]
    bonus: int
    logprobs: list[Logprobs]  # of the path's tokens and the bonus, if asked for


def verify(
    tree: TokenTree, logits: Tensor, rows: Rows, sampling: Sampling, draws: Sequence[Draws] = ()
) -> Verdict:
    """`logits` and `rows` have the root's row, then each node's."""
    processed = process(logits, rows, sampling)
    if sampling.rejects:
        picks = rejection.pick(processed, rows, list(draws), sampling, str(len(rows.context)))
    else:
        picks = score(processed, rows.positions, sampling).argmax(1)

    def on_device(values: object, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=logits.device)

    missed = picks[on_device(tree.parents) + 1] != on_device(tree.tokens)
    ancestry = on_device(tree.ancestry(), torch.bool).view(len(tree), len(tree))
    reached = torch.cat([on_device([True], torch.bool), ~(ancestry & missed).any(1)])
    # Siblings differ, so the reached rows are one path, and the last of them is its end.
    end = (reached * torch.arange(len(reached), device=logits.device)).amax(0, keepdim=True)
    sound = (processed.amax(1).isfinite() | ~reached).all(0, keepdim=True)

    end_row, bonus, is_sound = torch.cat([end, picks[end], sound]).tolist()  # the one transfer
    if not is_sound:
        raise ValueError("the model's logits are not finite")
    path = tree.path(end_row - 1)
    if sampling.top_logprobs is None:
        return Verdict(path, bonus, [])
    used = [0, *(node + 1 for node in path)]
    return Verdict(path, bonus, _logprobs(processed[used], picks[used], sampling.top_logprobs))


def _logprobs(processed: Tensor, picks: Tensor, count: int) -> list[Logprobs]:
    logprobs = processed.log_softmax(1)
    top = logprobs.topk(min(count, logprobs.shape[1]))
    chosen = logprobs.gather(1, picks[:, None])[:, 0].tolist()
    return [
        Logprobs(own, [pair for pair in zip(tokens, values, strict=True) if pair[1] > -torch.inf])
        for own, tokens, values in zip(
            chosen, top.indices.tolist(), top.values.tolist(), strict=True
        )
    ]
