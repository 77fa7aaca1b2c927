"""GLM-4, and the mixtures from GLM-4.5 on."""

from collections.abc import Iterator
from functools import partial

from specfleet_common.model.gguf.architectures import layers, sizes
from specfleet_common.model.gguf.architectures.expected import Architecture, Expected, Values
from specfleet_common.model.gguf.file import GgufFile

_NORMS = layers.TWO_NORMS | {
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
}


def _glm4(file: GgufFile) -> Values:
    if file.has_array(".rope.dimension_sections"):  # the converter reorders their heads
        raise file.refusal("is of a GLM for images, which is not supported")
    return _values(file, "glm4")


def _glm4_moe(file: GgufFile) -> Values:
    return {
        **_values(file, "glm4_moe"),
        **sizes.expert_values(file, "n_routed_experts"),
        "moe_intermediate_size": file.positive(".expert_feed_forward_length", int),
        "n_shared_experts": file.positive(".expert_shared_count", int),
        "first_k_dense_replace": file.count(".leading_dense_block_count"),
        "n_group": file.count(".expert_group_count") or 1,
        "topk_group": file.count(".expert_group_used_count") or 1,
        "routed_scaling_factor": file.positive(".expert_weights_scale", float, 1.0),
        "norm_topk_prob": file.flag(".expert_weights_norm", False),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
    }


def _values(file: GgufFile, model_type: str) -> Values:
    values = sizes.decoder_values(file, model_type, rotates_part=True)
    values["rope_parameters"].setdefault("partial_rotary_factor", 1.0)  # or it would be 0.5
    return values | {"attention_bias": sizes.has_attention_bias(file)}


def _attention(config: Values) -> Iterator[Expected]:
    """Here `attention_bias` leaves the output's matrix out."""
    unbiased = config | {"attention_bias": False}
    return layers.attention(unbiased, has_qkv_bias=config["attention_bias"])


def _layer(config: Values, index: int) -> Iterator[Expected]:
    yield from layers.norms(config, _NORMS)
    yield from _attention(config)
    yield from layers.joined_mlp(config)


def _mixture_layer(config: Values, index: int) -> Iterator[Expected]:
    yield from layers.norms(config, layers.RENAMED_NORMS)
    yield from _attention(config)
    if config["use_qk_norm"]:
        yield from layers.head_norms(config)
    if index < config["first_k_dense_replace"]:
        yield from layers.mlp(config, config["intermediate_size"])
        return
    count = config["n_routed_experts"]
    inner = config["moe_intermediate_size"]
    shared_width = inner * config["n_shared_experts"]
    yield from layers.mixture(config, count, inner)
    yield Expected("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (count,))
    yield from layers.mlp(config, shared_width, "mlp.shared_experts", "_shexp")


ARCHITECTURES = {
    "glm4": Architecture(("glm4",), _glm4, partial(layers.decoder, layer=_layer)),
    "glm4moe": Architecture(
        ("glm4_moe",), _glm4_moe, partial(layers.decoder, layer=_mixture_layer)
    ),
}
