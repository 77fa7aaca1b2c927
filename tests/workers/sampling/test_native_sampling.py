"""Sampling in C against torch's forms."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import Sampling
from specfleet_workers.sampling import guessing, verification
from specfleet_workers.sampling.guessing import best_guesses
from specfleet_workers.sampling.logits import Rows, process, score, truncate
from specfleet_workers.sampling.native import NativeSampler
from specfleet_workers.sampling.noise import gumbel
from specfleet_workers.sampling.verification import Proposal, verify
from tests.support import models

pytestmark = pytest.mark.skipif(not models.has_native_kernels(), reason="needs a C compiler")

OPTIONS = {
    "temperature": [0.0, 1e-5, 0.3, 1.0, 2.0],
    "top_k": [0, 0, 1, 7, 150, 2**62],
    "top_p": [1.0, 1.0, 1e-300, 0.53, 0.97],
    "min_p": [0.0, 0.0, 0.05, 1.0],
    "repetition_penalty": [1.0, 1.3],
    "presence_penalty": [0.0, -0.4],
    "frequency_penalty": [0.0, 0.7],
    "logit_bias": [(), ((0, 3.0), (2, -100.0), (10**6, 1.0))],
    "min_tokens": [0, 4],
    "top_logprobs": [None, 0, 5],
}
SEEDS = st.integers(0, 2**32)


def case(seed):
    """Logits with padding, ties and barred tokens, for a chain of the root's best tokens."""
    choose = random.Random(seed)
    width = choose.choice([3, 63, 64, 65, 300, 2001])
    logits = 3 * torch.randn(3, width + 2, generator=torch.Generator().manual_seed(seed))
    if choose.random() < 0.3:
        logits = logits.round()
    if choose.random() < 0.3:
        logits[:, 3 : width - 5] = -torch.inf
    options = {name: choose.choice(values) for name, values in OPTIONS.items()}
    sampling = Sampling(width, seed, end_tokens=(1, 10**6), **options)
    tokens = logits[:2, :width].argmax(1).tolist()
    masks, closers = None, ()
    if choose.random() < 0.5:
        masks = [choose.choice([2, -1, choose.getrandbits(width + 9) | 1]) for _ in range(3)]
        closers = [mask & choose.choice([0, 1, choose.getrandbits(width)]) for mask in masks]
    rows = Rows([0, 2, width + 1, 2, 2, 1], 3, [[], tokens[:1], tokens], masks, closers)
    return logits, Proposal(TokenTree(tokens, [ROOT, 0], [0.0] * 2, [False] * 2), rows, sampling)


def in_torch(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        for module in (guessing, verification):
            patch.setattr(module, "can_sample_natively", lambda logits: False)
        return function(*arguments)[0].get()


@given(SEEDS)
def test_a_row_is_processed_and_truncated_as_in_torch(seed):
    logits, proposal = case(seed)
    rows, sampling = proposal.rows, proposal.sampling
    sampler = NativeSampler(logits, rows, sampling)
    for index, expected in enumerate(process(logits, [rows], sampling)):
        row = torch.from_numpy(sampler.process(index))
        torch.testing.assert_close(row, expected, atol=1e-5 if any(rows.closers) else 0, rtol=0)
        scores = torch.from_numpy(sampler.score(row.numpy(), index, depth=math.inf))
        place = rows.places(sampling.seed)[index]
        torch.testing.assert_close(scores, score(row[None], [place], sampling)[0])


@given(SEEDS)
def test_a_verdict_is_that_of_torch(seed):
    logits, proposal = case(seed)
    verdict = verify([proposal], logits)[0].get()
    expected = in_torch(verify, [proposal], logits)
    assert (verdict.path, verdict.bonus) == (expected.path, expected.bonus)
    for ours, theirs in zip(verdict.logprobs, expected.logprobs, strict=True):
        assert ours.chosen == pytest.approx(theirs.chosen, abs=2e-5)
        assert [v for _, v in ours.top] == pytest.approx([v for _, v in theirs.top], abs=2e-5)


@given(SEEDS)
def test_guesses_have_the_chances_of_a_softmax_of_the_scores(seed):
    logits, proposal = case(seed)
    rows, sampling = proposal.rows, proposal.sampling
    places = rows.places(sampling.seed)
    chances = score(process(logits, [rows], sampling), places, sampling).softmax(1)
    arguments = [logits], [rows], [sampling], 3
    for ranked in (best_guesses(*arguments)[0].get(), in_torch(best_guesses, *arguments)):
        for guesses, row in zip(ranked, chances, strict=True):
            told = [chance for _, chance in guesses] + [0] * (3 - len(guesses))
            assert told == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
            assert all(0 < p == pytest.approx(row[t].item(), abs=1e-3) for t, p in guesses)


def test_the_noise_has_the_bits_that_it_has_in_torch():
    width = 200_000
    sampling = Sampling(width, seed=-5, temperature=1.0)
    sampler = NativeSampler(torch.zeros(1, width), Rows([0] * 10, 1, [[]]), sampling)
    noise = torch.from_numpy(sampler.score(sampler.process(0), 0, depth=math.inf))
    assert torch.equal(noise, gumbel([(-5, 9)], width, torch.device("cpu"))[0])


def test_no_winner_is_skipped_for_the_bound_on_its_noise():
    logits, count = torch.randn(1, 3000, generator=torch.Generator().manual_seed(0)), 300
    rows = Rows([0], 1, [[0] * length for length in range(count)])
    sampling = Sampling(3000, seed=3, temperature=1.7)
    sampler = NativeSampler(logits.expand(count, -1), rows, sampling)
    picks = [sampler.top(sampler.score(sampler.process(n), n), 1)[0][0] for n in range(count)]
    assert picks == score(logits, rows.places(3), sampling).argmax(1).tolist()


def test_a_nucleus_of_most_of_a_large_vocabulary_is_that_of_float64():
    logits = torch.randn(1, 151_936, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(151_936, temperature=1.5, top_p=0.95)
    sampler = NativeSampler(logits, Rows([0], 1, [[]]), sampling)
    kept = torch.from_numpy(sampler.score(sampler.process(0), 0, depth=math.inf)).isfinite()
    assert torch.equal(kept, truncate(logits.double(), sampling)[0].isfinite())


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("token", [0, 70, 129])
def test_a_logit_that_is_no_number_fails_the_row_unless_it_is_masked(temperature, value, token):
    logits = torch.zeros(1, 130).index_fill(1, torch.tensor(token), value)
    sampling = Sampling(130, temperature=temperature, top_p=0.9)
    rows = Rows([0], 1, [[]])
    assert best_guesses([logits], [rows], [sampling], 3)[0].get() == [[]]
    with pytest.raises(ValueError, match="not finite"):
        verify([Proposal(TokenTree(), rows, sampling)], logits)[0].get()
    masked = Rows([0], 1, [[]], masks=[1 << 9])
    assert verify([Proposal(TokenTree(), masked, sampling)], logits)[0].get().bonus == 9
