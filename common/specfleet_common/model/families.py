"""The table of the families that are served, and what their configs say about each layer."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """What we know of one `model_type` that its config does not say."""

    # The layers that `sliding_window` applies to. With "none", a stray one is ignored.
    windowed_layers: Literal["none", "all", "by layer_types"]
    is_llama_shaped: bool = False  # so the fused model and the native decoder can run it
    scales_embedding: bool = False  # by the square root of its width


# Each is tested against transformers. Others can run without raising and give wrong logits.
FAMILIES = {
    "gemma2": Family("by layer_types", scales_embedding=True),
    "gemma3_text": Family("by layer_types", scales_embedding=True),
    "gpt2": Family("none"),
    "llama": Family("none", is_llama_shaped=True),
    "mistral": Family("all", is_llama_shaped=True),
    "mixtral": Family("all"),
    "phi3": Family("all"),
    "qwen2": Family("by layer_types", is_llama_shaped=True),
    "qwen3": Family("by layer_types", is_llama_shaped=True),
    "qwen3_moe": Family("all"),
}


@dataclass(frozen=True)
class PagedState:
    """What an attention layer keeps of a sequence: keys and values, in pages."""

    num_kv_heads: int
    head_dim: int
    window: int | None  # how many positions a token sees, itself included; None is all


def family_of(config: Any) -> Family:
    return FAMILIES[config.model_type]


def can_fuse(config: Any) -> bool:
    """Tells whether our own layers can run the model, in place of transformers'."""
    return family_of(config).is_llama_shaped and config.hidden_act == "silu"


def check_supported(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"the architecture {config.model_type!r} is not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    if getattr(config, "quantization_config", None):
        raise ValueError("quantised checkpoints are not supported")
    if getattr(config, "use_bidirectional_attention", False):
        raise ValueError("its attention is not causal")


def context_length(config: Any) -> int:
    """Gives the most tokens that a sequence may have.

    Longrope changes with the batch's largest position, so it is held to its first range. Dynamic
    RoPE changes too, but only beyond `max_position_embeddings`.
    """
    length: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # one set, or one for each kind of layer
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            length = min(length, parameters["original_max_position_embeddings"])
    return length


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def num_kv_heads(config: Any) -> int:
    return int(getattr(config, "num_key_value_heads", config.num_attention_heads))


def layer_states(config: Any, head_parts: int) -> list[PagedState]:
    """Gives each layer's state, on a rank that holds one of `head_parts` shares of the heads."""
    windowed = family_of(config).windowed_layers
    window = None if windowed == "none" else getattr(config, "sliding_window", None)
    windows = [window] * config.num_hidden_layers
    if windowed == "by layer_types":
        windows = [window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [PagedState(num_kv_heads(config) // head_parts, head_dim(config), w) for w in windows]
