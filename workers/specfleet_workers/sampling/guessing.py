"""A drafter's guesses at the target's sample: its own best scores, with the target's noise."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from specfleet_common.drafting.calibration import Guess
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling
from specfleet_workers.engine.transfer import Deferred
from specfleet_workers.sampling.logits import Rows, process, score, spans, stacked
from specfleet_workers.sampling.native import NativeSampler, can_sample_natively

Ranked = list[list[tuple[int, float]]]  # for each row, its best tokens and their chances

MAX_CHILDREN = 3
# A sampled token whose score is this far below the best may count as having no chance.
_DEPTH = 12.0


def best_guesses(
    logits: Sequence[Tensor], requests: Sequence[Rows], samplings: Sequence[Sampling], count: int
) -> list[Deferred[Ranked]]:
    """Gives up to `count` tokens a row, best first, for requests of one `Sampling.group`."""
    if can_sample_natively(logits[0]):
        parts = zip(logits, requests, samplings, strict=True)
        return [Deferred((), _guess_natively(*part, count).copy) for part in parts]
    pairs = zip(requests, samplings, strict=True)
    places = [place for rows, sampling in pairs for place in rows.places(sampling.seed)]
    processed = process(stacked(logits, requests), requests, samplings[0])
    chances = score(processed, places, samplings[0]).softmax(1)
    top = chances.topk(min(count, chances.shape[1]))
    return [Deferred((top.indices, top.values), _paired, span) for span in spans(requests)]


def as_guesses(pairs: list[tuple[int, float]]) -> list[Guess]:
    """Makes guesses of one row's best tokens and their chances."""
    return [
        Guess(token, rank, confidence)
        for rank, (token, confidence) in enumerate(pairs)
        if confidence > 0  # neither barred nor NaN
    ]


def without_draws(setup: RequestSetup) -> RequestSetup:
    """For a source that draws nothing. `rejection` shares no noise, so it guesses the likeliest."""
    if not setup.sampling.rejects:
        return setup
    return replace(setup, sampling=replace(setup.sampling, temperature=0.0))


def _guess_natively(logits: Tensor, rows: Rows, sampling: Sampling, count: int) -> Ranked:
    sampler = NativeSampler(logits, rows, sampling)
    ranked = []
    for index in range(len(rows.paths)):
        scores = sampler.score(sampler.process(index), index, _DEPTH)
        top = sampler.top(scores, count)
        total = sampler.log_total(scores, top[0][1]) if top else 0
        ranked.append([(token, math.exp(value - total)) for token, value in top])
    return ranked


def _paired(tokens: list[list[int]], chances: list[list[float]]) -> Ranked:
    rows = (zip(*row, strict=True) for row in zip(tokens, chances, strict=True))
    return [[pair for pair in row if pair[1] > 0] for row in rows]  # neither barred nor NaN
