"""The engine against transformers' own forward pass."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.model.families import FAMILIES
from specfleet_workers.engine.backends import backend
from specfleet_workers.engine.backends.native.decoder import NativeDecoder
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.pages import PAGE_SIZE, runs_of
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.models.fused import FusedModel
from specfleet_workers.engine.models.stock import StockModel
from tests.support import models
from tests.support.passes import TOKENS, assert_stock, run, runner_of, trees

PROMPTS = st.sampled_from([1, 7, 8, 9, 30]).flatmap(
    lambda length: st.lists(TOKENS, min_size=length, max_size=length)
)
FUSED = ("llama", "mistral", "qwen2", "qwen3")
NATIVE = [family for family in models.FAMILIES if FAMILIES[family].is_native]
MIXTURE = "gemma4_mixture"
CASES = [(family, NativeDecoder) for family in (*NATIVE, MIXTURE)]
CASES += [(family, FusedModel) for family in FUSED]
CASES += [(family, StockModel) for family in (*models.FAMILIES, MIXTURE)]
QUICK = [("llama", FusedModel), ("gpt2", StockModel)]
QUICK += [(family, NativeDecoder) for family in ("mistral", "qwen3_5_text")]
CASES = [pytest.param(case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES]


def load(folder, decoder):
    if decoder is NativeDecoder and not models.has_native_kernels():
        pytest.skip("this machine has no C compiler with OpenMP")
    # Llama-shaped families run on the stock decoder when their activation is not SiLU.
    with patch.object(backend, "can_fuse", return_value=decoder is not StockModel):
        engine = models.load(folder, kernel="native" if decoder is NativeDecoder else "portable")
    assert isinstance(runner_of(engine), decoder)
    return engine


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0]}-{case[1].__name__}")
def loaded(request, tmp_path_factory):
    """From a bfloat16 checkpoint, as most are published."""
    family, decoder = request.param
    if family == MIXTURE:
        model = models.random_model("gemma4_text", **models.GEMMA4_MIXTURE)
    else:
        model = models.random_model(family)
    folder = models.save(model.bfloat16(), tmp_path_factory.mktemp(family))
    return folder, load(folder, decoder)


@settings(max_examples=12)
@given(st.lists(st.tuples(PROMPTS, trees(), trees()), min_size=1, max_size=3), st.data())
def test_tree_logits_equal_each_path_run_alone(loaded, requests, data):
    """Over two rounds, so that the second reads the KV that the accepted path kept."""
    folder, engine = loaded
    sequences = [Sequence(engine.cache) for _ in requests]
    for sequence, (prompt, _, _) in zip(sequences, requests, strict=True):
        sequence.commit(0, prompt)
    for round_number in (1, 2):
        for sequence, request in zip(sequences, requests, strict=True):
            sequence.tree = request[round_number]
        for sequence, logits in zip(sequences, run(engine, sequences), strict=True):
            tree = sequence.tree
            for node, row in zip(range(ROOT, len(tree)), logits, strict=True):
                assert_stock(folder, row, sequence.tokens + tree.path_tokens(node))
            accepted = tree.path_tokens(data.draw(st.integers(ROOT, len(tree) - 1)))
            sequence.commit(len(sequence.tokens), [*accepted, data.draw(TOKENS)])
            assert sequence.num_uncached == 1
    for sequence in sequences:
        sequence.evict()


def test_a_tree_can_be_run_a_level_at_a_time(loaded):
    folder, engine = loaded
    sequence = Sequence(engine.cache)
    sequence.commit(0, list(range(10, 20)))
    run(engine, [sequence])
    level = [ROOT]
    for _ in range(3):
        level = [sequence.tree.add(parent, token) for parent in level[-2:] for token in (30, 31)]
        for node, row in zip(level, run(engine, [sequence])[0], strict=True):
            assert_stock(folder, row, sequence.tokens + sequence.tree.path_tokens(node))
    sequence.evict()


def test_a_prefill_in_chunks_on_scattered_pages_equals_one_pass(loaded):
    folder, engine = loaded
    pages = [[] for _ in range(engine.cache.pages.num_free)]
    for page in pages:
        engine.cache.pages.grow(page, PAGE_SIZE)
    for page in sorted(pages)[::2]:
        engine.cache.pages.free(page)
    sequence = Sequence(engine.cache)
    sequence.commit(0, list(range(10, 70)))
    assert sequence.reserve(0)
    assert len(runs_of(sequence.pages, 60)) == 4
    outputs = [engine.run([Chunk(sequence, size)])[0] for size in (1, 25, 34)]
    assert [len(output) for output in outputs] == [0, 0, 1]
    assert_stock(folder, outputs[-1][0], sequence.tokens)
    for page in [*pages, sequence.pages]:
        engine.cache.pages.free(page)


@pytest.mark.parametrize("length", [7, 8, 9, 30])
def test_prompts_around_the_length_of_a_sliding_window(loaded, length):
    folder, engine = loaded
    sequence = Sequence(engine.cache)
    sequence.commit(0, list(range(10, 10 + length)))
    sequence.tree = tree = TokenTree([5, 6, 7, 8, 9], [ROOT, ROOT, 0, 1, 3], [0.0] * 5, [False] * 5)
    for node, row in zip(range(ROOT, 5), run(engine, [sequence])[0], strict=True):
        assert_stock(folder, row, sequence.tokens + tree.path_tokens(node))
    sequence.evict()


ORIGINAL = {"original_max_position_embeddings": 32}


@pytest.mark.parametrize("decoder", [StockModel, FusedModel, NativeDecoder])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {"rope_type": "dynamic"},
        {"rope_type": "yarn"} | ORIGINAL,
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL,
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope_does_not_depend_on_a_longer_neighbour(tmp_path, rope, decoder):
    model = models.random_model(rope_parameters=rope | {"factor": 4.0, "rope_theta": 1e4})
    engine = load(folder := models.save(model, tmp_path), decoder)
    sequences = [Sequence(engine.cache), Sequence(engine.cache)]
    for sequence, length in zip(sequences, (9, engine.max_context), strict=True):
        sequence.commit(0, list(range(10, 10 + length)))
    for sequence, logits in zip(sequences, run(engine, sequences), strict=True):
        assert_stock(folder, logits[0], sequence.tokens)


def test_a_context_that_is_sent_again_or_changed_keeps_only_what_still_holds(tiny):
    engine = models.load(tiny)
    sequence = Sequence(engine.cache)
    for base, tokens, num_uncached in [
        (0, [5, 6, 7, 8], 4),
        (0, [5, 6, 7, 8], 1),
        (1, [6, 9, 4], 2),
    ]:
        sequence.commit(base, tokens)
        assert sequence.num_uncached == num_uncached
        assert_stock(tiny, run(engine, [sequence])[0][0], sequence.tokens)
