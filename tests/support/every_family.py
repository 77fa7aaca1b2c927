"""A tiny model of every type that is served, with the options that published ones switch on.

No two sizes of a model are equal, unless its architecture makes them so.
"""

import re

import torch

from specfleet_common.model.families import FAMILIES
from tests.support import models

WINDOW = 7
_SPREAD = 0.12  # of the weights
_LAST_NORM = re.compile(r"\D*(norm|ln_f)\.weight")
_SLIDING = "sliding_attention"
_FULL = "full_attention"

_WIDTHS = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 6}
_PLAIN = _WIDTHS | {"intermediate_size": 160, "max_position_embeddings": 120}
_GROUPED = _PLAIN | {"num_key_value_heads": 2}
_LLAMA = _GROUPED | {"head_dim": 32}
_GPT = {"n_embd": 96, "n_layer": 3, "n_head": 6, "n_inner": 160, "n_positions": 120}

_BIASED = {"attention_bias": True}
_TIED = {"tie_word_embeddings": True}
_WINDOWED = {"sliding_window": WINDOW}
_MIXED = _WINDOWED | {"layer_types": [_SLIDING, _SLIDING, _FULL]}

_TOP = {"num_experts_per_tok": 4}
_LOCAL_EXPERTS = _TOP | {"num_local_experts": 10}
_EXPERTS = _TOP | {"num_experts": 10}
_NARROW = {"moe_intermediate_size": 128}
_GROUPED_ROUTER = _TOP | _NARROW | {"n_group": 5, "topk_group": 3, "routed_scaling_factor": 1.5}
_DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse", "sparse"]}


def _rope(kind, **values):
    return {"rope_type": kind, "rope_theta": 5e3} | values


# Positions on both sides of the original context are tested.
_YARN = _rope("yarn", factor=10.0, original_max_position_embeddings=12)
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN_IF_FULL = {"rope_parameters": {_FULL: _YARN, _SLIDING: _rope("default")}}
_LONGROPE = _rope("longrope", short_factor=[1.5] * 8, long_factor=[3.0] * 8, factor=1.5)
_LONGROPE |= {"original_max_position_embeddings": 80}
_NTK = {"rope_parameters": _rope("dynamic", alpha=50.0, factor=1.0)}

_GEMMA = _LLAMA | _MIXED | {"query_pre_attn_scalar": 24}
_CAPPED = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0}
_GEMMA4 = _LLAMA | _WINDOWED
_GEMMA4 |= {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
    "global_head_dim": 48,
    "final_logit_softcapping": 8.0,
    "use_bidirectional_attention": "vision",
}
_GRANITE = _GROUPED | _TIED
_GRANITE |= {
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.3,
}
_GRANITE_WINDOWS = _MIXED | {"layer_rope_theta": [5e3, 100.0, 0]}
_SHARED_MLP = {"shared_intermediate_size": 224}
_SHARED_EXPERT = _EXPERTS | _NARROW | {"shared_expert_intermediate_size": 224}
_DELTA_NET = _LLAMA | {
    "layer_types": ["linear_attention", "linear_attention", _FULL],
    "linear_conv_kernel_dim": 5,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
    "linear_num_key_heads": 7,
    "linear_num_value_heads": 14,
}
_SECTIONS = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
_QWEN3_5 = _DELTA_NET | {"rope_parameters": _rope("default", **_SECTIONS)}

