"""Recurrent states through chunks, trees, rewinds, evictions and the prefix cache."""

import gc
import random

import pytest
import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_workers.engine.batch import Batch, Chunk
from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support import models
from tests.support.passes import assert_stock, run
from tests.support.scoring import prompt_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = models.random_model("qwen3_5_text", max_position_embeddings=2048)
    return models.save(model, tmp_path_factory.mktemp("recurrent"))


@pytest.fixture(params=["native", "portable"])
def kernel(request):
    if request.param == "native" and not models.has_native_kernels():
        pytest.skip("this machine has no C compiler with OpenMP")
    return request.param


@pytest.fixture
def engine(folder, kernel):
    return models.load(folder, kernel=kernel, kv_cache_gb=0.02)


def begun(engine, tokens, salt=""):
    sequence = Sequence(engine.cache, salt)
    sequence.commit(0, tokens)
    sequence.borrow()
    return sequence


def served(engine, tokens, salt=""):
    """Gives how many tokens were borrowed, and the last one's logits."""
    sequence = begun(engine, tokens, salt)
    ((logits,),) = run(engine, [sequence])
    sequence.evict()
    return sequence.num_borrowed, logits


@pytest.mark.parametrize(
    "kernel", ["native", pytest.param("portable", marks=pytest.mark.slow)], indirect=True
)
def test_any_history_gives_the_logits_of_one_pass(folder, engine, kernel):
    """On the native kernels, to the bit."""
    plain = models.load(folder, kernel=kernel, prefix_cache=0)
    draw = random.Random(0)
    sequences = [begun(engine, prompt_of(length)) for length in (1, 17, 90)]
    for _ in range(40):
        chunks = []
        for sequence in sequences:
            for _ in range(draw.choice([0, 3, 20]) * (not sequence.tree)):
                parent = max(ROOT, len(sequence.tree) - draw.choice([1, 1, 1, 2, 4]))
                sequence.tree.add(parent, draw.randrange(3, 300))
            sequence.borrow()
            assert sequence.reserve(len(sequence.tree))
            chunks.append(Chunk(sequence, min(sequence.num_uncached, draw.choice([5, 16, 70]))))
        for sequence, logits in zip(sequences, engine.run(chunks), strict=True):
            if not len(logits):
                continue
            node = draw.randrange(ROOT, len(sequence.tree))
            accepted = sequence.tree.path_tokens(node)
            expected = served(plain, sequence.tokens + accepted)[1]
            tolerance = 0 if kernel == "native" else 2e-4
            torch.testing.assert_close(logits[node + 1], expected, atol=tolerance, rtol=0)
            base = max(1, len(sequence.tokens) - draw.choice([0, 0, 0, 0, 1, 20]))
            sequence.commit(base, accepted + draw.choice([[7], [7], [7, 8, 9], []]))
            if draw.random() < 0.1:
                sequence.evict(draw.choice([0, len(sequence.pages) - 1]))
            elif draw.random() < 0.15:
                sequence.close()
    for sequence in sequences:
        sequence.evict()
        assert_stock(folder, served(engine, sequence.tokens)[1], sequence.tokens)
    assert engine.cache.states.num_free == engine.cache.states.max_idle
    assert engine.cache.pages.num_free == len(engine.cache.pages)


def test_a_drafter_goes_on_below_the_tokens_that_were_accepted(folder, engine):
    sequence = begun(engine, prompt_of(14))
    sequence.tree = TokenTree([5, 6, 7, 8, 9, 4], [ROOT, ROOT, 1, 2, 3, 3], [0.0] * 6, [False] * 6)
    run(engine, [sequence])
    assert sequence.reroot([6, 7, 8])
    for token in (20, 21):  # the first pass moves the state on to the next page
        node = sequence.tree.add(len(sequence.tree) - 1, token)
        ((row,),) = run(engine, [sequence])
        assert_stock(folder, row, sequence.tokens + sequence.tree.path_tokens(node))


@pytest.mark.parametrize(("num_same", "num_borrowed"), [(83, 80), (78, 64), (40, 0)])
def test_a_prompt_leaves_snapshots_at_its_end_and_before_its_opening(
    folder, engine, num_same, num_borrowed
):
    served(engine, prompt := prompt_of(83))
    later = prompt[:num_same] + prompt_of(30, seed=1)
    borrowed, logits = served(engine, later)
    assert borrowed == num_borrowed
    assert_stock(folder, logits, later)
    assert served(engine, later, salt="another's")[0] == 0


