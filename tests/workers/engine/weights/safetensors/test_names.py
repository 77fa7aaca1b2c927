"""The text model inside a multimodal checkpoint, against transformers' whole model."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.model.multimodal import MULTIMODAL_TYPES
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.weights.checkpoint import CheckpointSource
from specfleet_workers.engine.weights.experts import split_experts
from specfleet_workers.engine.weights.safetensors.files import Repository
from specfleet_workers.engine.weights.safetensors.source import SafetensorsSource
from specfleet_workers.engine.weights.source import is_quantised
from tests.support import checkpoints, every_family, models, multimodal
from tests.support.checkpoints import assert_weights, last_logits, open_source

PROMPT = list(range(10, 29))
QUICK = ("gemma4",)


@pytest.mark.parametrize(
    "model_type",
    [t if t in QUICK else pytest.param(t, marks=pytest.mark.slow) for t in MULTIMODAL_TYPES],
)
def test_the_text_model_gives_the_logits_of_the_whole(model_type, tmp_path):
    model = multimodal.random_model(model_type)
    engine = models.load(models.save(model, tmp_path))
    expected = multimodal.logits(model, PROMPT)
    torch.testing.assert_close(last_logits(engine, PROMPT), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", every_family.CONFIGS)
def test_every_types_names_map_to_the_tensors_that_transformers_reads(family, tmp_path):
    model = every_family.tiny_model(family)
    settings = TargetSettings(model_name=models.save(model, tmp_path))
    mapped = SafetensorsSource(model.config, None, Repository(settings.model_name), ATTENTION)
    expected = split_experts(CheckpointSource(settings, ATTENTION)).tensors
    assert_weights(split_experts(mapped), expected)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Gives the files of a Gemma 4, and the tensors of its text model."""
    folder = Path(models.save(multimodal.random_model("gemma4"), tmp_path_factory.mktemp("gemma")))
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files, models.random_model("gemma4_text").state_dict()


@pytest.fixture
def folder(gemma, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, content in gemma[0].items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "prefix", ["model.language_model.", "language_model.model.", "model.text_model."]
)
def test_shards_without_any_of_the_text_model_are_not_downloaded(
    gemma, folder, prefix, tmp_path, monkeypatch
):
    tensors = gemma[1]
    text = {prefix + n[6:]: t.clone() for n, t in tensors.items() if n.startswith("model.")}
    shards = {
        "text.safetensors": text | {"model.audio_tower.weight": torch.ones(2).double()},
        "vision.safetensors": {"model.vision_tower.layers.0.mlp.up_proj.weight": torch.ones(2)},
        "mtp.safetensors": {"mtp.fc.weight": torch.ones(2)},
        "shared.safetensors": {f"{prefix}layers.4.self_attn.k_proj.weight": torch.ones(2)},
    }
    (folder / "model.safetensors").unlink()
    for shard, content in shards.items():
        save_file(content, folder / shard)
    index = {"weight_map": {name: shard for shard in shards for name in shards[shard]}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with checkpoints.on_the_hub({"a/b": folder}, tmp_path / "cache", monkeypatch) as requests:
        assert_weights(open_source("a/b"), tensors)
    assert {shard for shard in shards for path in requests if shard in path} == {"text.safetensors"}


def test_the_outer_config_may_hold_the_tying_and_the_end_tokens(gemma, folder):
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"] | {"tie_word_embeddings": False}
    checkpoints.edit_json(folder / "config.json", text_config=text, eos_token_id=[2, 7])
    (folder / "generation_config.json").unlink()
    assert load_card(TargetSettings(model_name=str(folder))).eos_tokens == (2, 7)
    assert_weights(open_source(folder), gemma[1])


def test_an_unknown_tensor_of_the_text_model_is_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    checkpoints.save_tensors(tensors | {"model.language_model.extra": torch.ones(2)}, folder)
    with pytest.raises(FatalError, match=r"has model\.extra, for which the config has no place"):
        models.load(str(folder))


def test_a_shard_outside_the_folder_is_refused(folder):
    (folder / "model.safetensors").rename(folder.parent / "other")
    index = {"weight_map": {"model.language_model.norm.weight": "../other"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(FatalError, match=r"names a shard outside its folder, \.\./other"):
        models.load(str(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        ("qwen3_5_moe", "awq"),
        ("gemma3", "gptq"),
        ("gemma4", "gptq"),
        ("mistral3", "awq"),
    ],
)
def test_the_outer_config_says_how_the_text_model_is_quantised(model_type, method, tmp_path):
    def quantise(name, weight):
        is_chosen = "language_model" in name and name.endswith(("_proj", "_qkv"))
        return getattr(checkpoints, method)(weight, group_size=16) if is_chosen else None

    config = {"quant_method": method, "bits": 4, "group_size": 16}
    model = multimodal.random_model(model_type)
    quantised, twin = checkpoints.write(model, tmp_path, config, quantise)
    assert is_quantised(open_source(quantised))
    whole = type(model).from_pretrained(twin, attn_implementation="eager")
    logits = last_logits(models.load(quantised, kernel="portable"), PROMPT)
    torch.testing.assert_close(logits, multimodal.logits(whole, PROMPT), atol=2e-4, rtol=1e-4)
