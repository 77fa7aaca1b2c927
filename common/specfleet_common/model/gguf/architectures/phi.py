"""Phi-3, whose matrices are joined in transformers as they are in GGUF."""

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


def _phi3(file: GgufFile) -> Values:
    values = sizes.decoder_values(file, "phi3", rotates_part=True)
    key = "original_max_position_embeddings"
    original = values["rope_parameters"].get(key, values["max_position_embeddings"])
    return values | {"sliding_window": sizes.window(file), key: original}


def _layer(config: Values, index: int) -> Iterator[Expected]:
    width = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    yield from layers.norms(config, layers.TWO_NORMS)
    yield from module("attn_output", "self_attn.o_proj", (width, queries))
    yield from module("attn_qkv", "self_attn.qkv_proj", (queries + 2 * keys, width))
    yield from layers.joined_mlp(config)


ARCHITECTURES = {"phi3": Architecture(("phi3",), _phi3, partial(layers.decoder, layer=_layer))}
