"""Tiny multimodal models around the tiny text models, and their own answers on text."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from tests.support import models

# By multimodal type: a family that it has as its text model.
TEXT_FAMILIES = {
    "aya_vision": "cohere2",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "lighton_ocr": "qwen3",
    "llama4": "llama4_text",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "smolvlm": "llama",
}
_SMALL = {
    **dict.fromkeys(("num_hidden_layers", "depth"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 2),
    **dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size", "mm_embed_dim"), 32),
    **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32),
    **dict.fromkeys(("position_embedding_size", "alignment_intermediate_size"), 32),
    "head_dim": 16,
}


def random_model(model_type, **overrides):
    """The text model's weights are those of `models.random_model`."""
    text = models.random_model(TEXT_FAMILIES[model_type], **overrides)
    config_class = CONFIG_MAPPING[model_type]
    default = config_class()
    values = _shrunk(default) | {"tie_word_embeddings": text.config.tie_word_embeddings}
    if default.vision_config:
        values["vision_config"] = default.vision_config.to_dict() | _shrunk(default.vision_config)
    config = config_class(text_config=text.config.to_dict(), **values)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    decoder = model.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(text.model.state_dict())
    model.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    return model.eval()


def _shrunk(config):
    return {key: size for key, size in _SMALL.items() if key in config.to_dict()}


@torch.no_grad()
def logits(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]
