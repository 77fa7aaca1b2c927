"""The architectures that are served, and what their configs say about attention."""

from typing import Any

# Each is tested against transformers. Others can run without raising and give wrong logits.
SUPPORTED = (
    *("gemma2", "gemma3_text", "gpt2", "llama", "mistral", "mixtral"),
    *("phi3", "qwen2", "qwen3", "qwen3_moe"),
)


def check_supported(config: Any) -> None:
    if config.model_type not in SUPPORTED:
        raise ValueError(
            f"the architecture {config.model_type!r} is not supported; "
            f"these are: {', '.join(SUPPORTED)}"
        )
    if getattr(config, "quantization_config", None):
        raise ValueError("quantised checkpoints are not supported")
    if getattr(config, "use_bidirectional_attention", False):
        raise ValueError("its attention is not causal")


def context_length(config: Any) -> int:
    """Longrope changes with the batch's largest position, so it is held to its first range.

    So does dynamic RoPE, but only beyond `max_position_embeddings`.
    """
    length: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # one set, or one for each kind of layer
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            length = min(length, parameters["original_max_position_embeddings"])
    return length


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def layer_windows(config: Any) -> list[int | None]:
    """How many positions each layer looks back, the token's own included; None is all."""
    window = None
    if config.model_type not in ("llama", "gpt2"):  # these ignore a stray `sliding_window`
        window = getattr(config, "sliding_window", None)
    if config.model_type in ("gemma2", "gemma3_text", "qwen2", "qwen3"):
        return [window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [window] * int(config.num_hidden_layers)
