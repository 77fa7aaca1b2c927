"""GPT-2 and gpt-oss."""

from collections.abc import Iterator
from functools import partial

from specfleet_common.model.gguf.architectures import layers, sizes
from specfleet_common.model.gguf.architectures.expected import (
    Architecture,
    Expected,
    Values,
    embedding_and_head,
    module,
)
from specfleet_common.model.gguf.file import GgufFile


def _gpt2(file: GgufFile) -> Values:
    width = file.positive(".embedding_length", int)
    if width % (heads := file.positive(".attention.head_count", int)):
        raise file.refusal(f"cannot have {heads} heads in a width of {width}")
    return {
        "model_type": "gpt2",
        "n_embd": width,
        "n_inner": file.positive(".feed_forward_length", int),
        "n_layer": file.positive(".block_count", int),
        "n_head": heads,
        "n_positions": file.positive(".context_length", int),
        "layer_norm_epsilon": file.positive(".attention.layer_norm_epsilon", float),
    }


def _gpt2_tensors(config: Values) -> Iterator[Expected]:
    width = config["n_embd"]
    inner = config["n_inner"]
    yield from embedding_and_head(config, "transformer.wte", width)
    yield from module("position_embd", "transformer.wpe", (config["n_positions"], width))
    yield from module("output_norm", "transformer.ln_f", (width,), has_bias=True)
    layer = [
        ("attn_norm", "ln_1", (width,)),
        ("attn_qkv", "attn.c_attn", (3 * width, width)),
        ("attn_output", "attn.c_proj", (width, width)),
        ("ffn_norm", "ln_2", (width,)),
        ("ffn_up", "mlp.c_fc", (inner, width)),
        ("ffn_down", "mlp.c_proj", (width, inner)),
    ]
    for index in range(config["n_layer"]):
        for stored, name, shape in layer:
            names = (f"blk.{index}.{stored}", f"transformer.h.{index}.{name}")
            yield from module(*names, shape, has_bias=True)


def _gpt_oss(file: GgufFile) -> Values:
    values = sizes.attention_values(file, "gpt_oss")
    if "truncate" in (rope := values["rope_parameters"]):  # OpenAI's do not; older files omit it
        rope["truncate"] = file.flag(".rope.scaling.yarn_truncate", False)
    return {
        **values,
        **sizes.window_values(file, period=2),
        **sizes.expert_values(file),
        "intermediate_size": file.positive(".expert_feed_forward_length", int),
        "attention_bias": sizes.has_attention_bias(file),
    }


def _gpt_oss_layer(config: Values, index: int) -> Iterator[Expected]:
    count = config["num_local_experts"]
    inner = config["intermediate_size"]
    yield from layers.norms(config, layers.RENAMED_NORMS)
    yield from layers.attention(config)
    yield Expected("attn_sinks.weight", "self_attn.sinks", (config["num_attention_heads"],))
    yield from layers.mixture(config, count, inner, "mlp.router", has_bias=True)


ARCHITECTURES = {
    "gpt-oss": Architecture(("gpt_oss",), _gpt_oss, partial(layers.decoder, layer=_gpt_oss_layer)),
    "gpt2": Architecture(("gpt2",), _gpt2, _gpt2_tensors),
}
