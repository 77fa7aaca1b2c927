"""Qwen2 and Qwen3, and Qwen3.5 with its recurrent layers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from specfleet_common.model.gguf.architectures import layers, sizes
from specfleet_common.model.gguf.architectures.expected import (
    PLUS_ONE,
    UNCHANGED,
    Architecture,
    Changes,
    Expected,
    Shuffle,
    Values,
    module,
)
from specfleet_common.model.gguf.file import GgufFile


def _qwen3(file: GgufFile, model_type: str = "qwen3") -> Values:
    has_bias = sizes.has_attention_bias(file)
    return sizes.decoder_values(file, model_type) | {"attention_bias": has_bias}


def _qwen3_moe(file: GgufFile) -> Values:
    width = file.positive(".expert_feed_forward_length", int)
    experts = sizes.expert_values(file) | {"moe_intermediate_size": width, "norm_topk_prob": True}
    return _qwen3(file, "qwen3_moe") | experts


def _qwen3_5(file: GgufFile) -> Values:
    width = file.positive(".feed_forward_length", int)
    return _hybrid_values(file, "qwen3_5_text") | {"intermediate_size": width}


def _qwen3_5_moe(file: GgufFile) -> Values:
    return {
        **_hybrid_values(file, "qwen3_5_moe_text"),
        **sizes.expert_values(file, "num_experts"),
        "moe_intermediate_size": file.positive(".expert_feed_forward_length", int),
        "shared_expert_intermediate_size": file.positive(".expert_shared_feed_forward_length", int),
    }


def _hybrid_values(file: GgufFile, model_type: str) -> Values:
    """Gives Qwen3.5's config without its MLP. RoPE's sections matter only to images."""
    values = sizes.attention_values(file, model_type, rotates_part=True)
    values["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # or it would be 0.25
    listed = ".attention.recurrent_layers"
    key = listed if file.has_array(listed) else ".full_attention_interval"
    recurs = sizes.pattern(file, key, period=4)
    key_heads = file.positive(".ssm.group_count", int)
    value_heads = file.positive(".ssm.time_step_rank", int)
    width = file.positive(".ssm.inner_size", int)
    if value_heads % key_heads or width % value_heads:
        raise file.refusal(
            f"cannot have {value_heads} value heads in a width of {width} "
            f"with {key_heads} key heads"
        )
    attending = [index for index, is_recurrent in enumerate(recurs) if not is_recurrent]
    return values | {
        "layer_types": ["linear_attention" if r else "full_attention" for r in recurs],
        "attention_bias": any(sizes.has_attention_bias(file, index) for index in attending),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.positive(".ssm.state_size", int),
        "linear_value_head_dim": width // value_heads,
        "linear_conv_kernel_dim": file.positive(".ssm.conv_kernel", int),
    }


def _layer(config: Values, index: int) -> Iterator[Expected]:
    is_qwen2 = config["model_type"] == "qwen2"
    yield from layers.norms(config, layers.TWO_NORMS)
    yield from layers.attention(config, has_qkv_bias=is_qwen2)
    if not is_qwen2:
        yield from layers.head_norms(config)
    if count := config.get("num_local_experts"):
        yield from layers.mixture(config, count, config["moe_intermediate_size"])
    else:
        yield from layers.mlp(config, config["intermediate_size"])


def _hybrid_layer(config: Values, index: int) -> Iterator[Expected]:
    yield from layers.norms(config, layers.RENAMED_NORMS, PLUS_ONE)
    if config["layer_types"][index] == "linear_attention":
        for tensor in _recurrence(config):
            yield replace(tensor, name=f"linear_attn.{tensor.name}")
    else:
        yield from layers.attention(config, is_gated=True)
        yield from layers.head_norms(config, PLUS_ONE)
    if count := config.get("num_experts"):
        shared_width = config["shared_expert_intermediate_size"]
        yield from layers.mixture(config, count, config["moe_intermediate_size"])
        yield from layers.mlp(config, shared_width, "mlp.shared_expert", "_shexp")
        gate_shape = (1, config["hidden_size"])
        yield from module("ffn_gate_inp_shexp", "mlp.shared_expert_gate", gate_shape)
    else:
        yield from layers.mlp(config, config["intermediate_size"])


def mtp_tensors(config: Values, *, has_norm: bool) -> Iterator[Expected]:
    """Yields the first MTP layer's. Without a final norm of its own, it has the model's."""
    width = config["hidden_size"]
    block = f"blk.{config['num_hidden_layers']}"
    for tensor in _hybrid_layer(config | {"layer_types": ["full_attention"]}, 0):
        yield replace(tensor, stored=f"{block}.{tensor.stored}", name=f"layers.0.{tensor.name}")
    yield from module(f"{block}.nextn.eh_proj", "fc", (width, 2 * width))
    norms = {
        f"{block}.nextn.enorm": "pre_fc_norm_embedding",
        f"{block}.nextn.hnorm": "pre_fc_norm_hidden",
        f"{block}.nextn.shared_head_norm" if has_norm else "output_norm": "norm",
    }
    yield from layers.norms(config, norms, PLUS_ONE)
    for copy in ("embed_tokens", "shared_head_head"):  # of the model's two ends
        shape = (config["vocab_size"], width)
        yield Expected(f"{block}.nextn.{copy}.weight", copy, shape, is_spare=True)


def _recurrence(config: Values) -> Iterator[Expected]:
    """transformers has a key head's value heads side by side. A file has each one's first first."""
    width = config["hidden_size"]
    key_heads = config["linear_num_key_heads"]
    value_heads = config["linear_num_value_heads"]
    value_dim = config["linear_value_head_dim"]
    values = value_heads * value_dim
    channels = 2 * key_heads * config["linear_key_head_dim"] + values

    def shuffled(size: int, start: int = 0) -> Changes:
        shuffle = Shuffle(key_heads, value_heads // key_heads, size, start)
        return Changes(shuffle) if 1 < key_heads < value_heads else UNCHANGED

    by_head = shuffled(1)
    by_value = shuffled(value_dim)
    by_channel = shuffled(value_dim, channels - values)
    taps = config["linear_conv_kernel_dim"]
    yield from module("attn_qkv", "in_proj_qkv", (channels, width), by_channel)
    yield from module("attn_gate", "in_proj_z", (values, width), by_value)
    yield from module("ssm_beta", "in_proj_b", (value_heads, width), by_head)
    yield from module("ssm_alpha", "in_proj_a", (value_heads, width), by_head)
    yield from module(
        "ssm_conv1d", "conv1d", (channels, taps), replace(by_channel, is_squeezed=True)
    )
    yield Expected("ssm_dt.bias", "dt_bias", (value_heads,), by_head)
    yield Expected("ssm_a", "A_log", (value_heads,), replace(by_head, values="minus exp"))
    yield from module("ssm_norm", "norm", (value_dim,))
    yield from module("ssm_out", "out_proj", (width, values), Changes(inputs=by_value.outputs))


_TENSORS = partial(layers.decoder, layer=_layer)
_HYBRID_TENSORS = partial(layers.decoder, layer=_hybrid_layer, norm_changes=PLUS_ONE)
ARCHITECTURES = {
    "qwen2": Architecture(("qwen2",), partial(sizes.decoder_values, model_type="qwen2"), _TENSORS),
    "qwen3": Architecture(("qwen3",), _qwen3, _TENSORS),
    "qwen3moe": Architecture(("qwen3_moe",), _qwen3_moe, _TENSORS),
    "qwen35": Architecture(("qwen3_5_text",), _qwen3_5, _HYBRID_TENSORS),
    "qwen35moe": Architecture(("qwen3_5_moe_text",), _qwen3_5_moe, _HYBRID_TENSORS),
}
