"""Padded passes against unpadded ones."""

from unittest.mock import patch

import pytest
import torch

from specfleet_common.drafting.tree import ROOT
from specfleet_common.protocol.tuning import Tuning
from specfleet_workers.draft import Drafter
from specfleet_workers.engine.backends.cuda import tiers, tuning
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support import models
from tests.support.models import FAMILIES
from tests.support.passes import rounds_equal_transformers, run
from tests.support.recording import graphs_on
from tests.support.scheduling import Harness, speculate


def test_tiers_double_up_to_the_widest():
    assert tiers.tier_widths(256) == [1, 8, 16, 32, 64, 128, 256]
    assert [tiers.tier_widths(most) for most in (1, 5, 20)] == [[1], [1, 5], [1, 8, 16, 20]]


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "llama")) for name in FAMILIES],
)
def test_a_replayed_tier_equals_transformers(device, family, tmp_path):
    folder = models.save(models.random_model(family), tmp_path)
    with graphs_on(device), patch.object(tuning, "tier_widths", return_value=[32]):
        engine = models.load(folder, device=device, graph_rows=32, kernel="portable")
    assert engine.tuning.paged_attention
    if engine.cache.shape.recurrent:
        assert "recurrent" in engine.tuning.switched_off["graphs"]
    else:  # outside Hopper's bfloat16, torch's experts ask the host how many rows each has
        assert engine.tuning.tiers or (device == "cuda" and engine.expert_rows > 1)
    rounds_equal_transformers(folder, engine)


@pytest.mark.slow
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


@pytest.mark.slow
def test_padding_changes_no_logit_and_no_key_at_any_width(device, tiny):
    options = {"device": device, "attention": "paged", "kernel": "portable", "kv_cache_gb": 2e-4}
    padded = models.load(tiny, graph_rows=24, **options)
    plain = models.load(tiny, graph_rows=0, **options)
    assert padded.tuning == Tuning(True, (1, 8, 16, 24), device == "cuda", fused_layers=True)
    assert plain.tuning == Tuning(paged_attention=True, fused_layers=True)
    outputs = []
    for engine in (padded, plain):
        for pools in engine.cache.pools.values():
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
            pool[:, : engine.cache.capacity]
            for pools in engine.cache.pools.values()
            for pool in pools
        )
    assert len(outputs[0]) == 15 + 1 + 4  # the requests of each pass, the chunk, and the pools
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_whole_generation_on_graphs_equals_transformers(device, tiny, fair):
    with graphs_on(device):
        target = Harness(tiny, device=device, graph_rows=8, kernel="portable")
        drafter = Harness(fair, Drafter, device=device, graph_rows=8, kernel="portable")
    assert target.engine.tuning.tiers == drafter.engine.tuning.tiers == (1, 8)
    output, trees = speculate(target, drafter, prompt := list(range(20, 29)), 16)
    assert output == models.stock_greedy(tiny, prompt, 16, eos_token_id=-1)
    assert len(trees) < 16
