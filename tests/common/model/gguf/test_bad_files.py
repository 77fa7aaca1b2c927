"""A file that cannot be served gets one line with its name and the cause."""

import random
import re
import struct
from pathlib import Path

import gguf
import pytest
import torch

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.model.gguf.header import read_header
from specfleet_common.settings import TargetSettings
from tests.support import gguf_files, models
from tests.support.gguf_conversion import architecture_of

NORM = b"output_norm.weight"  # then its rank (4 bytes), size (8), type (4) and offset (8)


@pytest.fixture(scope="module")
def model():
    return models.random_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    return Path(gguf_files.save(model, tmp_path_factory.mktemp("whole") / "m.gguf", "Q4_0"))


def refusal(path):
    with pytest.raises(FatalError, match=f"^cannot load the model {path}: m.*gguf ") as error:
        load_card(TargetSettings(model_name=str(path)))
    assert "\n" not in str(error.value)
    return str(error.value)


def patch(after, skip, layout, value):
    def damage(data):
        start = data.index(after) + len(after) + skip
        new = struct.pack(layout, value)
        return data[:start] + new + data[start + len(new) :]

    return damage


def test_the_header_is_what_gguf_reads(whole):
    metadata, tensors = read_header(whole)
    reader = gguf.GGUFReader(whole)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert metadata.keys() == fields.keys()
    for key, value in metadata.items():
        assert fields[key].contents() == (pytest.approx(value) if type(value) is float else value)
    assert [(t.name, t.kind, t.shape[::-1], t.read(0, t.num_bytes)) for t in tensors] == [
        (t.name, t.tensor_type, tuple(t.shape), t.data.tobytes()) for t in reader.tensors
    ]


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file: it starts with b'<!DOCTYPE"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a git-lfs pointer"),
        (lambda data: b"tjgg" + data[4:], "GGML's old format"),
        (lambda data: data[:3], "is truncated"),
        (lambda data: data[:1000], "its 1000 bytes end in its header"),
        (lambda data: data[:-100], "is truncated: it has"),
        (patch(b"GGUF", 0, "<I", 1), "version 1 of GGUF"),
        (patch(b"GGUF", 0, ">I", 3), "is big-endian"),
        (patch(b"GGUF", 4, "<Q", 2**60), f"claims {2**60} tensors"),
        (patch(b"GGUF", 12, "<Q", 2**40), f"claims {2**40} keys"),
        (patch(b"GGUF", 20, "<Q", 2**50), f"claims {2**50} bytes"),
        (patch(b"ggml.token_type", 8, "<Q", 2**33), "items in 'tokenizer.ggml.token_type'"),
        (patch(b"block_count", 0, "<I", 77), "'llama.block_count' has a value of the unknown type"),
        (patch(NORM, 0, "<I", 9), "has 9 dimensions"),
        (patch(NORM, 4, "<Q", 0), "cannot have the shape (0,)"),
        (patch(NORM, 12, "<I", 12), "cannot have the shape (64,) in Q4_K"),
        (patch(NORM, 12, "<I", 31), "'output_norm.weight' in the unknown type 31"),
        (patch(NORM, 16, "<Q", 32), "overlaps another"),
        (patch(NORM, 16, "<Q", 2**30 + 1), "is not aligned"),
        (patch(NORM, 16, "<Q", 2**62), "is truncated"),
        (lambda data: data.replace(b"attn_k.", b"attn_v."), "'blk.0.attn_v.weight' twice"),
        (lambda data: data.replace(b"ggml.merges", b"ggml.tokens"), "ggml.tokens' twice"),
    ],
)
def test_damaged_bytes_are_named(whole, tmp_path, damage, problem):
    (path := tmp_path / "m.gguf").write_bytes(damage(whole.read_bytes()))
    assert problem in refusal(path)


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("general.architecture", "mamba", "architecture 'mamba', which is not supported"),
        ("general.architecture", "gptneox", "'gptneox', which is served only from safetensors"),
        ("general.architecture", "command-r", "is served only from safetensors"),
        ("general.architecture", "clip", "(mmproj)"),
        ("general.type", "adapter", "is a LoRA adapter"),
        ("prism.hadamard.version", 1, "a Hadamard rotation folded into its weights"),
        ("general.alignment", 24, "alignment 24"),
        ("general.sampling.top_p", 7.0, "7.0 for general.sampling.top_p"),
        ("llama.block_count", None, "lacks the key llama.block_count"),
        ("llama.block_count", 2, "lacks the tensor blk.1."),
        ("llama.block_count", 2**31 - 1, "layers, and has 12 tensors"),
        ("llama.attention.head_count", 0, "0 for llama.attention.head_count"),
        ("llama.attention.head_count", [4], "which should be a whole number"),
        ("llama.attention.head_count_kv", 3, "4 heads of 16 with 3 KV heads"),
        ("llama.attention.head_count_kv", [2, 2], "2 items in llama.attention.head_count_kv"),
        ("llama.attention.causal", False, "not causal"),
        ("llama.embedding_length", 2**30, f"(300, 64), and its metadata calls for (300, {2**30})"),
        ("llama.rope.freq_base", float("nan"), "nan for llama.rope.freq_base"),
        ("llama.rope.dimension_count", 8, "rotates 8 of a head's 16"),
        ("llama.rope.scaling.type", "spiral", "RoPE scaling 'spiral'"),
        ("llama.rope.scaling.type", "longrope", "RoPE factors that do not fit"),
        ("tokenizer.ggml.model", "bert", "the tokenizer 'bert'"),
        ("tokenizer.ggml.pre", "novel", "the pre-tokenizer 'novel'"),
        ("tokenizer.ggml.tokens", None, "has no tokenizer"),
        ("tokenizer.ggml.tokens", ["a"] * 300, "the token 'a' twice"),
        ("tokenizer.ggml.token_type", [1], "1 items in tokenizer.ggml.token_type"),
        ("tokenizer.ggml.merges", ["z z"], "the merge 'z z'"),
        ("tokenizer.ggml.eos_token_id", 300, "the token 300, which it does not have"),
    ],
)
def test_metadata_that_cannot_be_served_is_named(model, tmp_path, key, value, problem):
    assert problem in refusal(gguf_files.save(model, tmp_path / "m.gguf", metadata={key: value}))


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("blk.0.ffn_up.weight", None, "lacks the tensor blk.0.ffn_up.weight"),
        ("blk.0.ffn_up.weight", torch.ones(64, 96), "ffn_up.weight in the shape (64, 96)"),
        ("output.bias", torch.ones(300), "'output.bias', for which llama has no place"),
        ("blk.0.attn_v.bias", torch.ones(32), "'blk.0.attn_v.bias', for which"),
        ("rope_freqs.weight", torch.zeros(8), "8 positive numbers in F32 for rope_freqs"),
    ],
)
def test_tensors_that_do_not_fit_are_named(model, tmp_path, name, tensor, problem):
    assert problem in refusal(gguf_files.save(model, tmp_path / "m.gguf", tensors={name: tensor}))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda shards: shards[2].unlink(), "m-00003-of-00003.gguf is missing"),
        (lambda shards: shards[1].write_bytes(b""), "00002-of-00003.gguf is empty"),
        (lambda shards: shards[1].write_bytes(shards[2].read_bytes()), "it is shard 3 of 3"),
        (lambda shards: shards[2].write_bytes(shards[2].read_bytes()[:-40]), "3.gguf is truncated"),
    ],
)
def test_the_shard_at_fault_is_named(model, tmp_path, damage, problem):
    first = gguf_files.save(model, tmp_path / "m.gguf", shard_tensors=4)
    damage(sorted(tmp_path.iterdir()))
    assert problem in refusal(first)


