"""GGUF files of tiny models, laid out as llama.cpp's converter does, in any block type."""

import copy
import json
import math

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType

from specfleet_workers.engine.weights.gguf.blocks import LAYOUTS
from specfleet_workers.engine.weights.gguf.codebooks import CODEBOOK_KINDS
from tests.support import models
from tests.support.gguf_conversion import architecture_of, convert, rope_factors, sizes, views

QUANTISED_KINDS = [kind.name for kind in (*LAYOUTS, *CODEBOOK_KINDS)]
# For `random_model`: rows of 256 weights, which every type can hold.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.08}
# For `random_model`: what a family's files cannot say, as llama.cpp assumes it.
AS_ASSUMED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "layer_types": None},
    "qwen3_moe": {"norm_topk_prob": True},
    "gpt_oss": {"swiglu_limit": 7.0},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
}

# The converter leaves these matrices in F32.
_DENSE = ("gate_inp.weight", "position_embd.weight", "ssm_conv1d.weight", ".bias")
# Where a block has its float16 scales, for the types that `gguf` cannot quantise. Else at 0.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def save(model, path, kind="F32", *, tokenizer=None, metadata=(), tensors=(), shard_tensors=0):
    """Writes `model`, and gives the file's name; with `shard_tensors`, the first shard's.

    `kind` is the matrices' type, or a function from a tensor's GGUF name to its type. In a type
    that `gguf` cannot quantise they get random blocks, so compare with `as_stored`. `metadata` and
    `tensors` replace the model's own by name, and None removes one.
    """
    architecture = architecture_of(model)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    values = {f"{architecture}.{key}": value for key, value in sizes(model).items()}
    values |= tokenizer_metadata(
        tokenizer or models.byte_level_tokenizer(), model.config.vocab_size
    )
    for key, value in (values | dict(metadata)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in (converted(model) | dict(tensors)).items():
        if weight is not None:
            stored, stored_kind = _store(name, weight, kind)
            writer.add_tensor(name, stored, raw_dtype=stored_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(writer.format_shard_names(path)[0])


def converted(model):
    """Gives the tensors that `save` writes, by their GGUF names, before any are quantised."""
    return {name: convert(model, name, view) for name, view in views(model)} | rope_factors(model)


def as_stored(model, kind):
    """Gives a copy of `model` with the matrices that `save` writes, as `gguf` reads them."""
    model = copy.deepcopy(model)
    for name, view in views(model):
        if view.dim() > 1:
            stored = gguf.dequantize(*_store(name, convert(model, name, view), kind))
            places = convert(model, name, torch.arange(view.numel()).view(view.shape)).flatten()
            values = torch.empty(view.numel())
            values[places] = torch.from_numpy(stored.copy()).flatten()
            view.copy_(values.view(view.shape))
    return model


def random_blocks(shape, kind, seed=0, spread=None):
    """Gives valid blocks of random bytes. With `spread`, their weights are about that large."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (math.prod(shape) // block_weights, block_bytes), np.uint8)
    while len(bad := np.flatnonzero(~_are_finite(blocks, kind))):
        blocks[bad] = random.integers(0, 256, (len(bad), block_bytes), np.uint8)
    if spread and kind == Kind.NVFP4:
        blocks[:, :4] = 8 + blocks[:, :4] % 16  # its scales are float8, here from 1/64 to 1/16
    elif spread:
        _set_scales(blocks, kind, np.ones(len(blocks)))
        spreads = np.sqrt((gguf.dequantize(blocks, kind) ** 2).mean(1))
        _set_scales(blocks, kind, random.choice([-spread, spread], len(blocks)) / spreads)
    return blocks.reshape(*shape[:-1], -1)


def tokenizer_metadata(tokenizer, vocab_size):
    pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(pieces, TokenType.NORMAL) | {
        token: TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        for token, added in tokenizer.added_tokens_decoder.items()
    }
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [pieces.get(n, f"[PAD{n}]") for n in range(vocab_size)],
        "tokenizer.ggml.token_type": [
            int(kinds.get(n, TokenType.UNUSED)) for n in range(vocab_size)
        ],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _store(name, weight, kind):
    values = weight.float().contiguous().numpy()
    is_matrix = values.ndim > 1 and not name.endswith(_DENSE)
    kind = Kind[(kind(name) if callable(kind) else kind) if is_matrix else "F32"]
    try:
        return gguf.quantize(values, kind), kind
    except NotImplementedError:
        seed = values.view(np.uint32).flat[0]  # so the same model gets the same blocks
        return random_blocks(values.shape, kind, seed, float(values.std())), kind


def _are_finite(blocks, kind):
    with np.errstate(all="ignore"):
        return np.isfinite(gguf.dequantize(blocks, kind)).all(1)


def _set_scales(blocks, kind, scales):
    halves = scales.astype(np.float16)[:, None]
    if kind == Kind.IQ1_M:  # the scale is spread over the tops of the last four 16-bit words
        words = blocks[:, -8:].view(np.uint16)
        words[:] = words & 0x0FFF | halves.view(np.uint16) >> np.uint16([0, 4, 8, 12]) << 12
        return
    for start in _SCALES_AT.get(kind.name, (0,)):
        blocks[:, start : start + 2] = halves.view(np.uint8)
