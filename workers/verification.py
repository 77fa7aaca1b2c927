"""Picks a token for every row of a tree, and follows the tree as far as it carries the picks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from common.sampling import Draws, Logprobs, Sampling
from common.tree import TokenTree
from workers import rejection
from workers.engine.transfer import Later, upload
from workers.sampling import Rows, process, score


@dataclass(frozen=True)
class Verdict:
    path: list[int]
    bonus: int
    logprobs: list[Logprobs]  # of the path's tokens and the bonus, if asked for


def verify(
    tree: TokenTree, logits: Tensor, rows: Rows, sampling: Sampling, draws: Sequence[Draws] = ()
) -> Later[Verdict]:
    """`logits` and `rows` have the root's row, then each node's."""
    processed = process(logits, rows, sampling)
    if sampling.rejects:
        picks = rejection.pick(processed, rows, list(draws), sampling, str(len(rows.context)))
    else:
        picks = score(processed, rows.positions, sampling).argmax(1)
    tensors = [_last_reached(tree, picks), picks, processed.amax(1)]
    if sampling.top_logprobs is not None:
        logprobs = processed.log_softmax(1)
        top = logprobs.topk(min(sampling.top_logprobs, logprobs.shape[1]))
        tensors += logprobs.gather(1, picks[:, None])[:, 0], top.indices, top.values

    def finish(end: Tensor, picks: Tensor, peaks: Tensor, *logprobs: Tensor) -> Verdict:
        path = tree.path(int(end) - 1)
        used = [0, *(node + 1 for node in path)]
        if not peaks[used].isfinite().all():
            raise ValueError("the model's logits are not finite")
        by_row = zip(*(table[used].tolist() for table in logprobs), strict=True)
        return Verdict(path, int(picks[used[-1]]), [_logprobs(*row) for row in by_row])

    return Later(tensors, finish)


def _last_reached(tree: TokenTree, picks: Tensor) -> Tensor:
    """The deepest row whose path has every token picked. Siblings differ, so there is one."""
    if not tree:
        return picks.new_zeros(())
    # For each row, what each row above it has to pick, or -1; and last, how many those are.
    wanted = [[-1] * len(picks) + [0]]
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        wanted.append(own := wanted[parent + 1].copy())
        own[parent + 1], own[-1] = token, own[-1] + 1
    table = upload(wanted, picks.device)
    hits = (table[:, :-1] == picks).sum(1)
    return (hits * (hits == table[:, -1])).argmax()


def _logprobs(chosen: float, tokens: list[int], values: list[float]) -> Logprobs:
    pairs = zip(tokens, values, strict=True)
    return Logprobs(chosen, [pair for pair in pairs if pair[1] > -torch.inf])
