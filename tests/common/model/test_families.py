"""The table of families, what it refuses, and the manual's copy of both."""

import json
import re
from pathlib import Path

import pytest
from transformers import CONFIG_MAPPING, AutoConfig

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.model.families import FAMILIES, check_supported, context_length
from specfleet_common.model.gguf.config import GGUF_MODEL_TYPES
from specfleet_common.model.layer_states import PagedState, layer_states
from specfleet_common.model.unserved import UNSERVED
from specfleet_common.settings import TargetSettings
from tests.support import models
from tests.support.every_family import CONFIGS, NOT_SPLIT

MANUAL = Path(__file__).parents[3] / "docs" / "models.md"
PHIMOE_YARN = CONFIGS["qwen3"]["rope_parameters"] | {"short_mscale": 1.2, "long_mscale": 1.6}


def table_under(heading):
    section = MANUAL.read_text().partition(f"\n## {heading}\n")[2].partition("\n#")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in row] for row in rows[2:]]


def test_every_type_has_a_tiny_model():
    assert list(CONFIGS) == list(FAMILIES)
    assert len(FAMILIES) >= 40


def test_no_two_sizes_of_a_tiny_model_are_equal():
    is_size = re.compile(
        r"size$|dim$|heads$|experts$|per_tok$|window$|_layers$|^n_(embd|inner|head)"
    )
    # These count parts of others, or have to match the vocabulary.
    bound = {"num_kv_shared_layers", "num_shared_experts", "vocab_size_per_layer_input"}
    for family, values in CONFIGS.items():
        sizes = [v for k, v in values.items() if is_size.search(k) and k not in bound]
        sizes = [size for size in sizes if isinstance(size, int)]
        assert len(set(sizes)) == len(sizes) >= 3, family


def test_the_manual_lists_each_type_as_the_code_has_it():
    def word(holds):
        return "yes" if holds else "no"

    assert [(row[0], *row[2:5]) for row in table_under("The types")] == [
        (f"`{name}`", *map(word, (row.is_native, name in GGUF_MODEL_TYPES, name not in NOT_SPLIT)))
        for name, row in FAMILIES.items()
    ]
    assert f"serves {len(FAMILIES)} types" in MANUAL.read_text()
    assert [row[0] for row in table_under("What is refused")] == list(UNSERVED)


def test_each_refused_type_is_one_of_transformers_and_has_one_reason():
    refused = " ".join(UNSERVED.values()).split()
    assert len(set(refused)) == len(refused)
    assert set(refused) <= CONFIG_MAPPING.keys() - FAMILIES.keys()


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("mamba2", "it has state-space layers"),
        ("deepseek_v3", "it has latent attention"),
        ("bloom", r"it biases attention by distance \(ALiBi\)"),
        ("bert", "it is an encoder"),
        ("t5", "it is built to follow an encoder"),
        ("dbrx", "it has not been tested against transformers"),
    ],
)
def test_another_type_is_refused_from_its_config_alone(model_type, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(
        FatalError, match=f"architecture '{model_type}' is not supported: {reason}$"
    ):
        load_card(TargetSettings(model_name=str(tmp_path)))


@pytest.mark.parametrize(
    ("family", "options", "problem"),
    [
        ("granite", {"is_causal": False}, "not causal"),
        ("gemma", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma4_unified_text", {"use_bidirectional_attention": "all"}, "not causal"),
        ("ministral", {"layer_types": ["linear_attention"] * 3}, "its linear_attention layers"),
        ("llama4_text", {"layer_types": ["sliding_attention"] * 3}, "its sliding_attention layers"),
        ("qwen2_moe", {"use_sliding_window": False}, "its sliding_window is 0"),
        ("qwen3_next", {"hidden_act": "gelu"}, "the activation gelu, not silu"),
        ("qwen3_5_text", {"linear_num_value_heads": 2}, "no multiple of its linear_num_key_heads"),
        ("mixtral", {"num_experts_per_tok": 11}, "uses 11 experts of 10"),
        ("gemma4_text", {"num_experts": 5, "top_k_experts": 6}, "uses 6 experts of 5"),
        ("olmo2", {"per_layer_config": {1: {"num_key_value_heads": 1}}}, "per_layer_config"),
        ("phimoe", {"rope_parameters": PHIMOE_YARN}, "scaling 'yarn'"),
    ],
)
def test_an_option_that_would_give_wrong_logits_is_refused(family, options, problem):
    check_supported(AutoConfig.for_model(family, **copied(CONFIGS[family])))
    with pytest.raises(ValueError, match=problem):
        check_supported(AutoConfig.for_model(family, **copied(CONFIGS[family] | options)))


def copied(values):
    """transformers changes the lists and dicts that it is given."""
    return json.loads(json.dumps(values))


def test_keys_that_a_familys_layers_never_read_change_nothing():
    stray = {"sliding_window": 4, "layer_types": ["linear_attention"] * 3}
    config = AutoConfig.for_model(
        "seed_oss", **CONFIGS["seed_oss"], **stray, num_kv_shared_layers=1
    )
    assert layer_states(config) == [PagedState(2, 32, None)] * 3


def yarn(factor, original=None):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": factor}
    return rope | ({"original_max_position_embeddings": original} if original else {})


PLAIN = {"rope_type": "default", "rope_theta": 1e4}
DYNAMIC = PLAIN | {"rope_type": "dynamic", "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "stated", "rope", "length"),
    [
        ("qwen2", 32_768, yarn(4.0, 32_768), 131_072),
        ("qwen2", 32_768, yarn(4.0), 131_072),
        ("qwen3", 40_960, yarn(4.0, 32_768), 131_072),
        ("qwen3", 262_144, yarn(2.0, 32_768), 262_144),
        ("gpt_oss", 131_072, yarn(32.0, 4096), 131_072),
        ("qwen2", 32_768, DYNAMIC, 32_768),
        ("olmo3", 8192, {"full_attention": yarn(8.0, 8192), "sliding_attention": PLAIN}, 65_536),
        ("olmo3", 8192, {"full_attention": yarn(8.0, 8192), "sliding_attention": DYNAMIC}, 8192),
        ("olmo3", 8192, {"full_attention": PLAIN, "sliding_attention": yarn(8.0, 8192)}, 8192),
    ],
)
def test_yarn_stretches_the_original_context_once(family, stated, rope, length):
    values = copied({"max_position_embeddings": stated, "rope_parameters": rope})
    assert context_length(AutoConfig.for_model(family, **values)) == length


def test_a_stretched_context_leaves_the_identity_that_older_members_compare(tmp_path):
    """The digest is what release 112bfa9 gives for this config."""
    values = {"model_type": "qwen2", "max_position_embeddings": 32_768}
    values["rope_scaling"] = {"type": "yarn", "factor": 4.0}
    (tmp_path / "config.json").write_text(json.dumps(values))
    models.byte_level_tokenizer().save_pretrained(tmp_path)
    card = load_card(TargetSettings(model_name=str(tmp_path)))
    assert (card.max_context, card.identity.config) == (131_072, "3f6d1e29c17224ad")
