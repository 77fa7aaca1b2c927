"""Which configs are of EAGLE-3, DFlash or their relatives, and which targets they fit."""

import json
from dataclasses import replace

import pytest
from transformers import AutoConfig

from specfleet_common.model.card import ModelCard, ModelIdentity, load_card
from specfleet_common.model.heads.card import is_head, load_head_card
from specfleet_common.settings import TargetSettings
from tests.support.heads.dflash import DFlash
from tests.support.heads.eagle3 import Eagle3

TAPS = "eagle_aux_hidden_state_layer_ids"
LAYER = {
    "model_type": "llama",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
    "vocab_size": 151_936,
}
ORIGINAL = LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 32_000}
Z_LAB = LAYER | {
    "architectures": ["DFlashDraftModel"],
    "num_target_layers": 40,
    "dflash_config": {"target_layer_ids": [1, 19, 37], "mask_token_id": 151_669},
}
EAGLE3 = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER}
DFLASH = EAGLE3 | {
    "speculators_model_type": "dflash",
    "aux_hidden_state_layer_ids": [1, 19, 37],
    "mask_token_id": 151_669,
}


def target(name="Qwen/Qwen3-14B", model_type="qwen3", num_tokens=151_669, **changes):
    sizes = {"hidden_size": 5120, "num_hidden_layers": 40, "vocab_size": 151_936} | changes
    config = AutoConfig.for_model(model_type, **sizes)
    return ModelCard(ModelIdentity(name, "", ""), config, None, num_tokens, 4096, (), {})


def made_for(name, architecture):
    verifier = {"name_or_path": name, "architectures": [architecture]}
    return EAGLE3 | {"speculators_config": {"verifier": verifier}}


def dflash_with(**options):
    return Z_LAB | {"dflash_config": Z_LAB["dflash_config"] | options}


@pytest.fixture
def read(tmp_path):
    def read(values, card=None):
        (tmp_path / "config.json").write_text(json.dumps(values))
        assert is_head(str(tmp_path), None)
        return load_head_card(str(tmp_path), None, card or target())

    return read


def test_a_model_is_no_head(tiny):
    assert not is_head(tiny, None)
    with pytest.raises(ValueError, match="not that of a head"):
        load_head_card(tiny, None, target())


@pytest.mark.parametrize(
    ("values", "taps"),
    [
        (ORIGINAL, (2, 20, 37)),
        (LAYER | {"architectures": ["Eagle3LlamaForCausalLM"]}, (2, 20, 37)),
        (ORIGINAL | {"eagle_config": {TAPS: [1, 19, 36]}}, (2, 20, 37)),
        (ORIGINAL | {"eagle_config": {TAPS: [2, 19, 36]}}, (2, 19, 36)),
        (ORIGINAL | {"eagle_config": {TAPS: []}, TAPS: None}, (2, 20, 37)),
        (ORIGINAL | {"eagle_config": {TAPS: [1, 2, 3]}, TAPS: [24, 30, 40]}, (24, 30, 40)),
        (EAGLE3, (2, 20, 37)),
        (EAGLE3 | {TAPS: [1, 19, 36, 38]}, (1, 19, 36, 38)),
        (Z_LAB, (2, 20, 38)),
        (DFLASH, (1, 19, 37)),
    ],
)
def test_each_layout_numbers_the_targets_layers_in_its_way(read, values, taps):
    assert read(values).taps == taps


