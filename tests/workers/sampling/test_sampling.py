"""Noise, sampling and the `match` rule."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import Sampling
from specfleet_workers.sampling.logits import Rows, process, score, truncate
from specfleet_workers.sampling.noise import gumbel, noise_key
from specfleet_workers.sampling.verification import Proposal, verify

CPU = torch.device("cpu")


def random_logits(rows, width, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def rows_of(tree, context=(0,)):
    return Rows(context, 1, [tree.path_tokens(node) for node in range(ROOT, len(tree))])


def warped(logits, temperature, top_k, top_p):
    logits = TemperatureLogitsWarper(temperature)(None, logits)
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    return TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits


def test_noise_depends_only_on_seed_position_and_token():
    noise = gumbel([(7, 3), (7, 4), (7, 3)], 100, CPU)
    assert torch.equal(noise[0], noise[2])
    assert torch.equal(noise[1, :50], gumbel([(7, 4)], 50, CPU)[0])
    assert not torch.isclose(noise[0], noise[1]).any()
    assert not torch.isclose(noise[0], gumbel([(8, 3)], 100, CPU)[0]).any()


def test_noise_equals_splitmix_in_unbounded_integers():
    def expected(token):
        x = (noise_key(-5, 9) + token * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return (((x ^ x >> 31) >> 12) + 0.5) / 2**52

    uniform = torch.tensor([expected(token) for token in range(500)], dtype=torch.float64)
    assert torch.equal(gumbel([(-5, 9)], 500, CPU)[0], (-(-uniform.log()).log()).float())


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.5, 0, 1.0), (1.5, 5, 1.0), (0.8, 6, 0.8)]
)
def test_samples_follow_the_distribution_that_transformers_would_draw_from(
    temperature, top_k, top_p
):
    logits, count = random_logits(1, 8), 20_000
    sampling = Sampling(8, seed=1, temperature=temperature, top_k=top_k, top_p=top_p)
    picks = score(logits.expand(count, 8), [(1, n) for n in range(count)], sampling).argmax(1)
    observed = picks.bincount(minlength=8)
    expected = warped(logits, temperature, top_k, top_p).softmax(1)[0] * count
    assert (expected > 0).sum() > 1
    assert not observed[expected == 0].any()
    chi_square = ((observed - expected) ** 2 / expected)[expected > 0].sum()
    assert chi_square < 24.3  # passed 999 times in 1,000 with 7 degrees of freedom


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(0, 0.1), (0, 0.95), (40, 0.5), (5000, 1.0), (1, 1.0)]
)
def test_the_same_tokens_are_kept_as_in_transformers(top_k, top_p):
    logits = random_logits(4, 2000)
    scores = score(logits, [(0, 0)] * 4, Sampling(2000, temperature=0.9, top_k=top_k, top_p=top_p))
    assert torch.equal(scores.isfinite(), warped(logits, 0.9, top_k, top_p).isfinite())


@pytest.mark.parametrize("options", [{"temperature": 1e-300}, {"temperature": 1, "top_p": 1e-300}])
def test_extreme_options_give_the_top_token(options):
    logits = random_logits(4, 50)
    scores = score(logits, [(0, n) for n in range(4)], Sampling(50, **options))
    assert torch.equal(scores.argmax(1), logits.argmax(1))


def test_min_p_comes_after_temperature_and_before_top_p():
    logits = random_logits(4, 200)
    expected = MinPLogitsWarper(0.05)(None, TemperatureLogitsWarper(0.6)(None, logits))
    expected = TopPLogitsWarper(0.7)(None, expected)
    kept = truncate(logits, Sampling(200, temperature=0.6, min_p=0.05, top_p=0.7))
    assert torch.equal(kept.isfinite(), expected.isfinite())


@pytest.mark.parametrize("sign", [1, -1])
def test_each_row_is_penalised_by_its_own_ancestors_after_the_bias(sign):
    prompt, output, paths = [1, 1, 2], [3, 3], [[], [3], [4], [4, 1], [4, 4]]
    logits, repetition = random_logits(5, 6), 1.5**sign
    options = {"presence_penalty": 0.3 * sign, "frequency_penalty": 0.7 * sign}
    sampling = Sampling(6, repetition_penalty=repetition, logit_bias=((3, -5.0),), **options)
    processed = process(logits, [Rows(prompt + output, 3, paths)], sampling)
    for row, path in enumerate(paths):
        expected = logits[row : row + 1].clone()
        expected[0, 3] -= 5
        seen = torch.tensor([prompt + output + path])
        expected = RepetitionPenaltyLogitsProcessor(repetition)(seen, expected)[0]
        for token in set(output + path):
            expected[token] -= sign * (0.3 + 0.7 * (output + path).count(token))
        torch.testing.assert_close(processed[row], expected)


def test_a_closing_bracket_gains_nothing_from_what_the_mask_removes():
    logits = torch.tensor([[0.9, 0.06, 0.03, 0.01]] * 2).log()  # a newline, `]` and two items
    rows = Rows([0], 1, [[], []], masks=[0b1110] * 2, closers=[0b0010, 0])
    expected = torch.tensor([[0, 0.06, 0.705, 0.235], [0, 0.6, 0.3, 0.1]])
    torch.testing.assert_close(process(logits, [rows], Sampling(4)).softmax(1), expected)


def test_a_mask_that_allows_only_the_end_overrides_min_tokens():
    rows = Rows([0], 1, [[], []], masks=[0b110, 0b100])
    processed = process(torch.zeros(2, 3), [rows], Sampling(3, min_tokens=9, end_tokens=(2,)))
    assert processed.isfinite().tolist() == [[False, True, False], [False, False, True]]


def test_end_tokens_are_barred_by_position_and_padding_always():
    logits = torch.tensor([[0.0, 1.0, 5.0, 9.0]] * 2)
    sampling = Sampling(3, min_tokens=4, end_tokens=(2,))
    assert process(logits, [Rows([0] * 4, 1, [[], [0]])], sampling).argmax(1).tolist() == [1, 2]


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=4), max_size=12),
    st.sampled_from([0.0, 1.0]),
    st.integers(0, 1000),
)
def test_any_tree_gives_the_start_of_what_plain_decoding_gives(paths, temperature, seed):
    def model(tokens):
        return random_logits(1, 3, seed=hash((seed, *tokens)) % 2**31)

    sampling, tree, plain = Sampling(3, seed=seed, temperature=temperature), TokenTree(), []
    for path in paths:
        node = ROOT
        for token in path:
            node = tree.add(node, token)
    for position in range(10, 15):
        plain.append(int(score(model(plain), [(seed, position)], sampling).argmax()))

    rows = [model([tree.tokens[n] for n in tree.path(node)]) for node in range(ROOT, len(tree))]
    verdict = verify([Proposal(tree, rows_of(tree, [0] * 11), sampling)], torch.cat(rows))[0].get()
    assert verdict.path == tree.follow(plain)
    assert verdict.bonus == plain[len(verdict.path)]


def test_logits_that_are_not_numbers_fail_only_when_they_are_reached():
    tree = TokenTree()
    tree.add(ROOT, 0)
    logits = torch.tensor([[0.0, 1.0], [torch.nan, 0.0]])
    proposals = [Proposal(tree, rows_of(tree), Sampling(2))]
    assert verify(proposals, logits)[0].get().bonus == 1
    with pytest.raises(ValueError, match="finite"):
        verify(proposals, logits.flip(1))[0].get()
