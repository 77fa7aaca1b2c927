"""The table of the families that are served."""

from dataclasses import dataclass
from typing import Any, Literal

from specfleet_common.model.quantisation import declared_quantisation, read_quantisation
from specfleet_common.model.unserved import why_unserved

# The kinds of layer, as a config's `layer_types` names them.
FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
RECURRENT = "linear_attention"


@dataclass(frozen=True)
class Family:
    """What we know of one `model_type` that its config does not say."""

    # The layers that `sliding_window` applies to. With "none", a stray one is ignored.
    windowed_layers: Literal["none", "all", "by layer_types"]
    is_native: bool = False  # the native decoder can run it
    is_llama_shaped: bool = False  # so the fused model can run it, on torch and CUDA
    norm_offset: int = 0  # that a norm adds to its weights
    other_layers: str | None = None  # the kind that it has beside full and sliding attention
    has_unlike_layers: bool = False  # they may differ in their heads, or read another's KV


# Each is tested against transformers. Others can run without raising and give wrong logits.
FAMILIES = {
    "afmoe": Family("by layer_types"),
    "apertus": Family("none"),
    "arcee": Family("none"),
    "cohere": Family("none"),
    "cohere2": Family("by layer_types"),
    "cohere2_moe": Family("by layer_types"),
    "cwm": Family("by layer_types"),
    "ernie4_5": Family("none"),
    "ernie4_5_moe": Family("none"),
    "exaone": Family("none"),
    "exaone4": Family("by layer_types"),
    "exaone_moe": Family("by layer_types"),
    "flex_olmo": Family("none"),
    "gemma": Family("none", norm_offset=1),
    "gemma2": Family("by layer_types", is_native=True, norm_offset=1),
    "gemma3_text": Family("by layer_types", is_native=True, norm_offset=1),
    "gemma4_text": Family("by layer_types", is_native=True, has_unlike_layers=True),
    "gemma4_unified_text": Family("by layer_types", is_native=True, has_unlike_layers=True),
    "glm": Family("none"),
    "glm4": Family("none"),
    "glm4_moe": Family("none"),
    "gpt2": Family("none"),
    "gpt_bigcode": Family("none"),
    "gpt_neox": Family("none"),
    "gpt_oss": Family("by layer_types", is_native=True),
    "gptj": Family("none"),
    "granite": Family("none"),
    "granite_swa": Family("by layer_types"),
    "granitemoe": Family("none"),
    "granitemoe_swa": Family("by layer_types"),
    "granitemoeshared": Family("none"),
    "helium": Family("none"),
    "hunyuan_v1_dense": Family("none"),
    "hunyuan_v1_moe": Family("none"),
    "hy_v3": Family("none"),
    "hyperclovax": Family("none"),
    "internlm3": Family("none"),
    "jais2": Family("none"),
    "llama": Family("none", is_native=True, is_llama_shaped=True),
    "llama4_text": Family("none", other_layers=CHUNKED),
    "mellum": Family("by layer_types"),
    "minimax_m2": Family("none"),
    "ministral": Family("by layer_types"),
    "ministral3": Family("all"),
    "mistral": Family("all", is_native=True, is_llama_shaped=True),
    "mixtral": Family("all", is_native=True),
    "nemotron": Family("none", norm_offset=1),
    "olmo": Family("none"),
    "olmo2": Family("none"),
    "olmo3": Family("by layer_types"),
    "olmoe": Family("none"),
    "opt": Family("none"),
    "persimmon": Family("none"),
    "phi": Family("none"),
    "phi3": Family("all", is_native=True),
    "phimoe": Family("all"),
    "qwen2": Family("by layer_types", is_native=True, is_llama_shaped=True),
    "qwen2_moe": Family("by layer_types"),
    "qwen3": Family("by layer_types", is_native=True, is_llama_shaped=True),
    "qwen3_5_moe_text": Family("none", is_native=True, norm_offset=1, other_layers=RECURRENT),
    "qwen3_5_text": Family("none", is_native=True, norm_offset=1, other_layers=RECURRENT),
    "qwen3_moe": Family("all", is_native=True),
    "qwen3_next": Family("none", norm_offset=1, other_layers=RECURRENT),
    "seed_oss": Family("none"),
    "smollm3": Family("by layer_types", is_native=True),
    "solar_open": Family("none"),
    "stablelm": Family("none"),
    "starcoder2": Family("all"),
    "vaultgemma": Family("by layer_types", norm_offset=1),
}


