"""Whole quantised checkpoints, against transformers on their dense twins."""

import json
import os
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.weights.checkpoint import CheckpointSource
from specfleet_workers.engine.weights.quantised import QuantisedMatrix
from specfleet_workers.engine.weights.safetensors.choosing import open_checkpoint
from specfleet_workers.engine.weights.skeleton import expert_modules
from tests.support import checkpoints, models
from tests.support.checkpoints import FAMILIES, assert_weights, last_logits
from tests.support.passes import rounds_equal_transformers

PROMPT = list(range(10, 19))
UP = "model.layers.1.mlp.up_proj"


def source_of(folder):
    settings = TargetSettings(model_name=str(folder))
    return open_checkpoint(load_card(settings).config, settings, ATTENTION)


def fingerprint_of(folder):
    return source_of(folder).fingerprint(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoints.write_gptq(models.random_model(), tmp_path_factory.mktemp("gptq"))


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original[0], tmp_path / "copy"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_each_family_gives_the_logits_of_its_dense_twin(family, tmp_path):
    model = models.random_model(family)
    quantised, twin = checkpoints.write_gptq(model, tmp_path, shards=3, desc_act=True)
    source = source_of(quantised)
    layers = (layer for layer in source.matrices if layer.count(".") > 2)
    assert all(isinstance(source.tensors[f"{layer}.weight"], QuantisedMatrix) for layer in layers)
    rounds_equal_transformers(twin, models.load(quantised, kernel="portable"), lengths=(9,))
    if models.has_native_kernels():  # which round the activations
        # That could tip a router's near tie, so here every row takes all the experts.
        if paths := expert_modules(model):
            count = model.get_submodule(paths[0]).num_experts
            # With larger weights, transformers' own Qwen3.5 strays further on inputs rounded so.
            gentler = {"initializer_range": 0.1} if family == "qwen3_5_moe_text" else {}
            model = models.random_model(family, num_experts_per_tok=count, **gentler)
            (folder := tmp_path / "all").mkdir()
            quantised, twin = checkpoints.write_gptq(model, folder, shards=3, desc_act=True)
        engine = models.load(quantised)
        assert engine.kernel == "native"
        expected = models.stock_logits(twin, PROMPT)
        assert torch.cosine_similarity(last_logits(engine, PROMPT), expected, 0) > 0.99


def test_gptq_may_have_its_own_config_file_name_overrides_and_a_quantised_head(tmp_path):
    def quantise(name, weight):
        if name.endswith(("embed_tokens", "k_proj")):
            return None
        return checkpoints.gptq(weight, 8 if ".1.mlp" in name else 3, 16)

    quantised, twin = checkpoints.write(models.random_model(), tmp_path, None, quantise)
    dynamic = {r"-:.*k_proj": {}, r"+:.*\.1\.mlp": {"bits": 8}, r".*\.1\.mlp": {"bits": 2}}
    config = {"bits": 3, "group_size": 16, "lm_head": True, "dynamic": dynamic}
    Path(quantised, "quantize_config.json").write_text(json.dumps(config))
    Path(quantised, "model.safetensors").rename(Path(quantised, "gptq_model-3bit-16g.safetensors"))
    assert_weights(source_of(quantised), models.stock_model(twin).state_dict())


def test_awq_may_leave_some_of_the_joined_matrices_dense(tmp_path):
    def quantise(name, weight):
        return checkpoints.awq(weight) if name.endswith(("q_proj", "up_proj")) else None

    config = {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": 32}
    quantised, twin = checkpoints.write(models.random_model("qwen2"), tmp_path, config, quantise)
    rounds_equal_transformers(twin, models.load(quantised, kernel="portable"), lengths=(9,))


def test_what_compressed_tensors_saves_has_the_weights_that_it_decompresses(tmp_path):
    static = {"strategy": "tensor", "symmetric": False}
    groups = {
        "a": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}},
        "b": {"targets": ["re:.*mlp"], "weights": {"group_size": -1}, "input_activations": static},
        "c": {"targets": [UP], "weights": {"type": "float"}},
        "d": {"targets": ["Embedding"], "weights": {"num_bits": 6, "group_size": 16}},
    }
    model = models.random_model()
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.01, 0.05)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    models.save(model, tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    source = source_of(tmp_path)
    assert_weights(source, {k: v for k, v in model.state_dict().items() if k.endswith(".weight")})
    kinds = {getattr(weight, "kind", None) for weight in source.tensors.values()}
    assert kinds == {"int4", "int8", "float8", "int6", None}


def test_the_fingerprint_tells_contents_and_formats_apart_but_not_shards(
    original, folder, tmp_path
):
    other, _ = checkpoints.write_gptq(models.random_model(seed=1), tmp_path)
    fingerprints = [fingerprint_of(each) for each in (*original, other)]
    checkpoints.save_tensors(load_file(folder / "model.safetensors"), folder, shards=2)
    assert fingerprint_of(folder) == fingerprints[0]
    set_config(checkpoint_format="gptq_v2")(folder)
    assert len({*fingerprints, fingerprint_of(folder)}) == 4


def test_shards_load_from_the_hubs_cache(original, folder, tmp_path, monkeypatch):
    checkpoints.save_tensors(load_file(folder / "model.safetensors"), folder, shards=2)
    repository = tmp_path / "models--owner--name"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fingerprint_of("owner/name") == fingerprint_of(original[0])


def on_the_hub(folder, tmp_path, monkeypatch):
    return checkpoints.on_the_hub({"owner/name": folder}, tmp_path / "cache", monkeypatch)


def test_a_cached_dense_model_asks_the_hub_only_what_transformers_does(
    original, tmp_path, monkeypatch
):
    settings = TargetSettings(model_name="owner/name", revision="main")
    config = load_card(TargetSettings(model_name=original[1])).config
    with on_the_hub(original[1], tmp_path, monkeypatch) as requests:
        CheckpointSource(settings, ATTENTION)  # which fills the cache
        requests.clear()
        CheckpointSource(settings, ATTENTION)
        expected = list(requests)
        requests.clear()
        open_checkpoint(config, settings, ATTENTION)
        assert requests == expected


def test_gptqs_own_config_is_found_on_the_hub_and_then_in_the_cache(
    original, folder, tmp_path, monkeypatch
):
    checkpoints.edit_json(folder / "config.json", quantization_config=None)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    settings = TargetSettings(model_name="owner/name", revision="main")
    config = load_card(TargetSettings(model_name=str(folder))).config
    with on_the_hub(folder, tmp_path, monkeypatch):
        for _ in range(2):
            source = open_checkpoint(config, settings, ATTENTION)
            assert_weights(source, models.stock_model(original[1]).state_dict())


def test_a_config_file_that_was_left_beside_dense_weights_changes_nothing(original, tmp_path):
    copy = shutil.copytree(original[1], tmp_path / "dense")
    (copy / "quantize_config.json").write_text('{"bits": 4}')
    assert fingerprint_of(copy) == fingerprint_of(original[1])


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the process's maps")
def test_released_weights_leave_no_page_of_the_file_in_memory(folder):
    def resident():
        maps = psutil.Process().memory_maps()
        return sum(region.rss for region in maps if region.path.startswith(str(folder)))

    source = source_of(folder)
    assert resident() == 0
    matrix = source.tensors[f"{UP}.weight"]
    matrix.dense()
    assert resident() > 0
    source.release(f"{UP}.weight")
    assert resident() == 0


def set_config(**values):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32} | values
    return lambda folder: checkpoints.edit_json(folder / "config.json", quantization_config=config)


