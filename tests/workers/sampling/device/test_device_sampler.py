"""The sampling kernels against torch's operations and the C sampler."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import Sampling
from specfleet_workers.engine.backends.cuda.graphs import capturer
from specfleet_workers.engine.transfer import download
from specfleet_workers.sampling.device import sampler as sampler_module
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.device.table import Wish
from specfleet_workers.sampling.logits import Rows, process, score, truncate
from specfleet_workers.sampling.verification import NOT_FINITE, Proposal, verify
from tests.support import recording

# The interpreter's NumPy warns of the infinities that a card takes in its stride.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SIZE = 300
CONTEXT = [7, 250, 8, 250, 140, 140, 9, 400]  # a drafter lacks the last
PATHS = [[], [140], [140, 290, 290]]  # the last one's parent has no row
LIKELY = [2, 7, 9, 140, 250, 290, 299]
PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -0.3}
SAMPLINGS = {
    "greedy": Sampling(SIZE),
    "hot": Sampling(290, 1, 3.0),
    "top-k": Sampling(SIZE, 2, 2.0, top_k=5),
    "top-p": Sampling(SIZE, -3, 1.5, top_p=0.8),
    "min-p": Sampling(SIZE, 4, 1.0, min_p=0.05),
    "qwen": Sampling(SIZE, 5, 0.7, top_k=20, top_p=0.8, repetition_penalty=1.05),
    "penalties": Sampling(SIZE, 6, 1.0, **PENALTIES),
    "bias": Sampling(SIZE, logit_bias=((299, -100.0), (0, 9.5), (1000, 1.0))),
    "early": Sampling(SIZE, min_tokens=7, end_tokens=(2, 250, 1000)),
}


@pytest.fixture
def small_chunks(monkeypatch, device):
    """So that a row of a tiny vocabulary takes three programs, the last of them partly."""
    monkeypatch.setattr("specfleet_workers.sampling.device.buffers._CHUNK", 128)


def sampler_on(device, widths=(), size=SIZE):
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    capture = recording.capture if device == "cpu" else capturer(place)
    return DeviceSampler(size, place, widths, capture)


def logits_for(num_rows, seed=0):
    logits = 2 * torch.randn(num_rows, SIZE, generator=torch.Generator().manual_seed(seed))
    logits[:, LIKELY] += 6
    return logits


def rows_for(is_masked):
    if not is_masked:
        return Rows(CONTEXT, 3, PATHS)
    some = random.Random(0).getrandbits(SIZE) | 1 << 299
    # The second allows only an end, which overrides `min_tokens`.
    return Rows(CONTEXT, 3, PATHS, [some, 1 << 2, -1 << 100], [1 << 299, 1 << 2, 0])


def guesses_of(sampler, wishes, logits):
    values = sampler.guess(wishes, [part.to(sampler.device) for part in logits])
    return [finish() for finish in download(values, sampler.device)]


def assert_ranks_as_torch(guesses, logits, rows, sampling):
    scores = score(process(logits, [rows], sampling), rows.places(sampling.seed), sampling)
    best = scores.softmax(1).sort(descending=True, stable=True)
    assert list(guesses) == [tuple(path) for path in rows.paths]
    for pairs, tokens, chances in zip(guesses.values(), best.indices, best.values, strict=True):
        count = min(3, int((chances > 0).sum()))
        assert [token for token, _ in pairs] == tokens[:count].tolist()
        assert [chance for _, chance in pairs] == pytest.approx(chances[:count].tolist(), 1e-4)


@pytest.mark.parametrize("name", SAMPLINGS)
def test_each_setting_ranks_the_tokens_as_torch_does(device, small_chunks, name):
    sampling, logits = SAMPLINGS[name], logits_for(3)
    sampler = sampler_on(device)
    for is_masked in (False, True) if name in ("greedy", "qwen", "early") else (False,):
        rows = rows_for(is_masked)
        (guesses,) = guesses_of(sampler, [Wish(rows, sampling)], [logits])
        assert_ranks_as_torch(guesses, logits, rows, sampling)
        processed = sampler.fixed.logits[:3, : sampling.vocab_size].cpu()
        expected = process(logits, [rows], sampling)
        torch.testing.assert_close(processed, expected, atol=1e-5 * is_masked, rtol=0)


@pytest.mark.parametrize(
    ("spread", "options"),
    [
        (3.0, {"top_k": 50}),
        (3.0, {"top_k": 1}),
        (3.0, {"top_p": 1e-9}),
        (3.0, {"top_p": 0.9, "min_p": 0.001}),
        (1.0, {"top_k": 40, "top_p": 0.5}),
        (0.1, {"top_p": 0.95}),  # neither of these fits the shortlist
        (1.0, {"top_k": 9000}),
        (0.0, {"top_k": 3, "top_p": 0.1}),  # all tie
    ],
)
def test_truncation_keeps_the_same_tokens_of_a_wide_row_with_ties(device, spread, options):
    from specfleet_workers.sampling.device.kernels.fields import FLOOR

    size = 10_000
    noise = torch.randn(1, size, generator=torch.Generator().manual_seed(1))
    logits = (spread * noise).bfloat16().float()
    rows, sampling = Rows([1], 1, [[]]), Sampling(size, 7, 0.8, **options)
    sampler = sampler_on(device, size=size)
    (guesses,) = guesses_of(sampler, [Wish(rows, sampling)], [logits])
    floor = sampler.fixed._scratch[0, FLOOR.value].item()
    assert torch.equal(logits >= floor, truncate(logits, sampling).isfinite())
    assert_ranks_as_torch(guesses, logits, rows, sampling)


def test_a_row_has_the_same_bits_alone_among_others_and_in_any_graph(
    device, small_chunks, monkeypatch
):
    names = "qwen", "greedy", "top-p", "penalties"
    wishes = [Wish(Rows(CONTEXT, 3, PATHS[1:2]), SAMPLINGS[name]) for name in names]
    wishes[1] = Wish(rows_for(is_masked=True), SAMPLINGS["early"])
    logits = [logits_for(len(wish.rows.paths), seed) for seed, wish in enumerate(wishes)]
    plain = sampler_on(device)
    alone = [guesses_of(plain, [wish], [x])[0] for wish, x in zip(wishes, logits, strict=True)]
    graphed = sampler_on(device, (1, 8))
    assert guesses_of(graphed, wishes[::-1], logits[::-1]) == alone[::-1]
    assert guesses_of(graphed, wishes[:1], logits[:1]) == alone[:1]
    # Nor does it matter if the pass has more rows than the fixed buffers.
    monkeypatch.setattr(sampler_module, "_MIN_ROWS", 1)
    assert guesses_of(sampler_on(device, (1,)), wishes[2:], logits[2:]) == alone[2:]


def test_trees_of_different_settings_get_the_portable_verdicts(device, small_chunks):
    proposals, logits = [], []
    for seed, (name, num_top) in enumerate({"qwen": 3, "hot": None, "bias": 0}.items()):
        sampling = replace(SAMPLINGS[name], top_logprobs=num_top)
        logits.append(logits_for(4, seed))
        # The walk goes through the second node, and in the first tree on to the third.
        tree = TokenTree([11], [ROOT], [0.0], [False])
        for node in (ROOT, 1):
            rows = Rows(CONTEXT, 3, [tree.path_tokens(node)])
            lone = Proposal(TokenTree(), rows, sampling)
            pick = verify([lone], logits[-1][node + 1][None])[0].get().bonus
            tree.add(node, (pick + (seed and node != ROOT)) % SIZE)
        paths = [tree.path_tokens(node) for node in range(ROOT, len(tree))]
        proposals.append(Proposal(tree, Rows(CONTEXT, 3, paths), sampling))
    sampler = sampler_on(device)
    wishes = [Wish(proposal.rows, proposal.sampling) for proposal in proposals]
    values = sampler.verify(wishes, [part.to(sampler.device) for part in logits])
    verdicts = [finish() for finish in download(values, sampler.device)]
    assert [verdict.path for verdict in verdicts] == [[1, 2], [1], [1]]
    for verdict, proposal, part in zip(verdicts, proposals, logits, strict=True):
        expected = verify([proposal], part)[0].get()
        assert verdict.bonus == expected.bonus
        for ours, theirs in zip(verdict.logprobs, expected.logprobs, strict=True):
            assert ours.chosen == pytest.approx(theirs.chosen, abs=1e-5)
            assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=1e-5)


def test_equal_top_logprobs_have_one_order_however_many_a_neighbour_asks_for(device):
    logits = torch.zeros(1, SIZE, device=device)
    logits[:, LIKELY] = 1
    sampler = sampler_on(device)
    for most in (7, 20):
        wishes = [Wish(Rows([1], 1, [[]]), Sampling(SIZE, top_logprobs=n)) for n in (7, most)]
        (logprobs,) = sampler.verify(wishes, [logits, logits])[0].get().logprobs
        assert [token for token, _ in logprobs.top] == LIKELY


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_fail_only_their_own_request(device, small_chunks, value):
    logits = logits_for(2)
    logits[0, slice(None) if value < 0 else 200] = value
    wish = Wish(Rows(CONTEXT, 3, [[]]), SAMPLINGS["qwen"])
    sampler = sampler_on(device)
    values = sampler.verify([wish, wish], logits.to(sampler.device).split(1))
    spoiled, sound = download(values, sampler.device)
    with pytest.raises(ValueError, match=NOT_FINITE):
        spoiled()
    assert sound() == verify([Proposal(TokenTree(), wish.rows, wish.sampling)], logits[1:])[0].get()
    # A loop would embed these.
    best = sampler.fixed.results[0, :3].tolist()
    assert len(set(best)) == 3
    assert all(0 <= token < SIZE for token in best)


def test_logits_of_another_shape_are_refused(device):
    sampler, wish = sampler_on(device), Wish(Rows([1], 1, [[]]), Sampling(SIZE))
    with pytest.raises(ValueError, match="not 300 wide"):
        guesses_of(sampler, [wish], [torch.zeros(1, 299)])
    with pytest.raises(ValueError, match="other rows"):
        guesses_of(sampler, [wish], [torch.zeros(2, SIZE)])


def test_they_compile_once_for_a_model(interpreter, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    cases = json.dumps([(80, 49_152), (90, 151_936)])
    command = [sys.executable, "-m", "tests.support.compile_sampling", cases]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[4], env=environment)
    for built in json.loads(printed):
        assert len(built) == 7
        for kernel in built.values():
            assert (kernel["variants"], kernel["binaries"]) == (1, True)
            assert kernel["shared"] <= 48 * 1024
