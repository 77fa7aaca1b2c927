"""Why a `model_type` that has no row in the table of families is refused."""

from typing import Any

_STATE_SPACE = "it has state-space layers"
_LATENT = "it has latent attention"
_SEQ_TO_SEQ = "it is built to follow an encoder"
_UNTESTED = "it has not been tested against transformers"

# The types, with spaces between them, by their reason.
UNSERVED = {
    _STATE_SPACE: "bamba falcon_h1 falcon_mamba granitemoehybrid jamba mamba mamba2 nemotron_h "
    "zamba zamba2",
    "it has recurrent layers other than Qwen's gated delta nets": "bailing_hybrid kimi_linear "
    "minimax olmo_hybrid recurrent_gemma rwkv xlstm",
    "it has convolutions over earlier tokens": "lfm2 lfm2_moe lfm3 zaya",
    _LATENT: "",  # any config with a `kv_lora_rank`
    "its attention picks keys with an indexer": "deepseek_v4 kolibri1_1 minimax_m3_vl_text "
    "qwen4_exp_text qwen4_moe_text qwen4_text",
    "it biases attention by distance (ALiBi)": "bloom mpt",
    "its layers have an attention of their own, which cannot take a tree": "gpt_neo "
    "gpt_neox_japanese openai-gpt reformer xglm xlm xlnet",
    "it is an encoder": "bert big_bird camembert data2vec-text deberta deberta-v2 distilbert "
    "electra ernie megatron-bert modernbert rembert roberta roberta-prelayernorm roc_bert "
    "roformer xlm-roberta xlm-roberta-xl xmod",
    _SEQ_TO_SEQ: "bert-generation musicgen musicgen_melody trocr",
    "it reads the KV of another model": "gemma4_assistant gemma4_unified_assistant",
    _UNTESTED: "",  # all others
}


def why_unserved(config: Any) -> str:
    for reason, types in UNSERVED.items():
        if config.model_type in types.split():
            return reason
    if getattr(config, "kv_lora_rank", None):
        return _LATENT
    return _SEQ_TO_SEQ if getattr(config, "is_encoder_decoder", False) else _UNTESTED