def set_tensor(name, change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors[name] = change(tensors.get(name))
        checkpoints.save_tensors({k: v for k, v in tensors.items() if v is not None}, folder)

    return damage


def lose_a_shard(folder):
    checkpoints.save_tensors(load_file(folder / "model.safetensors"), folder, shards=2)
    (folder / "part-1.safetensors").unlink()


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda f: os.truncate(f / "model.safetensors", 30_000), "model.safetensors is truncated"),
        (lambda f: os.truncate(f / "model.safetensors", 0), "model.safetensors is truncated"),
        (lambda f: (f / "model.safetensors").unlink(), "found no model.safetensors"),
        (lose_a_shard, "the shard part-1.safetensors is missing"),
        (lambda f: (f / "quantize_config.json").write_text("{"), "quantize_config.json is not"),
        (set_config(bits=8), r"qweight in model.safetensors has the shape \[12, 64\]"),
        (set_config(group_size=16), "g_idx in model.safetensors does not put 16 inputs in each"),
        (set_config(quant_method="awq"), "qweight in model.safetensors has the shape"),
        (set_config(quant_method="fp8"), "down_proj in model.safetensors lacks its weight"),
        (
            lambda f: checkpoints.edit_json(f / "config.json", quantization_config=None),
            "scales, but config.json does not say how it is quantised",
        ),
        (set_tensor(f"{UP}.scales", lambda t: None), f"{UP} in model.safetensors lacks its scales"),
        (set_tensor(f"{UP}.scales", lambda t: t / 0), "safetensors has scales that are not finite"),
        (set_tensor(f"{UP}.qzeros", torch.Tensor.float), "is float32, but the config calls for"),
        (set_tensor(f"{UP}.qweight", lambda t: None), f"lacks 1 weights, such as {UP}.weight"),
        (set_tensor(f"{UP}.bias", lambda t: t + 1), f"has {UP}.bias, for which the config has no"),
        (set_tensor("model.norm.weight", lambda t: t[1:]), r"norm.weight in .* the shape \[63\]"),
    ],
)
def test_a_damaged_checkpoint_gets_one_line(folder, damage, problem):
    damage(folder)
    with pytest.raises(
        FatalError, match=f"^cannot load the model {folder}: .*({problem})"
    ) as error:
        models.load(str(folder), kernel="portable")
    assert "\n" not in str(error.value)
