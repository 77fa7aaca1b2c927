"""Padded passes against unpadded ones, and what the start-up trial lets through."""

import sys
from unittest.mock import patch

import pytest
import torch

from specfleet_common.drafting.tree import ROOT
from specfleet_common.model.families import FAMILIES
from specfleet_common.protocol.tuning import Tuning
from specfleet_workers.draft import Drafter
from specfleet_workers.engine.backends import cuda as tuned
from specfleet_workers.engine.backends.cuda import layout, tiers, tuning
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support import models
from tests.support.passes import rounds_equal_transformers, run
from tests.support.recording import graphs_on
from tests.support.scheduling import Harness, speculate


def test_tiers_double_up_to_the_widest():
    assert tiers.tier_widths(256) == [1, 8, 16, 32, 64, 128, 256]
    assert [tiers.tier_widths(most) for most in (1, 5, 20)] == [[1], [1, 5], [1, 8, 16, 20]]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replayed_tier_equals_transformers(device, family, tmp_path):
    folder = models.save(models.random_model(family), tmp_path)
    with graphs_on(device), patch.object(tuning, "tier_widths", return_value=[32]):
        engine = models.load(folder, device=device, graph_rows=32, kernel="portable")
    assert engine.tuning.paged_attention
    # Outside Hopper's bfloat16, torch's experts ask the host how many rows each has.
    assert engine.tuning.tiers or (device == "cuda" and family in ("mixtral", "qwen3_moe"))
    rounds_equal_transformers(folder, engine)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_rope_that_follows_the_batch_can_be_captured(device, kind, tmp_path):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
        rope |= {"original_max_position_embeddings": 32}
    folder = models.save(models.random_model(rope_parameters=rope), tmp_path)
    with graphs_on(device):
        engine = models.load(folder, device=device, graph_rows=1, kernel="portable")
    assert engine.tuning.tiers == (1,)
    rounds_equal_transformers(folder, engine, lengths=[9])


def test_padding_changes_no_logit_and_no_key_at_any_width(device, tiny):
    options = {"device": device, "attention": "paged", "kv_cache_gb": 2e-4}
    padded = models.load(tiny, graph_rows=24, **options)
    plain = models.load(tiny, graph_rows=0, **options)
    assert padded.tuning == Tuning(True, (1, 8, 16, 24), graphs=device == "cuda")
    assert plain.tuning == Tuning(paged_attention=True)
    outputs = []
    for engine in (padded, plain):
        for pools in engine.cache.pools:
            for pool in pools:
                pool.zero_()
        outputs.append(results := [])
        sequences = [Sequence(engine.cache) for _ in range(9)]
        # The tokens and nodes of each request: a plain round, a chain, a full tier, a grafting
        # round with its forced tokens, more rows than any tier has, and nine plain rounds.
        for work in [(1, 0)], [(1, 3)], [(1, 7)], [(12, 8), (1, 0)], [(20, 5)], [(1, 0)] * 9:
            for sequence, (num_tokens, num_nodes) in zip(sequences, work, strict=False):
                sequence.commit(len(sequence.tokens), list(range(30, 30 + num_tokens)))
                for node in range(num_nodes):
                    sequence.tree.add(max(ROOT, node - 2), 100 + node)
            results += run(engine, sequences[: len(work)])
        sequences[1].commit(len(sequences[1].tokens), list(range(9)))
        results += engine.run([Chunk(sequences[1], 5)])  # a chunk of prefill, which has no logits
        results += (
            pool[:, : engine.cache.capacity] for pools in engine.cache.pools for pool in pools
        )
    assert len(outputs[0]) == 15 + 1 + 4  # the requests of each pass, the chunk, and the pools
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


def test_a_pass_takes_the_narrowest_tier_that_fits(device, tiny):
    engine = models.load(tiny, device=device, graph_rows=16)
    widths = []
    call = tiers.Tier.__call__

    def record(tier, batch):
        widths.append(tier.layout.width)
        return call(tier, batch)

    with patch.object(tiers.Tier, "__call__", record):
        for length in (1, 2, 8, 9, 17):
            (sequence := Sequence(engine.cache)).commit(0, [5] * length)
            run(engine, [sequence])
    assert widths == [1, 8, 8, 16]


