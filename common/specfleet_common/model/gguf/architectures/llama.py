"""Llama, and the architectures that have its tensors."""

from collections.abc import Iterator
from functools import partial

from specfleet_common.model.gguf.architectures import layers, sizes
from specfleet_common.model.gguf.architectures.expected import Architecture, Expected, Values
from specfleet_common.model.gguf.file import GgufFile


def _llama(file: GgufFile) -> Values:
    """Mistral and Mixtral have this architecture too."""
    window = {"sliding_window": sizes.window(file)}
    if file.get(".expert_count", int):
        return sizes.decoder_values(file, "mixtral") | sizes.expert_values(file) | window
    if sizes.window(file):
        return sizes.decoder_values(file, "mistral") | window
    return _with_biases(file, "llama")


def _mistral3(file: GgufFile) -> Values:
    """Ministral 3 scales its queries by their position. Mistral's others are Llamas."""
    beta = file.get(".attention.temperature_scale", float)
    values = sizes.decoder_values(file, "ministral3") if beta else _llama(file)
    rope = values["rope_parameters"]
    is_yarn = rope["rope_type"] == "yarn"
    if beta and not is_yarn:
        raise file.refusal("scales attention by position without YaRN, which is not supported")
    if is_yarn and (multiplier := file.get(".rope.scaling.yarn_log_multiplier", float)):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if beta:
        rope["llama_4_scaling_beta"] = beta
        values["sliding_window"] = sizes.window(file)
    return values


def _granite(file: GgufFile) -> Values:
    if not file.flag(".rope.scaling.finetuned", True):  # which here says if it has RoPE at all
        raise file.refusal("is of a Granite without RoPE, which is not supported")
    values = _with_biases(file, "granite")
    return values | {
        "embedding_multiplier": file.positive(".embedding_scale", float, 1.0),
        "attention_multiplier": file.positive(
            ".attention.scale", float, values["head_dim"] ** -0.5
        ),
        "residual_multiplier": file.positive(".residual_scale", float, 1.0),
        "logits_scaling": file.positive(".logit_scale", float, 1.0),
    }


def _smollm3(file: GgufFile) -> Values:
    has_rope = sizes.pattern(file, ".attention.rope_pattern", period=4)
    return _with_biases(file, "smollm3") | {"no_rope_layers": list(map(int, has_rope))}


def _with_biases(file: GgufFile, model_type: str) -> Values:
    return sizes.decoder_values(file, model_type) | {
        "attention_bias": sizes.has_attention_bias(file),
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }


def _layer(config: Values, index: int) -> Iterator[Expected]:
    yield from layers.norms(config, layers.TWO_NORMS)
    yield from layers.attention(config, is_paired=True)
    if count := config.get("num_local_experts"):
        yield from layers.mixture(config, count, config["intermediate_size"])
    else:
        yield from layers.mlp(config, config["intermediate_size"])


_LLAMAS = ("llama", "mistral", "mixtral")
_TENSORS = partial(layers.decoder, layer=_layer)
ARCHITECTURES = {
    "granite": Architecture(("granite",), _granite, _TENSORS),
    "llama": Architecture(_LLAMAS, _llama, _TENSORS),
    "mistral3": Architecture(("ministral3", *_LLAMAS), _mistral3, _TENSORS),
    "smollm3": Architecture(("smollm3",), _smollm3, _TENSORS),
}
