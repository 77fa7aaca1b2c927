"""The values of a config that most architectures state alike."""

from specfleet_common.model.gguf.architectures.expected import Values
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.gguf.rope import rope_parameters


def decoder_values(file: GgufFile, model_type: str, *, rotates_part: bool = False) -> Values:
    """Gives the config of a Llama. With `rotates_part`, RoPE may leave some of a head alone."""
    values = attention_values(file, model_type, rotates_part=rotates_part)
    return values | {"intermediate_size": file.positive(".feed_forward_length", int)}


def attention_values(file: GgufFile, model_type: str, *, rotates_part: bool = False) -> Values:
    """Gives `decoder_values` without the width of the MLP."""
    values = general_values(file, model_type)
    heads = values["num_attention_heads"]
    kv_heads, *others = set(file.by_layer(".attention.head_count_kv", heads))
    if others:
        raise file.refusal("has layers with different numbers of KV heads, which is not supported")
    head_dim = file.positive(".attention.key_length", int, values["hidden_size"] // heads)
    check_heads(file, heads, kv_heads, head_dim)
    return values | {
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rope_parameters": rope_parameters(file, head_dim, rotates_part=rotates_part),
    }


def general_values(file: GgufFile, model_type: str) -> Values:
    """Gives the values that are the same for all layers, even in Gemma 4."""
    return {
        "model_type": model_type,
        "hidden_size": file.positive(".embedding_length", int),
        "num_hidden_layers": file.num_layers,
        "num_attention_heads": file.positive(".attention.head_count", int),
        "max_position_embeddings": file.positive(".context_length", int),
        "rms_norm_eps": file.positive(".attention.layer_norm_rms_epsilon", float),
    }


def check_heads(file: GgufFile, heads: int, kv_heads: int, head_dim: int) -> None:
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise file.refusal(f"cannot have {heads} heads of {head_dim} with {kv_heads} KV heads")


def expert_counts(file: GgufFile) -> tuple[int, int]:
    """Gives the number of a layer's experts, and of those that a token uses."""
    count = file.positive(".expert_count", int)
    if (used := file.positive(".expert_used_count", int)) > count:
        raise file.refusal(f"uses {used} experts of {count}")
    return count, used


def expert_values(file: GgufFile, count_key: str = "num_local_experts") -> Values:
    count, used = expert_counts(file)
    return {count_key: count, "num_experts_per_tok": used}


def has_attention_bias(file: GgufFile, layer: int = 0) -> bool:
    return any(f"blk.{layer}.{name}.bias" in file.tensors for name in ("attn_q", "attn_qkv"))


def window(file: GgufFile) -> int | None:
    return file.count(".attention.sliding_window") or None


def pattern(file: GgufFile, key: str, period: int) -> list[bool]:
    """Gives a flag for each layer. Unless `key` lists them, only the last of a period is False."""
    num_blocks = file.positive(".block_count", int)
    if file.has_array(key):
        return list(map(bool, file.items(key, bool, int, length=num_blocks)[: file.num_layers]))
    period = file.positive(key, int, period)
    return [bool((layer + 1) % period) for layer in range(file.num_layers)]


def window_values(file: GgufFile, period: int) -> Values:
    """Gives the window and the layers that have it. `period` is for files that do not say."""
    size = window(file)
    slides = pattern(file, ".attention.sliding_window_pattern", period)
    return {
        "sliding_window": size or file.positive(".context_length", int),
        "layer_types": ["sliding_attention" if size and s else "full_attention" for s in slides],
    }