def test_a_renamed_shard_is_told_what_its_name_must_be(model, tmp_path):
    first = Path(gguf_files.save(model, tmp_path / "m.gguf", shard_tensors=4))
    assert "must end as in -00001-of-00003.gguf" in refusal(first.rename(tmp_path / "m.gguf"))


def test_any_damage_to_a_header_is_harmless_or_refused_by_our_own_checks(whole, tmp_path):
    data = whole.read_bytes()
    header_size = min(tensor.offset for tensor in read_header(whole)[1])
    places = [*range(data.index(b"ggml.tokens") + 60), *range(data.index(b"eos_"), header_size)]
    draw = random.Random(0)
    refused = 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[draw.choice(places)] = draw.choice([0, 1, 127, 128, 255, draw.randrange(256)])
        (path := tmp_path / "m.gguf").write_bytes(damaged)
        try:
            load_card(TargetSettings(model_name=str(path)))
        except FatalError:
            refused += bool(refusal(path))
    assert refused > 150


@pytest.mark.parametrize(
    ("family", "key", "value", "problem"),
    [
        ("qwen3_5_text", "nextn_predict_layers", 4, "claims 4 MTP layers among 4"),
        ("qwen3_5_text", "nextn_predict_layers", -1, "-1 for qwen35.nextn_predict_layers"),
        ("qwen3_5_text", "ssm.group_count", 4, "6 value heads in a width of 192 with 4 key"),
        ("qwen3_5_text", "attention.recurrent_layers", [True], "1 items in qwen35.attention"),
        ("gemma4_text", "attention.shared_kv_layers", 3, "some have none to read"),
        ("gemma4_text", "attention.sliding_window_pattern", [True] * 5, "in its last layer"),
        ("gemma4_text", "attention.head_count_kv", [2, 2, 0, 2, 0], "has 0 in gemma4.attention"),
        ("gemma4_text", "rope.dimension_count_swa", 8, "rotates 8 of a head's 16"),
    ],
)
def test_sizes_that_a_family_cannot_have_are_named(tmp_path, family, key, value, problem):
    model = models.random_model(family)
    metadata = {f"{architecture_of(model)}.{key}": value}
    assert problem in refusal(gguf_files.save(model, tmp_path / "m.gguf", metadata=metadata))


def test_a_file_of_only_mtp_layers_is_named(tmp_path):
    model = models.random_model("qwen3_5_text")
    tensors = {name: None for name in gguf_files.converted(model) if re.match(r"blk\.[012]", name)}
    metadata = {"qwen35.nextn_predict_layers": 1}
    name = gguf_files.save(model, tmp_path / "m.gguf", metadata=metadata, tensors=tensors)
    assert "has only the MTP layers" in refusal(name)
