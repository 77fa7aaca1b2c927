"""OLMo 2, and OLMo 3, which adds windows."""

from collections.abc import Iterator
from functools import partial

from specfleet_common.model.gguf.architectures import layers, sizes
from specfleet_common.model.gguf.architectures.expected import (
    Architecture,
    Expected,
    Values,
    module,
)
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.gguf.rope import sliding_parameters

_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _olmo(file: GgufFile) -> Values:
    values = sizes.decoder_values(file, "olmo3" if sizes.window(file) else "olmo2")
    if sizes.window(file):
        full = values["rope_parameters"]
        sliding = sliding_parameters(file, full["rope_theta"])
        values["rope_parameters"] = {"full_attention": full, "sliding_attention": sliding}
        values |= sizes.window_values(file, period=4)
    return values | {"attention_bias": sizes.has_attention_bias(file)}


def _layer(config: Values, index: int) -> Iterator[Expected]:
    yield from layers.norms(config, _NORMS)
    yield from layers.attention(config)
    for part, heads in (("q", "num_attention_heads"), ("k", "num_key_value_heads")):
        shape = (config[heads] * config["head_dim"],)  # one norm over all heads
        yield from module(f"attn_{part}_norm", f"self_attn.{part}_norm", shape)
    yield from layers.mlp(config, config["intermediate_size"])


ARCHITECTURES = {
    "olmo2": Architecture(("olmo2", "olmo3"), _olmo, partial(layers.decoder, layer=_layer))
}
