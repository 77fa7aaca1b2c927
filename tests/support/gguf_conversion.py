"""What llama.cpp's converter makes of a model: its metadata, its tensors' names and values."""

import gguf
import torch

_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
_PAIRED = ("granite", "llama", "mistral3", "smollm3")
# Names that `gguf`'s table knows only in another form.
_RENAMED = {
    "dt_bias": "dt_proj.bias",
    "correction_bias": "correction.bias",
    "_proj_bias": "_proj.bias",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
}
_SUFFIXES = (".weight", ".bias", ".scale")


def architecture_of(model):
    return _ARCHITECTURES.get(model.config.model_type, model.config.model_type)


def sizes(model):
    """Gives the architecture's own keys. Those that the model has no value for are None."""
    config = model.config.to_dict()
    config |= {key: config[own] for key, own in model.config.attribute_map.items() if own in config}
    has = config.get
    ropes = has("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    head_dim = has("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    is_scaled = rope.get("rope_type") in ("linear", "yarn")
    slides = [kind == "sliding_attention" for kind in has("layer_types") or ()]
    lists_windows = architecture_of(model) in ("gemma4", "olmo2") and slides
    values = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": has("intermediate_size") or 4 * config["hidden_size"],
        "expert_count": has("num_local_experts") or has("num_experts"),
        "expert_used_count": has("num_experts_per_tok") or has("top_k_experts"),
        "expert_feed_forward_length": has("moe_intermediate_size"),
        "expert_shared_feed_forward_length": has("shared_expert_intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": has("num_key_value_heads"),
        "attention.key_length": has("head_dim"),
        "attention.layer_norm_rms_epsilon": has("rms_norm_eps"),
        "attention.layer_norm_epsilon": has("layer_norm_epsilon"),
        "attention.sliding_window": has("sliding_window"),
        "attention.sliding_window_pattern": slides if lists_windows else None,
        "attention.rope_pattern": [bool(flag) for flag in has("no_rope_layers", ())] or None,
        "attention.scale": has("attention_multiplier"),
        "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        "embedding_scale": has("embedding_multiplier"),
        "residual_scale": has("residual_multiplier"),
        "logit_scale": has("logits_scaling"),
        "attn_logit_softcapping": has("attn_logit_softcapping"),
        "final_logit_softcapping": has("final_logit_softcapping"),
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": rope.get("rope_theta"),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "rope.scaling.type": rope["rope_type"] if is_scaled else None,
        "rope.scaling.factor": rope["factor"] if is_scaled else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
        "rope.scaling.yarn_truncate": rope.get("truncate"),
        "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        "rope.scaling.attn_factor": rope.get("attention_factor"),
    }
    own_sizes = _OWN_SIZES.get(architecture_of(model))
    return values | (own_sizes(model) if own_sizes else {})


def _qwen3_5_sizes(model):
    config = model.config
    return {
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _gemma4_sizes(model):
    config = model.config
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    return {
        "feed_forward_length": [layer.mlp.intermediate_size for layer in model.model.layers],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "rope.dimension_count": layers[-1].head_dim,
    }


def _glm4_moe_sizes(model):
    config = model.config
    return {
        "expert_shared_count": config.n_shared_experts,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
    }


_OWN_SIZES = {
    "glm4moe": _glm4_moe_sizes,
    "gemma4": _gemma4_sizes,
    "gpt-oss": lambda model: {"expert_feed_forward_length": model.config.intermediate_size},
    "qwen35": _qwen3_5_sizes,
    "qwen35moe": _qwen3_5_sizes,
}


def rope_factors(model):
    if architecture_of(model) == "gemma4":
        turns = model.model.rotary_emb.full_attention_inv_freq > 0
        return {"rope_freqs.weight": torch.where(turns, 1.0, 1e30)}
    rope = getattr(model.config, "rope_parameters", {})
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        return {"rope_freqs.weight": plain / scaled}
    ranges = [name for name in ("short", "long") if f"{name}_factor" in rope]
    return {f"rope_factors_{n}.weight": torch.tensor(rope[f"{n}_factor"]) for n in ranges}


def views(model):
    """Yields each tensor's GGUF name, by `gguf`'s own table, and a view of it in the model."""
    architecture = architecture_of(model)
    number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        is_gpt_oss_stack = architecture == "gpt-oss" and tensor.dim() == 3
        is_conv1d = ".c_" in name and tensor.dim() == 2
        parts = {name: tensor.mT if is_conv1d or is_gpt_oss_stack else tensor}
        if "experts.gate_up_proj" in name and architecture != "gemma4":
            whole = parts[name]
            is_interleaved = architecture == "gpt-oss"
            gate, up = (whole[:, ::2], whole[:, 1::2]) if is_interleaved else whole.chunk(2, 1)
            parts = {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
        for part, view in parts.items():
            whole_name = part if part.endswith((*_SUFFIXES, "A_log")) else f"{part}.weight"
            yield table.get_name(whole_name, _SUFFIXES), view


def convert(model, name, weight):
    """Gives the values that a file has for one of `views`."""
    architecture = architecture_of(model)
    if architecture.startswith("qwen35"):
        return _convert_qwen3_5(model.config, name, weight)
    if architecture in ("gemma2", "gemma3") and name.endswith("norm.weight"):
        return weight + 1
    if architecture in _PAIRED and name.split(".")[-2] in ("attn_q", "attn_k"):
        head_dim = model.model.layers[0].self_attn.head_dim
        return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return weight


def _convert_qwen3_5(config, name, weight):
    num_heads = config.linear_num_value_heads
    step = num_heads // config.linear_num_key_heads

    def dealt(values):
        heads = values.chunk(num_heads)
        return torch.cat([head for first in range(step) for head in heads[first::step]])

    num_values = num_heads * config.linear_value_head_dim
    match name.removesuffix(".weight").split(".", 2)[-1]:
        case "attn_qkv" | "ssm_conv1d":
            return torch.cat([weight[:-num_values], dealt(weight[-num_values:])]).flatten(1)
        case "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_dt.bias":
            return dealt(weight)
        case "ssm_a":
            return dealt(-weight.exp())
        case "ssm_out":
            return dealt(weight.T).T
        case "ffn_gate_inp_shexp":
            return weight[0]  # as llama-quantize leaves it
        case other:
            return weight + 1 if other.endswith("norm") and other != "ssm_norm" else weight
