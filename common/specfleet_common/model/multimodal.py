"""Finds the text model in a multimodal checkpoint's config."""

from copy import deepcopy
from typing import Any

# On text alone, each of these computes just what its text model does. Others, such as PaliGemma,
# change its mask or its positions.
MULTIMODAL_TYPES = (
    *("aya_vision", "gemma3", "gemma4", "gemma4_unified", "idefics3", "internvl", "lighton_ocr"),
    *("llama4", "llava", "llava_next", "llava_onevision", "mistral3", "qwen3_5", "qwen3_5_moe"),
    "smolvlm",
)
QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")


def text_config(config: Any) -> Any:
    """Gives the text model's config, with what only the outer one says. Any other is its own."""
    if config.model_type not in MULTIMODAL_TYPES:
        return config
    text = deepcopy(config.text_config)
    for key in ("dtype", *QUANTISATION_KEYS):
        if value := getattr(config, key, None):
            setattr(text, key, value)
    # Either may be a default. A head that the checkpoint has is used in any case.
    text.tie_word_embeddings = bool(text.tie_word_embeddings or config.tie_word_embeddings)
    return text
