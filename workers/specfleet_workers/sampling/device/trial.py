"""Compares the device's sampler with the portable one, on made-up logits of the model's width."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, cycle, takewhile

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import LogitBias, Sampling
from specfleet_workers.engine.transfer import download, upload
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.device.table import Wish
from specfleet_workers.sampling.logits import Rows, process, score
from specfleet_workers.sampling.verification import Proposal, Verdict, verify

_TOLERANCE = 1e-3  # of a chance, or a log-probability
_NUM_LIKELY = 8


def check_sampler(sampler: DeviceSampler) -> None:
    """Asks for the same verdicts: of all cases at once, and of as many as fill each graph."""
    cases = list(_make_cases(sampler.vocab_size, sampler.device))
    _check_chances(sampler, cases)
    expected = [verify([proposal], logits)[0].get() for proposal, logits in cases]
    sizes = [len(logits) for _, logits in cases]
    for width in (sum(sizes), *sampler.widths):
        count = len(list(takewhile(width.__ge__, accumulate(cycle(sizes)))))
        chosen = [cases[number % len(cases)] for number in range(count)]
        wishes = [Wish(proposal.rows, proposal.sampling) for proposal, _ in chosen]
        sampler.fixed.results.fill_(torch.nan)  # or a graph could pass on those of the one before
        verdicts = sampler.verify(wishes, [logits for _, logits in chosen])
        for finish, right in zip(download(verdicts, sampler.device), cycle(expected)):
            _judge(finish(), right)


def _check_chances(sampler: DeviceSampler, cases: list[tuple[Proposal, Tensor]]) -> None:
    """Wrong noise or truncation may leave a pick as it is, but not its share of the scores."""
    wishes = [Wish(proposal.rows, proposal.sampling) for proposal, _ in cases]
    guesses = download(sampler.guess(wishes, [logits for _, logits in cases]), sampler.device)
    for finish, wish, (_, logits) in zip(guesses, wishes, cases, strict=True):
        chances, tokens = _scores(logits, wish.rows, wish.sampling).softmax(1).max(1)
        rows = zip(finish().values(), tokens.tolist(), chances.tolist(), strict=True)
        for ours, token, chance in rows:
            if not ours or ours[0][0] != token or abs(ours[0][1] - chance) > _TOLERANCE:
                raise ValueError("it scores tokens otherwise than the portable path")


def _scores(logits: Tensor, rows: Rows, sampling: Sampling) -> Tensor:
    """In torch on any device, since the C sampler's guesses leave out a wide vocabulary's tail."""
    return score(process(logits, [rows], sampling), rows.places(sampling.seed), sampling)


def _make_cases(size: int, device: torch.device) -> Iterator[tuple[Proposal, Tensor]]:
    """Gives a lone root, and then trees whose second node is the one that is picked."""
    dice = random.Random(0)
    likely = dice.sample(range(size), min(size, _NUM_LIKELY))
    plain = Sampling(size, seed=1, top_logprobs=2)
    samplings = (
        replace(plain, temperature=1.5, top_p=0.7),
        replace(plain, temperature=2.0, top_k=4, top_p=0.9, min_p=0.01, repetition_penalty=1.3),
        replace(
            plain,
            logit_bias=LogitBias(likely[:1], [1.0]),
            min_tokens=3,
            end_tokens=(likely[-1],),
            presence_penalty=0.5,
            frequency_penalty=0.3,
        ),
    )
    for number, sampling in enumerate(samplings):
        noise = torch.randn(3, size, generator=torch.Generator().manual_seed(number))
        noise[:, likely] += 12
        logits = upload(noise, device)
        rows = Rows(likely[:4], 2, [[]])
        if sampling.greedy:
            mask = dice.getrandbits(size) | sum(1 << token for token in likely[::2])
            rows = replace(rows, masks=[mask], closers=[1 << likely[0]])
        if not number:
            yield Proposal(TokenTree(), rows, sampling), logits[:1]
            continue
        pick = int(_scores(logits[:1], rows, sampling).argmax())
        tokens = [(pick + shift) % size for shift in (1, 0)]
        tree = TokenTree(tokens, [ROOT, ROOT], [0.0, 0.0], [False, False])
        rows = replace(
            rows,
            paths=[[], tokens[:1], tokens[1:]],
            masks=rows.masks and [*rows.masks] * 3,
            closers=[*rows.closers] * 3,
        )
        yield Proposal(tree, rows, sampling), logits


def _judge(verdict: Verdict, right: Verdict) -> None:
    if (verdict.path, verdict.bonus) != (right.path, right.bonus):
        raise ValueError("it picks other tokens than the portable path")
    for ours, theirs in zip(verdict.logprobs, right.logprobs, strict=True):
        is_close = abs(ours.chosen - theirs.chosen) <= _TOLERANCE
        if not is_close or list(dict(ours.top)) != list(dict(theirs.top)):
            raise ValueError("it gives other log-probabilities than the portable path")
