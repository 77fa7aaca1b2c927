"""Experts as the published checkpoints stack them, against transformers."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specfleet_common.errors import FatalError
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.weights.checkpoint import CheckpointSource
from specfleet_workers.engine.weights.experts import split_experts
from specfleet_workers.engine.weights.safetensors.choosing import open_checkpoint
from specfleet_workers.engine.weights.safetensors.restacked import RestackedSource
from tests.support import checkpoints, models
from tests.support.checkpoints import assert_weights, last_logits, open_source

PROMPT = list(range(10, 29))
EXPERTS = "model.layers.1.mlp.experts"


def write_stacks(model, folder, config, quantise):
    """`quantise` gives a stack's tensors, by suffix, and the weights that they stand for."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        parts = {"": tensor}
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parts, dense = quantise(tensor)
            tensor.copy_(dense)
        tensors |= {name + suffix: part for suffix, part in parts.items()}
    twin = models.save(model, folder / "twin")
    target = Path(shutil.copytree(twin, folder / "quantised"))
    checkpoints.save_tensors(tensors, target)
    checkpoints.edit_json(target / "config.json", quantization_config=config)
    return target, twin


def mxfp4(stack):
    count, inputs, outputs = stack.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
    scales[:, 0, 0] = 0  # the smallest, which no normal float holds
    dense = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, dense


def fp8(stack):
    scales = 0.001 * (1 + torch.rand(len(stack), stack.shape[1] // 16, stack.shape[2] // 16))
    spread = scales.repeat_interleave(16, 1).repeat_interleave(16, 2)
    codes = (stack / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales}, codes.float() * spread


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    folder = tmp_path_factory.mktemp("mxfp4")
    return write_stacks(models.random_model("gpt_oss"), folder, config, mxfp4)


def test_mxfp4_stays_in_4_bits_with_the_values_that_transformers_unpacks(gpt_oss):
    quantised, twin = gpt_oss
    source = open_source(quantised)
    assert source.tensors[f"{EXPERTS}.4.up_proj.weight"].read(0, 1).bits == 4
    dense = CheckpointSource(TargetSettings(model_name=twin), ATTENTION)
    assert_weights(source, split_experts(dense).tensors)
    expected = models.stock_logits(twin, PROMPT)
    logits = last_logits(models.load(str(quantised), kernel="portable"), PROMPT)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)
    logits = last_logits(models.load(str(quantised)), PROMPT)  # which may round the activations
    assert torch.cosine_similarity(logits, expected, 0) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("down_proj_scales", lambda t: None, "lacks its weight_scale"),
        ("down_proj_scales", lambda t: t * 0 + 255, "has scales that are not finite"),
        ("down_proj_scales", lambda t: t[:, 0, 0], r"has the shape \[5\], which is not one for"),
        ("gate_up_proj_blocks", lambda t: t[:, 2:], "has the shape .* but the config calls for"),
        ("gate_up_proj_bias", lambda t: t[1:], "lacks 2 weights"),
    ],
)
def test_a_damaged_stack_is_named(gpt_oss, tmp_path, name, change, problem):
    folder = shutil.copytree(gpt_oss[0], tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    if (changed := change(tensors.pop(f"{EXPERTS}.{name}"))) is not None:
        tensors[f"{EXPERTS}.{name}"] = changed
    checkpoints.save_tensors(tensors, folder)
    with pytest.raises(FatalError, match=problem):
        models.load(str(folder), kernel="portable")


@pytest.mark.slow
def test_stacks_in_fp8_give_the_logits_of_their_dense_twin(tmp_path):
    config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    quantised, twin = write_stacks(models.random_model("qwen3_5_moe_text"), tmp_path, config, fp8)
    logits = last_logits(models.load(str(quantised), kernel="portable"), PROMPT)
    torch.testing.assert_close(logits, models.stock_logits(twin, PROMPT), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("mixtral", {}), ("qwen3_moe", {"num_experts": 11, "tie_word_embeddings": True})],
)
def test_a_mapped_mixture_has_the_fingerprint_and_checksum_of_the_stacked_one(
    family, overrides, tmp_path
):
    model = models.random_model(family, **overrides).bfloat16()
    settings = TargetSettings(model_name=models.save(model, tmp_path))
    mapped = open_checkpoint(model.config, settings, ATTENTION, wants_split_experts=True)
    assert isinstance(mapped, RestackedSource)
    stacked = split_experts(CheckpointSource(settings, ATTENTION))
    assert_weights(mapped, stacked.tensors)
    found = []
    for source in (mapped, stacked):
        for name in list(source.tensors):
            source.release(name)
        found.append((source.fingerprint(torch.device("cpu"), torch.float32), str(source.checksum)))
    assert found[0] == found[1]
