"""Gemma 2, 3 and 4."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from specfleet_common.model.gguf.architectures import layers, sizes
from specfleet_common.model.gguf.architectures.expected import (
    PLUS_ONE,
    Architecture,
    Expected,
    Values,
    module,
)
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.gguf.rope import proportional_parameters, sliding_parameters

_NORMS = layers.RENAMED_NORMS | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTURE_NORMS = {
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def _gemma2(file: GgufFile) -> Values:
    return _completed(file, sizes.decoder_values(file, "gemma2"), period=2, layers_of_27b=46)


def _gemma3(file: GgufFile) -> Values:
    values = sizes.decoder_values(file, "gemma3_text")
    values["rope_parameters"] = {
        "full_attention": values["rope_parameters"],
        "sliding_attention": sliding_parameters(file, 10_000.0),
    }
    return _completed(file, values, period=6, layers_of_27b=62)


def _completed(file: GgufFile, values: Values, period: int, layers_of_27b: int) -> Values:
    """Adds what files leave out: which layers have the window, and the scale of attention."""
    narrow = values["hidden_size"] // values["num_attention_heads"]
    is_27b = values["num_hidden_layers"] == layers_of_27b
    return {
        **values,
        **sizes.window_values(file, period),
        "query_pre_attn_scalar": narrow if is_27b else values["head_dim"],
        "attn_logit_softcapping": file.get(".attn_logit_softcapping", float) or None,
        "final_logit_softcapping": file.get(".final_logit_softcapping", float) or None,
    }


def _layer(config: Values, index: int) -> Iterator[Expected]:
    yield from layers.norms(config, _NORMS, PLUS_ONE)
    yield from layers.attention(config)
    if config["model_type"] == "gemma3_text":
        yield from layers.head_norms(config, PLUS_ONE)
    yield from layers.mlp(config, config["intermediate_size"])


def _gemma4(file: GgufFile) -> Values:
    values = sizes.general_values(file, "gemma4_text") | sizes.window_values(file, period=6)
    kinds = values["layer_types"]
    num_shared = file.count(".attention.shared_kv_layers")
    num_storing = max(0, len(kinds) - num_shared)
    if kinds[-1] != "full_attention":
        raise file.refusal("has a window in its last layer, which is not supported")
    if set(kinds[:num_storing]) != set(kinds):
        raise file.refusal(f"shares KV in {num_shared} layers, and some have none to read")
    widths = file.by_layer(".feed_forward_length")
    values |= _gemma4_heads(file, values) | {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": num_shared,
        "hidden_size_per_layer_input": file.count(".embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": len(file.items("tokenizer.ggml.tokens", str)),
        "final_logit_softcapping": file.get(".final_logit_softcapping", float) or None,
    }
    if "blk.0.ffn_gate_inp.weight" in file.tensors:
        values["enable_moe_block"] = True
        values["num_experts"], values["top_k_experts"] = sizes.expert_counts(file)
        values["moe_intermediate_size"] = file.positive(".expert_feed_forward_length", int)
    return values


def _gemma4_heads(file: GgufFile, values: Values) -> Values:
    """Gives the sizes of heads, which differ between the layers with a window and those without."""
    kinds = values["layer_types"]
    kv_heads = dict(zip(kinds, file.by_layer(".attention.head_count_kv"), strict=True))
    full_heads = kv_heads["full_attention"]
    sliding_heads = kv_heads.get("sliding_attention", full_heads)
    full_dim = file.positive(".attention.key_length", int)
    sliding_dim = file.positive(".attention.key_length_swa", int)
    sizes.check_heads(file, values["num_attention_heads"], full_heads, full_dim)
    sizes.check_heads(file, values["num_attention_heads"], sliding_heads, sliding_dim)
    layer = f"blk.{kinds.index('full_attention')}"
    has_values = any(f"{layer}.{name}.weight" in file.tensors for name in ("attn_v", "attn_qkv"))
    return {
        "head_dim": sliding_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": sliding_heads,
        "num_global_key_value_heads": None if has_values else full_heads,
        "attention_k_eq_v": not has_values,
        "rope_parameters": {
            "full_attention": proportional_parameters(file, full_dim),
            "sliding_attention": sliding_parameters(file, 10_000.0, sliding_dim),
        },
    }


def _gemma4_tensors(config: Values) -> Iterator[Expected]:
    yield from layers.decoder(config, _gemma4_layer)
    if size := config["hidden_size_per_layer_input"]:
        total = size * config["num_hidden_layers"]
        table = (config["vocab_size"], total)
        projection = (total, config["hidden_size"])
        yield from module("per_layer_token_embd", "model.embed_tokens_per_layer", table)
        yield from module("per_layer_model_proj", "model.per_layer_model_projection", projection)
        yield from module("per_layer_proj_norm", "model.per_layer_projection_norm", (size,))


def _gemma4_layer(config: Values, index: int) -> Iterator[Expected]:
    width = config["hidden_size"]
    shares_kv = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    is_double = shares_kv and config["use_double_wide_mlp"]
    yield from layers.norms(config, _NORMS)
    yield from _gemma4_attention(config, config["layer_types"][index], shares_kv)
    yield from layers.mlp(config, config["intermediate_size"] * (2 if is_double else 1))
    yield Expected("layer_output_scale.weight", "layer_scalar", (1,))
    if size := config["hidden_size_per_layer_input"]:
        yield from module("inp_gate", "per_layer_input_gate", (size, width))
        yield from module("proj", "per_layer_projection", (width, size))
        yield from module("post_norm", "post_per_layer_input_norm", (width,))
    if count := config.get("num_experts"):
        inner = config["moe_intermediate_size"]
        yield from layers.norms(config, _MIXTURE_NORMS)
        yield from layers.mixture(config, count, inner, "router.proj", "experts")
        yield Expected("ffn_gate_inp.scale", "router.scale", (width,))
        yield Expected("ffn_down_exps.scale", "router.per_expert_scale", (count,))


def _gemma4_attention(config: Values, kind: str, shares_kv: bool) -> Iterator[Expected]:
    """Google's checkpoints have keys and values even for the layers that read another's."""
    is_full = kind == "full_attention"
    if is_full:
        kv_heads = config["num_global_key_value_heads"] or config["num_key_value_heads"]
        config = config | {"head_dim": config["global_head_dim"], "num_key_value_heads": kv_heads}
    for tensor in (*layers.attention(config), *layers.head_norms(config)):
        is_values = tensor.stored.startswith("attn_v")
        is_keys = tensor.stored.startswith("attn_k")
        if not (is_values and is_full and config["attention_k_eq_v"]):
            yield replace(tensor, is_spare=shares_kv and (is_keys or is_values))


def assistant_values(file: GgufFile) -> Values:
    """Gives the config of the layers of Gemma 4's assistant, which all read the target's KV."""
    # Its file counts every layer among those that predict further tokens.
    file = replace(file, metadata=file.metadata | {f"{file.architecture}.nextn_predict_layers": 0})
    values = sizes.general_values(file, "gemma4_text") | sizes.window_values(file, period=4)
    if values["layer_types"][-1] != "full_attention":
        raise file.refusal("has a window in its last layer, which is not supported")
    if not (table := file.tensors.get("token_embd.weight")):
        raise file.refusal("lacks the tensor token_embd.weight")
    return (
        values
        | _gemma4_heads(file, values)
        | {
            "vocab_size": table.shape[0],
            "tie_word_embeddings": "output.weight" not in file.tensors,
            "intermediate_size": file.by_layer(".feed_forward_length")[0],
            "use_double_wide_mlp": False,
            "num_kv_shared_layers": file.num_layers,
            "hidden_size_per_layer_input": 0,
        }
    )


def assistant_tensors(config: Values, target_width: int) -> Iterator[Expected]:
    """It takes its inputs from the target's embedding, so its own is only the output layer."""
    width = config["hidden_size"]
    for tensor in layers.decoder(config, _gemma4_layer):
        is_embedding = tensor.name == "model.embed_tokens.weight"
        yield replace(tensor, is_spare=True) if is_embedding else tensor
    yield from module("nextn.pre_projection", "pre_projection", (width, 2 * target_width))
    yield from module("nextn.post_projection", "post_projection", (target_width, width))


_TENSORS = partial(layers.decoder, layer=_layer, norm_changes=PLUS_ONE)
ARCHITECTURES = {
    "gemma2": Architecture(("gemma2",), _gemma2, _TENSORS),
    "gemma3": Architecture(("gemma3_text",), _gemma3, _TENSORS),
    "gemma4": Architecture(("gemma4_text",), _gemma4, _gemma4_tensors),
}
