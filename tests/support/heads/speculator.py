"""What the tiny EAGLE-3 and DFlash heads share, in plain torch: a layer, two ends, their files."""

import json
import re
from copy import deepcopy

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from tests.support import gguf_files, models

_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "layers.N.hidden_norm": "blk.N.attn_norm_2",
    "layers.N.input_layernorm": "blk.N.attn_norm",
    "layers.N.post_attention_layernorm": "blk.N.ffn_norm",
    "layers.N.self_attn.o_proj": "blk.N.attn_output",
    **{f"layers.N.self_attn.{x}_proj": f"blk.N.attn_{x}" for x in "qkv"},
    **{f"layers.N.self_attn.{x}_norm": f"blk.N.attn_{x}_norm" for x in "qk"},
    **{f"layers.N.mlp.{x}_proj": f"blk.N.ffn_{x}" for x in ("gate", "up", "down")},
}


def norm(width):
    return nn.RMSNorm(width, 1e-6)


class Layer(nn.Module):
    """Four heads of 16, which share two KV heads."""

    def __init__(self, width, inputs, norms_heads, has_bias):
        super().__init__()
        self.input_layernorm = norm(width)
        self.post_attention_layernorm = norm(width)
        self.mlp = llama.LlamaMLP(LlamaConfig(hidden_size=width, intermediate_size=96, **_HEADS))
        self.self_attn = attention = nn.Module()
        attention.q_proj = nn.Linear(inputs, 64, has_bias)
        attention.k_proj = nn.Linear(inputs, 32, has_bias)
        attention.v_proj = nn.Linear(inputs, 32, has_bias)
        attention.o_proj = nn.Linear(64, width, has_bias)
        attention.q_norm = norm(16) if norms_heads else nn.Identity()
        attention.k_norm = norm(16) if norms_heads else nn.Identity()

    def forward(self, residual, sources, places, visible, rope):
        """The last of `sources` ask, one for each row of `residual`. All of them are keys."""
        attention = self.self_attn
        q, k, v = (
            getattr(attention, f"{part}_proj")(sources).unflatten(-1, (-1, 16)).transpose(1, 2)
            for part in "qkv"
        )
        cos, sin = (part[:, None] for part in rope(sources, places[None]))
        size = cos.shape[-1]
        q, k = (
            torch.cat(
                [x[..., :size] * cos + llama.rotate_half(x[..., :size]) * sin, x[..., size:]], -1
            )
            for x in (attention.q_norm(q), attention.k_norm(k))
        )
        scores = q[:, :, -residual.shape[1] :] @ k.repeat_interleave(2, 1).mT / 4
        mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)
        x = residual + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.post_attention_layernorm(x))


_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