@pytest.mark.parametrize("length", [17, 29, 44])
def test_a_next_turn_goes_on_from_the_last_token_that_ran(folder, engine, length):
    """The last round accepts three nodes, which may carry the text into another page."""
    sequence = begun(engine, prompt_of(length))
    sequence.tree = TokenTree([5, 6, 7], [ROOT, 0, 1], [0.0] * 3, [False] * 3)
    run(engine, [sequence])
    sequence.commit(length, [5, 6, 7, 8])
    sequence.close()
    later = sequence.tokens + prompt_of(20, seed=1)
    borrowed, logits = served(engine, later)
    assert borrowed == length + 3
    assert_stock(folder, logits, later)


def test_an_answers_open_page_takes_no_place_among_the_snapshots(folder, kernel):
    engine = models.load(folder, kernel=kernel, kv_cache_gb=0.0008)
    assert engine.cache.states.num_free == 3
    prompts = [prompt_of(2 * PAGE_SIZE - 2, seed=seed) for seed in range(2)]
    for prompt in prompts:
        run(engine, [sequence := begun(engine, prompt)])
        sequence.close()
    borrowed, logits = served(engine, later := [*prompts[0], 5])
    assert borrowed == len(prompts[0])
    assert_stock(folder, logits, later)


def test_where_two_prompts_have_branched_a_third_finds_a_snapshot(folder, engine):
    prompts = [prompt_of(70) + prompt_of(50, seed=seed) for seed in (1, 2, 3)]
    results = [served(engine, prompt) for prompt in prompts]
    assert [borrowed for borrowed, _ in results] == [0, 0, 64]
    assert_stock(folder, results[-1][1], prompts[-1])


def test_a_long_text_has_snapshots_along_it(engine):
    served(engine, prompt := prompt_of(1100))
    assert served(engine, [*prompt[:1050], 5])[0] == 1024


def test_a_prefill_that_is_under_way_lends_its_state(folder, engine):
    first = begun(engine, prompt := prompt_of(120))
    first.reserve(0)
    engine.run([Chunk(first, 50)])
    borrowed, logits = served(engine, prompt)
    assert borrowed == 48
    assert_stock(folder, logits, prompt)


def test_snapshots_take_only_the_room_that_running_sequences_leave(folder, kernel):
    engine = models.load(folder, kernel=kernel, kv_cache_gb=0.0008)
    states = engine.cache.states
    assert states.num_free == 3
    prompts = [prompt_of(2 * PAGE_SIZE - 2, seed=seed) for seed in range(4)]
    for prompt in prompts:
        served(engine, prompt)
    assert len(states) == 2  # the last one ran beside them
    running = [begun(engine, [5]) for _ in range(4)]
    assert [sequence.reserve(0) for sequence in running[:2]] == [True, True]
    assert [served(engine, prompt)[0] for prompt in prompts[::-3]] == [PAGE_SIZE, 0]
    assert [sequence.reserve(0) for sequence in running[2:]] == [True, False]
    assert len(states) == 0


def test_a_prompt_that_waits_for_a_state_is_not_looked_up_until_there_is_one(folder, monkeypatch):
    engine = models.load(folder, kv_cache_gb=0.0003)
    running = begun(engine, prompt := prompt_of(40))
    run(engine, [running])
    assert not engine.cache.states.num_free
    with monkeypatch.context() as patch:
        patch.delattr(Sequence, "_digest_of")
        waiting = begun(engine, prompt)
    running.evict()
    waiting.borrow()
    assert waiting.num_borrowed == 32


def test_a_tree_holds_its_nodes_inputs_and_no_state_for_them(engine):
    def held_bytes():
        tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor)
        storages = (one.untyped_storage() for one in tensors if not one.is_meta)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    sequence = begun(engine, prompt_of(20))
    run(engine, [sequence])
    for node in range(200):
        sequence.tree.add(node // 2 - 1, 3 + node)
    sequence.reserve(200)
    (batch := Batch(engine.cache)).add(Chunk(sequence, 0))
    assert not batch.walks[0].stops
    gc.collect()
    before = held_bytes()
    run(engine, [sequence])
    state = engine.cache.states.empty.state
    inputs_bytes = len(state) * engine.cache.states.shape.num_inputs * 4
    assert held_bytes() - before == 200 * inputs_bytes < 20 * state.nbytes


def test_a_pass_that_fails_leaves_the_state_as_it_was(folder, engine):
    sequence = begun(engine, prompt_of(70))
    sequence.reserve(0)
    engine.run([Chunk(sequence, 20)])
    (batch := Batch(engine.cache)).add(Chunk(sequence, 50))
    engine.decoder(batch)  # which runs to its end, but is never taken in
    assert_stock(folder, run(engine, [sequence])[0][0], sequence.tokens)
