"""Tiny models and tokenizers, made on the spot, and transformers' own answers for them."""

import os
from copy import deepcopy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from specfleet_common.model.card import load_card
from specfleet_common.settings import DraftSettings, TargetSettings
from specfleet_workers.engine.backends.native.library import library
from specfleet_workers.engine.loading import load_engine

CORPUS = ["red green blue", "the quick brown fox jumps over the lazy dog", "user assistant a b"]
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _LLAMA | _MIXED | {"hidden_size": 48, "head_dim": 16, "query_pre_attn_scalar": 24}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 112}
_QWEN3_5 = _LLAMA | {
    "hidden_size": 80,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_GEMMA4 = _LLAMA | {
    "hidden_size": 80,
    "num_hidden_layers": 5,
    "layer_types": [
        f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")
    ],
    "sliding_window": 8,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 48,
    "vocab_size_per_layer_input": 300,
    "final_logit_softcapping": 8.0,
}
# Overrides for the larger Gemma 4 models: experts beside the MLP, and keys that serve as values.
GEMMA4_MIXTURE = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 3,
    "moe_intermediate_size": 112,
}
_GPT_OSS = _LLAMA | {
    "hidden_size": 160,
    "head_dim": 16,
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
    "swiglu_limit": 2.0,
    "initializer_range": 0.1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 32,
        "truncate": False,
    },
}
# Overrides for a GPU: Qwen2.5 7B's group of heads, and matrices and contexts of many tiles.
LIKE_A_REAL_ONE = {
    "hidden_size": 1792,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "max_position_embeddings": 2048,
    "initializer_range": 0.04,
}
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 8},
    "mixtral": _LLAMA | {"num_local_experts": 4, "sliding_window": 8},
    "qwen2": _LLAMA | _MIXED | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 32},
    "qwen3_moe": _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 8.0},
    "gemma3_text": _GEMMA,
    "phi3": _LLAMA | {"sliding_window": 8},
    "smollm3": _LLAMA | {"hidden_size": 128, "no_rope_layers": [1, 0], "initializer_range": 0.1},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 48},
    "gemma4_text": _GEMMA4,
    "gpt_oss": _GPT_OSS | _MIXED,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128},
}


def byte_level_tokenizer(corpus=CORPUS):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(corpus, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIALS[EOS], chat_template=TEMPLATE
    )


def word_marker_tokenizer():
    """In SentencePiece's style: a marker for the space, and byte tokens for the rest."""
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abredgnlu", "▁a", "▁b"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIALS[EOS])


def random_model(family="llama", seed=0, **overrides):
    """Weights are large, so that attention matters and near ties are rare."""
    values = {"initializer_range": 0.2} | FAMILIES.get(family, _LLAMA) | overrides
    return model_of(family, values, seed)


def model_of(family, values, seed=0):
    """Gives a random model whose config has `values`, for the tokenizers here."""
    tokens = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **deepcopy(tokens | values))
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            # Biases start at 0 and norms at 1, which hides mistakes.
            if tensor.dim() == 1 or name.endswith("_bias"):
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("A_log"):  # or a state would fade within a token or two
                tensor.uniform_(-4, 0)
    return model


def scripted_model(script, **overrides):
    """Says `script[i]` at position i whatever came before, and EOS after the script."""
    model = random_model("gpt2", tie_word_embeddings=False, n_positions=64, **overrides)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.ln_f.weight.fill_(1)
        model.transformer.wpe.weight.copy_(torch.eye(64))
        for position, token in enumerate([*script[1:], EOS]):
            model.lm_head.weight[token, position] = 4
    return model


def save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return str(folder)


def has_native_kernels():
    try:
        library()
    except RuntimeError:
        assert not os.environ.get("CI"), "CI must test the native kernels"
        return False
    return True


def load(folder, drafter=False, head=None, head_quantize="none", **settings):
    role_settings = (DraftSettings if drafter else TargetSettings)(
        **{"model_name": folder, "device": "cpu", "kv_cache_gb": 0.004} | settings
    )
    head = head and DraftSettings(model_name=head, quantize=head_quantize)
    return load_engine(load_card(role_settings), role_settings, head)


@cache
def stock_model(folder):
    """Eager attention, because transformers' default leaves out Gemma's soft cap."""
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@cache
def tokenizer_of(folder):
    return AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def stock_logits(folder, tokens):
    return stock_model(folder)(torch.tensor([tokens])).logits[0, -1]


def stock_greedy(folder, prompt, max_tokens, **options):
    tokens = torch.tensor([prompt])
    output = stock_model(folder).generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=max_tokens,
        do_sample=False,
        **options,
    )
    return output[0, len(prompt) :].tolist()
