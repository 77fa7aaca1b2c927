"""Tiny models and tokenizers, made on the spot, and transformers' own answers for them."""

import os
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
    ids = {"bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": 0}
    values = FAMILIES.get(family, _LLAMA) | ids | {"vocab_size": 300, "initializer_range": 0.2}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **values | overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # biases start at 0 and norms at 1, which hides mistakes
                parameter += 0.2 * torch.randn_like(parameter)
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


def load(folder, drafter=False, **settings):
    role_settings = (DraftSettings if drafter else TargetSettings)(
        **{"model_name": folder, "device": "cpu", "kv_cache_gb": 0.004} | settings
    )
    return load_engine(load_card(role_settings), role_settings)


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
