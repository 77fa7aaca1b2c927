"""Compares what speculation generates with the target's exact probabilities."""

import math
from collections import Counter
from itertools import pairwise, product

import torch
from torch import Tensor

from specfleet.simulate.options import Rule
from specfleet.simulate.pair import ModelPair
from specfleet.simulate.results import Exactness, Outcome
from specfleet.simulate.rounds import RoundStart, run_rounds

# A drafter this far from the target makes any leak from it visible.
_PAIR = ModelPair.rotating(target=(0.5, 0.3, 0.2), draft=(0.1, 0.2, 0.7))
# Three tokens from this tree take in siblings, refusals, a leaf's bonus and later rounds.
_WIDTHS = (2, 1)
_LENGTH = 3
_PROMPT = 0


def check_exactness(rule: Rule, num_samples: int, seed: int) -> Exactness:
    counts = Counter(_generate(rule, num_samples, seed))
    outcomes = [
        Outcome(
            tokens,
            exact=_probability(_PAIR.target, tokens),
            draft=_probability(_PAIR.draft, tokens),
            observed=counts[tokens] / num_samples,
        )
        for tokens in product(range(len(_PAIR.target)), repeat=_LENGTH)
    ]
    outcomes.sort(key=lambda outcome: -round(outcome.exact, 12))
    chi_square = num_samples * sum((o.observed - o.exact) ** 2 / o.exact for o in outcomes)
    # The mean absolute error of a frequency, taken as normal.
    noise = [math.sqrt(2 * o.exact * (1 - o.exact) / (math.pi * num_samples)) for o in outcomes]
    return Exactness(
        verification=rule,
        samples=num_samples,
        total_variation=sum(abs(o.observed - o.exact) for o in outcomes) / 2,
        noise_total_variation=sum(noise) / 2,
        draft_total_variation=sum(abs(o.draft - o.exact) for o in outcomes) / 2,
        chi_square=chi_square,
        degrees_of_freedom=len(outcomes) - 1,
        p_value=chi_square_tail(chi_square, len(outcomes) - 1),
        outcomes=outcomes,
    )


def chi_square_tail(statistic: float, degrees_of_freedom: int) -> float:
    halves = torch.tensor([degrees_of_freedom, statistic], dtype=torch.float64) / 2
    return float(torch.special.gammaincc(halves[0], halves[1]))


def _generate(rule: Rule, num_samples: int, seed: int) -> list[tuple[int, ...]]:
    outputs: list[list[int]] = [[] for _ in range(num_samples)]
    stride = _LENGTH + len(_WIDTHS)  # so that no two samples share a position's noise
    while short := [index for index, output in enumerate(outputs) if len(output) < _LENGTH]:
        starts = [
            RoundStart(index * stride + len(outputs[index]), [_PROMPT, *outputs[index]][-1])
            for index in short
        ]
        rounds = run_rounds(_PAIR, _WIDTHS, starts, rule, seed)
        for index, tokens in zip(short, rounds, strict=True):
            outputs[index] += tokens
    return [tuple(output[:_LENGTH]) for output in outputs]


def _probability(model: Tensor, tokens: tuple[int, ...]) -> float:
    return math.prod(float(model[step]) for step in pairwise((_PROMPT, *tokens)))
