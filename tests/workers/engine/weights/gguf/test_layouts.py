"""However a converter lays a model out, we read the weights that transformers has."""

import pytest
import torch

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.weights.gguf.source import GgufSource
from specfleet_workers.engine.weights.quantised import QuantisedMatrix
from specfleet_workers.engine.weights.skeleton import split_stack, stacks_in
from tests.support import gguf_files, models

# So that every matrix's rows are whole blocks of 32.
BLOCKS = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}
JOINS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def source_of(name):
    card = load_card(TargetSettings(model_name=name))
    return GgufSource(card.gguf, card.config, ATTENTION)


def assert_weights(source, model):
    expected = model.state_dict()
    for stack in stacks_in(model, expected):
        expected |= split_stack(model, stack, expected.pop(stack))
    found = {
        name: weight.dense() if isinstance(weight, QuantisedMatrix) else weight
        for name, weight in source.tensors.items()
    }
    torch.testing.assert_close(found, dict(expected), atol=3e-7, rtol=0)  # norms had 1 added


def joined(model):
    """Gives the `tensors` for `save` that join all that a converter can."""
    tensors = gguf_files.converted(model)
    changed = {}
    for whole, parts in JOINS.items():
        for first in (name for name in tensors if f".{parts[0]}." in name):
            names = [first.replace(parts[0], part) for part in parts]
            axis = int(whole.endswith("exps"))
            changed[first.replace(parts[0], whole)] = torch.cat([tensors[n] for n in names], axis)
            changed |= dict.fromkeys(names)
    return changed


@pytest.mark.parametrize(
    ("family", "sizes", "kind"),
    [
        ("qwen3_5_moe_text", BLOCKS, "F32"),
        ("qwen3_5_moe_text", BLOCKS, "Q4_0"),
        ("gpt_oss", {}, "MXFP4"),
        ("llama", {"attention_bias": True}, "Q8_0"),
    ],
)
def test_joined_tensors_are_taken_apart(tmp_path, family, sizes, kind):
    model = models.random_model(family, **sizes)
    name = gguf_files.save(model, tmp_path / "m.gguf", kind, tensors=joined(model))
    assert_weights(source_of(name), gguf_files.as_stored(model, kind))


def test_qwen3_5s_mtp_layer_is_passed_over_and_older_files_have_an_interval(tmp_path):
    model = models.random_model("qwen3_5_text", layer_types=None, full_attention_interval=2)
    sizes = {
        "block_count": 5,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": None,
        "full_attention_interval": 2,
    }
    name = gguf_files.save(
        model,
        tmp_path / "m.gguf",
        metadata={f"qwen35.{key}": value for key, value in sizes.items()},
        tensors={f"blk.4.{part}.weight": torch.ones(80) for part in ("attn_norm", "nextn.enorm")},
    )
    assert_weights(source_of(name), model)


def test_gemma4s_keys_for_layers_that_share_are_passed_over(tmp_path):
    model = models.random_model("gemma4_text")
    tensors = gguf_files.converted(model)
    parts = ("attn_k", "attn_v", "attn_k_norm")
    spare = {f"blk.4.{part}.weight": tensors[f"blk.2.{part}.weight"] for part in parts}
    assert_weights(source_of(gguf_files.save(model, tmp_path / "m.gguf", tensors=spare)), model)


def test_a_state_that_would_grow_is_refused(tmp_path):
    model = models.random_model("qwen3_5_text")
    name = gguf_files.save(model, tmp_path / "m.gguf", tensors={"blk.1.ssm_a": torch.ones(6)})
    with pytest.raises(FatalError, match=r"is damaged: blk\.1\.ssm_a is not all negative"):
        models.load(name)