def test_a_whole_generation_on_graphs_equals_transformers(device, tiny, fair):
    with graphs_on(device):
        target = Harness(tiny, device=device, graph_rows=8, kernel="portable")
        drafter = Harness(fair, Drafter, device=device, graph_rows=8, kernel="portable")
    assert target.engine.tuning.tiers == drafter.engine.tuning.tiers == (1, 8)
    output, trees = speculate(target, drafter, prompt := list(range(20, 29)), 16)
    assert output == models.stock_greedy(tiny, prompt, 16, eos_token_id=-1)
    assert len(trees) < 16


@pytest.mark.parametrize("options", [{"kv_cache_gb": 16 * 512 / 1e9}, {"max_context": 2}])
def test_the_trial_fits_the_smallest_cache_and_leaves_nothing_in_it(device, tiny, options):
    engine = models.load(tiny, device=device, graph_rows=16, prefix_cache=1, **options)
    assert engine.tuning.tiers == (1, 8, 16)
    assert not any(engine.cache.pages._taken)


def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "specfleet_workers.engine.backends.cuda.kernel", raising=False)
    monkeypatch.delattr(tuned, "kernel", raising=False)


def kernel_that(change):
    def sabotage(monkeypatch):
        from specfleet_workers.engine.backends.cuda.kernel import AttentionKernel

        call = AttentionKernel.__call__
        monkeypatch.setattr(AttentionKernel, "__call__", lambda *args: change(call, *args))

    return sabotage


def fail(*_):
    raise RuntimeError("no kernel image is available")


def siblings_see_each_other(monkeypatch):
    describe = layout._describe_nodes

    def as_one_subtree(parents):
        return [n for depth in describe(parents)[::3] for n in (depth, 0, 1)]

    monkeypatch.setattr(layout, "_describe_nodes", as_one_subtree)


def capturing_by(capture):
    return lambda monkeypatch: monkeypatch.setattr(tuning, "capturer", lambda device: capture)


def stale(forward):
    output = forward()
    return lambda: output


BROKEN = {
    "missing": (without_triton, "paged attention", "triton"),
    "raises": (kernel_that(fail), "paged attention", "no kernel image"),
    "NaN": (kernel_that(lambda call, *a: call(*a) * torch.nan), "paged attention", "by nan"),
    "no window": (kernel_that(lambda call, *a: call(*a[:-2], None, a[-1])), "paged", "differs"),
    "no soft cap": (kernel_that(lambda call, *a: call(*a[:-1], None)), "paged", "differs"),
    "no tree mask": (siblings_see_each_other, "paged attention", "differs"),
    "no capture": (capturing_by(fail), "graphs", "no kernel image"),
    "stale graph": (capturing_by(stale), "graphs", "differs"),
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its window is longer than the trial's context, as real ones are."""
    model = models.random_model("gemma2", sliding_window=500)
    return models.save(model, tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_part_is_switched_off_with_a_warning(device, gemma, fault, monkeypatch, caplog):
    sabotage, part, cause = BROKEN[fault]
    sabotage(monkeypatch)
    engine = models.load(gemma, device=device, graph_rows=1)
    (name, why), *others = engine.tuning.switched_off.items()
    assert name.startswith(part)
    assert cause in why
    assert others == ([] if part == "graphs" else [("graphs", "they need paged attention")])
    assert (engine.tuning.paged_attention, engine.tuning.tiers) == (part == "graphs", ())
    assert any(f"switching off {name}" in line and cause in line for line in caplog.messages)
    rounds_equal_transformers(gemma, engine, lengths=[9])


def test_a_cpu_is_tuned_only_on_request(tiny):
    assert models.load(tiny).tuning == Tuning()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("drafter", [False, True])
def test_a_gpu_gets_every_part_by_default(dtype, drafter):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    engine = models.load(name, drafter, device="cuda", dtype=dtype, kv_cache_gb=0.2)
    assert engine.tuning == Tuning(True, (1, 8, 16, 32, 64, 128, 256), graphs=True)
    prompt = models.tokenizer_of(name).encode("One, two, three, four, five, six,")
    (sequence := Sequence(engine.cache)).commit(0, prompt)
    assert run(engine, [sequence])[0].argmax() == models.stock_logits(name, prompt).argmax()
