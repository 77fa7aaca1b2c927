"""Gemma 4's assistant gives the logits of transformers' own, from each kind of file."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from specfleet_workers.engine.backends.cuda import tuning
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.head import Stem
from tests.support import checkpoints, every_family, gguf_files, models
from tests.support.heads.assistant import Assistant, calmed
from tests.support.heads.rounds import head_follows, head_is_near, text
from tests.support.passes import run
from tests.support.recording import graphs_on

pytestmark = pytest.mark.slow

IN_BLOCKS = {"hidden_size": 96, "hidden_size_per_layer_input": 32, "initializer_range": 0.05}
ORDERING = "masked_embedding.token_ordering"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = models.random_model("gemma4_text", **IN_BLOCKS)
    return models.save(calmed(model), tmp_path_factory.mktemp("gemma"))


@pytest.mark.parametrize(
    ("kernel", "clusters"), [("native", None), ("native", (20, 3)), ("portable", (20, 3))]
)
def test_it_follows_transformers_past_the_window(kernel, clusters, target, tmp_path):
    reference = Assistant(target, clusters)
    engine = models.load(target, head=reference.save(tmp_path), kernel=kernel)
    head_follows(engine, reference, atol=2e-3)


@pytest.mark.parametrize("is_unified", [False, True])
def test_it_reads_the_larger_models_whose_keys_serve_as_values(is_unified, tmp_path):
    if is_unified:
        model = every_family.tiny_model("gemma4_unified_text")
    else:
        model = models.random_model("gemma4_text", **models.GEMMA4_MIXTURE)
    reference = Assistant(models.save(model, tmp_path / "target"))
    engine = models.load(reference.target, head=reference.save(tmp_path / "head"))
    head_follows(engine, reference, atol=2e-3)


def test_it_reads_the_keys_that_graphs_have_written(target, tmp_path, device):
    reference = Assistant(target, (20, 3))
    head = reference.save(tmp_path)
    with graphs_on(device), patch.object(tuning, "tier_widths", return_value=[16]):
        engine = models.load(target, head=head, device=device, graph_rows=16, kernel="portable")
    assert engine.tuning.tiers
    head_follows(engine, reference, atol=2e-3)


@torch.no_grad()
def test_it_drafts_what_transformers_generation_does(target, tmp_path):
    """That takes the first draft from a prompt's states and the token after it."""
    reference = Assistant(target, (20, 3))
    reference.model.generation_config.num_assistant_tokens = 3
    drafted = []
    reference.model.register_forward_hook(lambda *call: drafted.append(call[2].logits[0, 0]))
    prompt = text(6)
    root, *_ = models.stock_greedy(target, prompt, 5, assistant_model=reference.model)
    engine = models.load(target, head=reference.save(tmp_path))
    (sequence := Sequence(engine.cache)).commit(0, prompt)
    run(engine, [sequence])
    stem, path = Stem.of(engine.cache, sequence, [], root), ()
    assert len(drafted) >= 3
    for expected in drafted[:3]:
        (logits,) = engine.head.step({stem: [path]}, None)
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)
        path += (int(logits.argmax()),)


def test_a_gguf_file_follows_transformers(target, tmp_path):
    reference = Assistant(target)
    spare = {"masked_embd_centroids.weight": torch.ones(20, 32)}
    head = reference.save_gguf(tmp_path / "head.gguf", tensors=spare)
    head_follows(models.load(target, head=head), reference, atol=2e-3)
    quantised = gguf_files.save(models.stock_model(target), tmp_path / "m.gguf", "Q8_0")
    head = reference.save_gguf(tmp_path / "mtp-m.gguf", "Q8_0")
    head_is_near(models.load(quantised, head=head), reference)


def test_a_quantised_one_has_its_exact_weights(target, tmp_path):
    reference = Assistant(target, (20, 3))
    head, twin = checkpoints.write_gptq(reference.model, tmp_path)
    reference.model.load_state_dict(load_file(Path(twin, "model.safetensors")), strict=False)
    head_follows(models.load(target, head=head, kernel="portable"), reference, atol=2e-3)


@pytest.mark.parametrize(
    ("settings", "clusters"),
    [
        ({"dtype": "bfloat16"}, None),
        ({"dtype": "bfloat16"}, (20, 20)),
        ({"quantize": "int8", "head_quantize": "int8"}, None),
        ({"kv_dtype": "float16", "head_quantize": "int8"}, (20, 20)),
    ],
)
def test_it_stays_near_transformers_in_fewer_bits(settings, clusters, target, tmp_path, device):
    reference = Assistant(target, clusters)
    engine = models.load(target, head=reference.save(tmp_path), device=device, **settings)
    head_is_near(engine, reference)


def test_the_targets_fingerprint_and_bits_are_those_without_it(target, tmp_path):
    plain = models.load(target)
    drafting = models.load(target, head=Assistant(target).save(tmp_path), head_quantize="auto")
    assert drafting.head
    assert (drafting.fingerprint, drafting.details) == (plain.fingerprint, plain.details)
    assert torch.equal(*(checkpoints.last_logits(e, text(20)) for e in (plain, drafting)))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (ORDERING, torch.arange(300) + 1, "does not list each token once"),
        (ORDERING, None, f"lacks 1 weights, such as {ORDERING}"),
        ("model.embed_tokens.weight", None, "lacks 1 weights, such as lm_head.weight"),
    ],
)
def test_a_target_loads_without_a_damaged_one(name, value, cause, target, tmp_path, caplog):
    head = Assistant(target, (20, 3)).save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {name: value}
    checkpoints.save_tensors({key: t for key, t in tensors.items() if t is not None}, tmp_path)
    assert models.load(target, head=head).head is None
    assert cause in caplog.text
