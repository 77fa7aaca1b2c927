"""Picks a token for every row of a tree, and follows the tree as far as it carries the picks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import Draws, Logprobs, Sampling
from specfleet_workers.engine.transfer import Deferred, download, upload
from specfleet_workers.sampling import rejection
from specfleet_workers.sampling.logits import Rows, process, score, spans
from specfleet_workers.sampling.native import NativeSampler, can_sample_natively

NOT_FINITE = "the model's logits are not finite"


@dataclass(frozen=True)
class Verdict:
    """The outcome for one tree: the accepted nodes, and the token that follows them."""

    path: list[int]
    bonus: int
    logprobs: list[Logprobs]  # of the path's tokens and the bonus, if asked for


@dataclass(frozen=True)
class Proposal:
    """One request's tree, to be verified. Its rows are the root's, then each node's."""

    tree: TokenTree
    rows: Rows
    sampling: Sampling
    draws: Sequence[Draws] = ()


def verify(proposals: Sequence[Proposal], logits: Tensor) -> list[Deferred[Verdict]]:
    """Verifies the trees of requests of one `Sampling.group`, without waiting for the device."""
    sampling = proposals[0].sampling
    requests = [proposal.rows for proposal in proposals]
    if can_sample_natively(logits) and not sampling.rejects:
        parts = zip(proposals, spans(requests), strict=True)
        return [Deferred((), partial(_walk, proposal, logits[span])) for proposal, span in parts]
    processed = process(logits, requests, sampling)
    if sampling.rejects:
        (rows,) = requests  # such a request is a group of its own
        picks = rejection.pick(
            processed, rows, proposals[0].draws, sampling, str(len(rows.context))
        )
    else:
        places = [
            place
            for proposal in proposals
            for place in proposal.rows.places(proposal.sampling.seed)
        ]
        picks = score(processed, places, sampling).argmax(1)
    tensors = [_reached([proposal.tree for proposal in proposals], picks), picks, processed.amax(1)]
    if sampling.top_logprobs is not None:
        logprobs = processed.log_softmax(1)
        top = logprobs.topk(min(sampling.top_logprobs, logprobs.shape[1]))
        tensors += logprobs.gather(1, picks[:, None])[:, 0], top.indices, top.values
    return [Deferred(tensors, _verdict, span) for span in spans(requests)]


def warm_up(vocab_size: int, device: torch.device) -> None:
    """Verifies a made-up tree, so that a GPU loads its kernels before they make a draft late."""
    tree = TokenTree([0], [ROOT], [0.0], [False])
    logits = torch.zeros(2, vocab_size, device=device)
    for top_k in (0, 20):
        sampling = Sampling(vocab_size, 0, 1.0, top_k, 0.9, repetition_penalty=1.1, top_logprobs=3)
        proposal = Proposal(tree, Rows([0], 1, [[], [0]], masks=[1, 1]), sampling)
        download(verify([proposal], logits), device)


def _walk(proposal: Proposal, logits: Tensor) -> Verdict:
    """Samples only the rows that are reached, as a CPU can without waiting for anything."""
    sampler = NativeSampler(logits, proposal.rows, proposal.sampling)
    count = proposal.sampling.top_logprobs
    path: list[int] = []
    logprobs: list[Logprobs] = []
    node = ROOT
    while True:
        row = sampler.process(node + 1)
        if not (best := sampler.top(sampler.score(row, node + 1), 1)):
            raise ValueError(NOT_FINITE)
        token = best[0][0]
        if count is not None:
            top = sampler.top(row, max(count, 1))
            total = sampler.log_total(row, peak=top[0][1])
            others = [(other, logit - total) for other, logit in top[:count]]
            logprobs.append(Logprobs(row.item(token) - total, others))
        if (child := proposal.tree.child(node, token)) is None:
            return Verdict(path, token, logprobs)
        path.append(node := child)


def _reached(trees: list[TokenTree], picks: Tensor) -> Tensor:
    """Finds the rows that are reached: every row above has picked the token that leads there."""
    if not any(trees):
        return picks.new_ones(len(picks), dtype=torch.bool)
    steps: list[list[tuple[int, int]]] = []  # for each row, such rows and tokens
    for tree in trees:
        steps.append([])
        root = len(steps) - 1
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            steps.append([*steps[root + 1 + parent], (root + 1 + parent, token)])
    depth = max(map(len, steps))
    numbers = [n for way in steps for step in way + [(0, -1)] * (depth - len(way)) for n in step]
    rows, tokens = upload(numbers, picks.device).view(len(steps), depth, 2).unbind(2)
    return ((picks[rows] == tokens) | (tokens < 0)).all(1)


def _verdict(
    reached: list[bool], picks: list[int], peaks: list[float], *logprobs: list[Any]
) -> Verdict:
    used = [row for row in range(len(reached)) if reached[row]]  # one path, since siblings differ
    if not all(math.isfinite(peaks[row]) for row in used):
        raise ValueError(NOT_FINITE)
    scores = [_logprobs(*(table[row] for table in logprobs)) for row in used if logprobs]
    return Verdict([row - 1 for row in used[1:]], picks[used[-1]], scores)


def _logprobs(chosen: float, tokens: list[int], values: list[float]) -> Logprobs:
    pairs = zip(tokens, values, strict=True)
    return Logprobs(chosen, [pair for pair in pairs if pair[1] > -torch.inf])