def family_of(config: Any) -> Family:
    return FAMILIES[config.model_type]


def own_value(config: Any, key: str) -> Any:
    """Gives a value if the config's class has that key. transformers' layers ignore a stray one."""
    return getattr(config, key) if hasattr(type(config), key) else None


def can_fuse(config: Any) -> bool:
    """Tells whether our own layers can run the model, in place of transformers'."""
    return family_of(config).is_llama_shaped and config.hidden_act == "silu"


def layer_kinds(config: Any) -> list[str]:
    """Gives the kind of each layer. A family that reads no `layer_types` ignores stray ones."""
    family = family_of(config)
    if family.windowed_layers == "by layer_types" or family.other_layers:
        return list(config.layer_types)
    kind = SLIDING if family.windowed_layers == "all" else FULL
    return [kind] * int(config.num_hidden_layers)


def check_supported(config: Any) -> None:
    """Raises ValueError, with the reason, for a type or an option that is not served."""
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"the architecture {config.model_type!r} is not supported: {why_unserved(config)}"
        )
    if declared := declared_quantisation(config):
        read_quantisation(declared)
    # Gemma 4's "vision" looks ahead only within an image.
    looks_ahead = getattr(config, "use_bidirectional_attention", False) in (True, "all")
    if looks_ahead or getattr(config, "is_causal", None) is False:
        raise ValueError("its attention is not causal")
    _check_layers(config)
    if family_of(config).is_native:
        _check_experts(config)
    if config.model_type == "phimoe":  # its factor follows the batch, past the original context
        rope = config.rope_parameters["rope_type"]
        if rope not in ("default", "longrope"):
            raise ValueError(f"its RoPE scaling {rope!r} is not supported for phimoe")


def _check_layers(config: Any) -> None:
    family = family_of(config)
    if config.is_heterogeneous and not family.has_unlike_layers:
        raise ValueError(f"its per_layer_config is not supported for {config.model_type}")
    kinds = set(layer_kinds(config))
    served = {FULL, FULL if family.windowed_layers == "none" else SLIDING, family.other_layers}
    if others := sorted(kinds - served):
        raise ValueError(f"its {others[0]} layers are not supported for {config.model_type}")
    window = getattr(config, "sliding_window", None)
    if SLIDING in kinds and window is not None and window < 1:
        raise ValueError(f"it has sliding layers, but its sliding_window is {window}")
    if RECURRENT in kinds and config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"its recurrent layers have the activation {config.hidden_act}, not silu")
    if RECURRENT in kinds and config.linear_num_value_heads % config.linear_num_key_heads:
        raise ValueError("its linear_num_value_heads is no multiple of its linear_num_key_heads")


def _check_experts(config: Any) -> None:
    """transformers builds such a mixture, and the kernels would write outside their router."""
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    if count and chosen and chosen > count:
        raise ValueError(f"it uses {chosen} experts of {count}")


def context_length(config: Any) -> int:
    """Gives the most tokens that a sequence may have: the fewest that any kind of layer takes."""
    stated: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    by_kind = {kind: values for kind, values in rope.items() if isinstance(values, dict)}
    if FULL in by_kind and by_kind.get(SLIDING, {}).get("rope_type") == "default":
        del by_kind[SLIDING]  # within a window, no distance grows with the context
    return min(_rope_length(values, stated) for values in by_kind.values() or [rope])


def _rope_length(rope: dict[str, Any], stated: int) -> int:
    """Gives the context of one RoPE, in a config whose `max_position_embeddings` is `stated`.

    Longrope changes with the batch's largest position, so it is held to its first range. Dynamic
    RoPE changes too, but only beyond the stated length. With YaRN, some configs state the original
    length and some the stretched one.
    """
    original = int(rope.get("original_max_position_embeddings") or stated)
    if rope.get("rope_type") == "longrope":
        return min(stated, original)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(stated, round(original * float(rope["factor"])))
    return stated


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def num_kv_heads(config: Any) -> int:
    return int(getattr(config, "num_key_value_heads", config.num_attention_heads))