def test_what_a_config_keeps_of_its_targets_changes_nothing(read):
    mrope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    kept = {"sliding_window": 512, "use_sliding_window": False, "rope_scaling": mrope}
    config = read(ORIGINAL | kept | {"rope_theta": 1e6, "layer_types": None}).config
    assert config.windows == [None]
    assert config.rope == {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 1}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        *(
            (EAGLE3 | {"speculators_model_type": kind}, f"the kind '{kind}' is not supported")
            for kind in ("eagle", "peagle", "dspark", "dflash2", "xpress")
        ),
        *(
            (Z_LAB | {"architectures": [kind]}, f"the kind '{kind}' is not supported")
            for kind in ("DSparkDraftModel", "DFlash2DraftModel", "Eagle3DeepseekV3ForCausalLM")
        ),
        (ORIGINAL | {"num_hidden_layers": 2}, "with 2 layers of EAGLE-3 is not supported"),
        (ORIGINAL | {"ptd_token_id": 9}, "P-EAGLE"),
        (ORIGINAL | {"eagle_config": {"parallel_draft_step": 3}}, "P-EAGLE"),
        (ORIGINAL | {"eagle_config": {"use_last_layernorm": False}}, "EAGLE 1 or 2"),
        (ORIGINAL | {"quantization_config": {"quant_method": "fp8"}}, "quantised safetensors"),
        (ORIGINAL | {"hidden_act": "gelu"}, "the activation 'gelu'"),
        (ORIGINAL | {"rope_scaling": {"type": "su"}}, "the RoPE scaling 'su'"),
        (EAGLE3 | {"transformer_layer_config": LAYER | {"model_type": "gemma2"}}, "of 'gemma2'"),
        (dflash_with(projector_type="domino"), "the projector 'domino'"),
        (dflash_with(conv_kernel_size=2), "DFlash2"),
        (dflash_with(attention_sink_bias=True), "attention sinks"),
        (Z_LAB | {"rope_is_neox_style": False}, "neighbouring pairs"),
        (Z_LAB | {"layer_types": ["linear_attention"]}, "the type 'linear_attention'"),
        # These are damaged.
        (ORIGINAL | {"hidden_size": None}, "hidden_size in its config is required"),
        (ORIGINAL | {"num_attention_heads": 0}, "num_attention_heads in its config should be"),
        (ORIGINAL | {"num_key_value_heads": 7}, "cannot have 40 heads of 128 with 7 KV heads"),
        (ORIGINAL | {"rope_parameters": {"partial_rotary_factor": 2}}, "cannot turn 2 of a head"),
        (ORIGINAL | {TAPS: "2,3"}, f"{TAPS} in its config should be"),
        (ORIGINAL | {"eagle_config": [1]}, "eagle_config in its config should be an object"),
        (Z_LAB | {"block_size": 10**9}, "block_size in its config should be less"),
        (Z_LAB | {"num_hidden_layers": 2, "layer_types": ["full_attention"]}, "fewer layer_types"),
        (dflash_with(mask_token_id=None), "mask_token_id in its config is required"),
        (dflash_with(mask_token_id=151_936), "token 151936, is outside the vocabulary"),
        (dflash_with(target_layer_ids=[]), "names none of the target's layers"),
    ],
)
def test_a_head_that_cannot_run_is_refused_with_the_cause(read, values, cause):
    with pytest.raises(ValueError, match=cause):
        read(values)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (ORIGINAL | {"hidden_size": 2560}, "hidden states of 2560 numbers, not 5120"),
        (ORIGINAL | {"target_hidden_size": 4096}, "hidden states of 4096 numbers, not 5120"),
        (ORIGINAL | {"vocab_size": 128_256}, "128256 tokens, not 151936"),
        (EAGLE3 | {TAPS: [2, 32, 61]}, "the target has 40"),
        (Z_LAB | {"num_target_layers": 39}, "has 39 layers, not 40"),
        (made_for("a", "Qwen2ForCausalLM"), "a 'Qwen2ForCausalLM', not a 'qwen3'"),
        (made_for("a", "Qwen3MoeForCausalLM"), "a 'Qwen3MoeForCausalLM', not a 'qwen3'"),
        (made_for("Qwen/Qwen3-32B", "Qwen3ForCausalLM"), "its target is 'Qwen/Qwen3-32B'"),
    ],
)
def test_a_head_of_another_target_is_refused(read, values, cause):
    with pytest.raises(ValueError, match=f"another target than Qwen/Qwen3-14B: .*{cause}"):
        read(values)


@pytest.mark.parametrize(
    ("verifier", "architecture", "changes"),
    [
        ("Qwen/Qwen3-14B", "Qwen3ForCausalLM", {"name": "/data/7b/mine/"}),
        ("Qwen/Qwen3-14B", "Qwen3ForCausalLM", {"name": "a/qwen3_14b-GGUF:Q4_K_M"}),
        ("Qwen/Qwen3-1.7B", "Qwen3ForCausalLM", {"name": "qwen3-1_7b-8bit"}),
        ("Qwen/Qwen3-30B-A3B", "Qwen3ForCausalLM", {"name": "a/Pruned-25B-A3B"}),
        ("Qwen/Qwen3-14B", "LlamaForCausalLM", {}),
        ("Qwen/Qwen3-14B", "SomeWrapper", {"num_tokens": 152_000, "vocab_size": 152_000}),
        ("/gone/3b1f9c", "Qwen3ForCausalLM", {"vocab_size": 151_669}),
        ("a", "Qwen3_5ForConditionalGeneration", {"model_type": "qwen3_5_text"}),
        ("a", "Gemma4ForConditionalGeneration", {"model_type": "gemma4_unified_text"}),
    ],
)
def test_a_copy_or_a_fine_tune_of_its_target_passes(read, verifier, architecture, changes):
    assert read(made_for(verifier, architecture), target(**changes)).taps == (2, 20, 37)


def test_a_target_whose_embedding_is_narrower_than_its_layers_takes_no_head(read):
    assert read(ORIGINAL, target(model_type="opt"))
    with pytest.raises(ValueError, match=r"an embedding of 5120 numbers, not 512$"):
        read(ORIGINAL, target(model_type="opt", word_embed_proj_dim=512))


def test_a_gguf_target_may_be_of_any_family_that_its_architecture_stands_for(read):
    values = made_for("a", "MistralForCausalLM")
    llama = target(model_type="llama")
    assert read(values, replace(llama, gguf=object())).taps == (2, 20, 37)
    with pytest.raises(ValueError, match="another target"):
        read(values, llama)


@pytest.mark.parametrize(
    ("kind", "metadata", "cause"),
    [
        (Eagle3, {"target_layers": None}, "lacks the key eagle3.target_layers"),
        (Eagle3, {"target_layers": [1, 2, 3]}, "another target"),
        (Eagle3, {"target_hidden_size": 128}, "another target"),
        (DFlash, {"tokenizer.ggml.mask_token_id": None}, "lacks the key tokenizer.ggml.mask"),
        (DFlash, {"lilicorr.hidden_size": 8}, "LiLiCorr"),
        (DFlash, {"attention.value_scale": 0.7}, "rescaled attention"),
        (DFlash, {"attention.kv_lora_rank": 8}, "latent attention"),
    ],
)
def test_a_gguf_head_is_refused_likewise(tiny, kind, metadata, cause, tmp_path):
    name = kind(tiny, [1, 2]).save_gguf(tmp_path / "head.gguf", **metadata)
    assert is_head(name, None)
    with pytest.raises(ValueError, match=cause):
        load_head_card(name, None, load_card(TargetSettings(model_name=tiny)))