CONFIGS = {
    "afmoe": _LLAMA | _MIXED | _EXPERTS | _NARROW | {"mup_enabled": True, "route_scale": 1.5},
    "apertus": _GROUPED | {"rope_parameters": _LLAMA3},
    "arcee": _LLAMA | {"rope_parameters": _YARN},
    "cohere": _GROUPED | {"use_qk_norm": True, "logit_scale": 0.8},
    "cohere2": _GROUPED | _MIXED | {"logit_scale": 0.8},
    "cohere2_moe": _LLAMA | _MIXED | _EXPERTS | {"logit_scale": 0.8, "num_shared_experts": 2},
    "cwm": _LLAMA | _MIXED | {"rope_parameters": _LLAMA3},
    "ernie4_5": _LLAMA | {"use_bias": True},
    "ernie4_5_moe": _GROUPED | _NARROW | {"moe_num_experts": 10, "moe_k": 4},
    "exaone": _LLAMA | {"rope_parameters": _LLAMA3},
    "exaone4": _LLAMA | _MIXED | {"rope_parameters": _LLAMA3},
    "exaone_moe": _LLAMA | _MIXED | _EXPERTS | _GROUPED_ROUTER,
    "flex_olmo": _GROUPED | _EXPERTS,
    "gemma": _LLAMA,
    "gemma2": _GEMMA | _CAPPED,
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA4
    | _NARROW
    | {"enable_moe_block": True, "num_experts": 10, "top_k_experts": 4}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 300},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm": _LLAMA,
    "glm4": _LLAMA,
    "glm4_moe": _LLAMA | _BIASED | _GROUPED_ROUTER | {"n_routed_experts": 10, "use_qk_norm": True},
    "gpt2": _GPT | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": _GPT,
    "gpt_neox": _PLAIN,
    "gpt_oss": _LLAMA | _MIXED | _LOCAL_EXPERTS | {"rope_parameters": _YARN, "swiglu_limit": 1.5},
    "gptj": _GPT | {"rotary_dim": 8},
    "granite": _GRANITE,
    "granite_swa": _GRANITE | _GRANITE_WINDOWS,
    "granitemoe": _GRANITE | _LOCAL_EXPERTS,
    "granitemoe_swa": _GRANITE | _GRANITE_WINDOWS | _LOCAL_EXPERTS | _SHARED_MLP,
    "granitemoeshared": _GRANITE | _LOCAL_EXPERTS | _SHARED_MLP,
    "helium": _GROUPED | {"head_dim": 16},
    "hunyuan_v1_dense": _LLAMA | _NTK,
    "hunyuan_v1_moe": _LLAMA | _NTK | {"num_experts": 10, "moe_topk": 4},
    "hy_v3": _LLAMA | _EXPERTS | _NARROW,
    "hyperclovax": _LLAMA | _GRANITE,
    "internlm3": _LLAMA | {"rope_parameters": _rope("dynamic", factor=6.0)},
    "jais2": _LLAMA,
    "llama": _LLAMA | {"rope_parameters": _LLAMA3},
    "llama4_text": _LLAMA
    | _LOCAL_EXPERTS
    | {"intermediate_size_mlp": 224, "moe_layers": [0, 2], "no_rope_layers": [1, 0, 1]}
    | {"attention_chunk_size": WINDOW, "floor_scale": 5, "attn_scale": 0.5},
    "mellum": _LLAMA | _MIXED | _EXPERTS | _NARROW | _DENSE_FIRST | _YARN_IF_FULL,
    "minimax_m2": _LLAMA | _LOCAL_EXPERTS | {"partial_rotary_factor": 0.5},
    "ministral": _LLAMA | _MIXED,
    "ministral3": _LLAMA | _WINDOWED | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "mistral": _LLAMA | _WINDOWED,
    "mixtral": _LLAMA | _WINDOWED | _LOCAL_EXPERTS,
    "nemotron": _LLAMA,
    "olmo": _GROUPED | {"clip_qkv": 1.5},
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | _MIXED | _YARN_IF_FULL,
    "olmoe": _GROUPED | _EXPERTS | {"clip_qkv": 1.5},
    "opt": _WIDTHS
    | {"ffn_dim": 160, "max_position_embeddings": 120, "word_embed_proj_dim": 64}
    | {"init_std": _SPREAD},
    "persimmon": _PLAIN,
    "phi": _GROUPED | {"qk_layernorm": True},
    "phi3": _GROUPED | _WINDOWED | {"partial_rotary_factor": 0.75},
    "phimoe": _GROUPED
    | _WINDOWED
    | _BIASED
    | {"num_local_experts": 10, "lm_head_bias": True}
    | {"rope_parameters": _LONGROPE | {"short_mscale": 1.2, "long_mscale": 1.6}},
    "qwen2": _GROUPED | _MIXED | _TIED | {"use_sliding_window": True},
    "qwen2_moe": _GROUPED | _MIXED | _SHARED_EXPERT | {"use_sliding_window": True},
    "qwen3": _LLAMA | {"rope_parameters": _YARN},
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED_EXPERT,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": _LLAMA | _EXPERTS | _NARROW | {"mlp_only_layers": [1], "norm_topk_prob": True},
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "seed_oss": _LLAMA,
    "smollm3": _GROUPED | _MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0, 1]},
    "solar_open": _LLAMA | _GROUPED_ROUTER | {"n_routed_experts": 10, "rope_parameters": _YARN},
    "stablelm": _GROUPED | {"qk_layernorm": True, "use_qkv_bias": True},
    "starcoder2": _GROUPED | _WINDOWED,
    "vaultgemma": _GEMMA | _CAPPED,
}

# The types that several ranks cannot share, with the cause that their refusal gives.
NOT_SPLIT = {
    **dict.fromkeys(
        ("gpt2", "gpt_bigcode", "hunyuan_v1_dense", "opt", "persimmon", "stablelm"),
        "transformers has no plan for splitting",
    ),
    **dict.fromkeys(
        ("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"),
        "the recurrent layers .* cannot be split",
    ),
}


@torch.no_grad()
def tiny_model(family, **overrides):
    values = {"initializer_range": _SPREAD} | CONFIGS[family] | overrides
    model = models.model_of(family, values).eval()
    for name, weight in model.named_parameters():
        # With gains of one sign, a head that is tied to the embedding only repeats its input.
        if _LAST_NORM.fullmatch(name):
            weight.normal_(-FAMILIES[family].norm_offset)
        elif weight.dim() == 2 and "norm" in name:  # Cohere's, for each head
            weight.normal_(1, 0.2)
        elif weight.dim() == 2:  # or an activation's mean adds up to one output for all tokens
            weight -= weight.mean(1, keepdim=True)
    return model