class Speculator(nn.Module):
    """`ends` lists those that it has of its own: "embed_tokens" and "lm_head"."""

    def __init__(self, target, taps, num_outputs, seed, ends, width, rope, vocab_size=300):
        super().__init__()
        torch.manual_seed(seed)
        self.target = target
        self.taps = taps
        self.target_width = models.stock_model(target).config.hidden_size
        self.width = width or self.target_width
        self.vocab_size = vocab_size
        self.tokens = torch.randperm(vocab_size)[:num_outputs].sort().values
        self.rope_values = {"rope_type": "default", "rope_theta": 500.0} | (rope or {})
        whole = deepcopy(self.rope_values)
        size = int(16 * whole.pop("partial_rotary_factor", 1))
        self.rope = llama.LlamaRotaryEmbedding(
            LlamaConfig(head_dim=size, rope_parameters=whole, max_position_embeddings=128)
        )
        self.norm = norm(self.width)
        if "embed_tokens" in ends:
            self.embed_tokens = nn.Embedding(vocab_size, self.width)
        if "lm_head" in ends:
            self.lm_head = nn.Linear(self.width, len(self.tokens), bias=False)
        self._tapped = {}

    def randomise(self):
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, float("norm" in name), 0.15)

    def tapped(self, texts, norms_last):
        if (key := str(texts.tolist())) not in self._tapped:
            with torch.no_grad():
                states = models.stock_model(self.target)(
                    texts, output_hidden_states=True, tie_last_hidden_states=norms_last
                ).hidden_states
            self._tapped[key] = [states[tap] for tap in self.taps]
        return self._tapped[key]

    def embed(self, tokens):
        if hasattr(self, "embed_tokens"):
            return self.embed_tokens(tokens.clamp_max(self.vocab_size - 1))
        return models.stock_model(self.target).get_input_embeddings().weight.detach()[tokens]

    def output(self, x):
        if hasattr(self, "lm_head"):
            return self.lm_head(x)
        return x @ models.stock_model(self.target).lm_head.weight.detach()[self.tokens].T

    def spread(self, outputs):
        logits = outputs.new_full((*outputs.shape[:-1], max(300, self.vocab_size)), -torch.inf)
        return logits.index_copy(-1, self.tokens, outputs)[..., :300]

    def layer_values(self, windows):
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        window = max(window or 0 for window in windows)
        sliding = {"layer_types": kinds, "sliding_window": window, "use_sliding_window": True}
        return {
            "hidden_size": self.width,
            "intermediate_size": 96,
            "num_hidden_layers": len(windows),
            **_HEADS,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "attention_bias": self.layers[0].self_attn.q_proj.bias is not None,
            "max_position_embeddings": 128,
            "vocab_size": self.vocab_size,
            "rope_parameters": self.rope_values,
            **(sliding if window else {}),
        }

    def speculators_values(self, kind, layer_values):
        verifier = {
            "name_or_path": self.target,
            "architectures": models.stock_model(self.target).config.architectures,
        }
        return {
            "speculators_model_type": kind,
            "speculators_config": {"algorithm": kind, "verifier": verifier},
            "transformer_layer_config": layer_values,
            "draft_vocab_size": len(self.tokens),
            "target_hidden_size": None if self.width == self.target_width else self.target_width,
        }

    def weights(self):
        tensors = dict(self.state_dict())
        if len(self.tokens) < self.vocab_size:
            tensors["d2t"] = self.tokens - torch.arange(len(self.tokens))
            tensors["t2d"] = torch.isin(torch.arange(self.vocab_size), self.tokens)
        return tensors

    def write_gguf(self, path, architecture, metadata, kind, arrange=lambda name, weight: weight):
        """Writes what llama.cpp's converter would. Then rounds its own weights as the file does."""
        writer = gguf.GGUFWriter(path, architecture)
        values = {
            "block_count": len(self.layers),
            "context_length": 128,
            "embedding_length": self.width,
            "feed_forward_length": 96,
            "attention.head_count": 4,
            "attention.head_count_kv": 2,
            "attention.key_length": 16,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": self.rope_values["rope_theta"],
            "rope.dimension_count": 2 * len(self.rope.inv_freq),
            "target_layers": list(self.taps),
        } | metadata
        values = {
            key if key.startswith("tokenizer") else f"{architecture}.{key}": value
            for key, value in values.items()
        }
        values |= gguf_files.tokenizer_metadata(models.byte_level_tokenizer(), self.vocab_size)
        for key, value in values.items():
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, weight in self.state_dict().items():
            stored_kind = gguf.GGMLQuantizationType[kind if weight.dim() == 2 else "F32"]
            stored = gguf.quantize(arrange(name, weight).contiguous().numpy(), stored_kind)
            writer.add_tensor(_gguf_name(name), stored.copy(), raw_dtype=stored_kind)
            rounded = gguf.dequantize(gguf.quantize(weight.numpy(), stored_kind), stored_kind)
            weight.copy_(torch.from_numpy(rounded))
        if len(self.tokens) < self.vocab_size:
            writer.add_tensor("d2t", self.tokens.numpy().astype(np.int64))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return str(path)


def write(folder, values, tensors, file_name="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (torch.save if file_name.endswith(".bin") else save_file)(tensors, folder / file_name)
    (folder / "config.json").write_text(json.dumps(values))
    return str(folder)


def _gguf_name(name):
    path, _, leaf = name.rpartition(".")
    index = re.search(r"\d+|$", path)[0]
    return f"{_GGUF_NAMES.get(re.sub('[0-9]+', 'N', path), path).replace('N', index)}.{leaf}"
