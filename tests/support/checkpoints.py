"""Writes quantised safetensors checkpoints, each with a dense twin that has the same weights.

A format is a function from a matrix to its tensors and the weights that they stand for.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfleet_common.model.card import load_card
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine import opening
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.weights.quantised import QuantisedMatrix
from tests.support import hub, models
from tests.support.passes import run

_SLOW_FAMILIES = ("gemma4_text", "gpt_oss", "qwen3_5_moe_text", "qwen3_5_text", "smollm3")
FAMILIES = [
    pytest.param(family, marks=[pytest.mark.slow] * (family in _SLOW_FAMILIES))
    for family in models.FAMILIES
]


def to_words(codes, bits):
    """Makes each row one integer, with its first code lowest, and cuts that into 32-bit words."""
    size = -(-codes.shape[1] * bits // 32) * 4
    numbers = (sum(code << bits * n for n, code in enumerate(row)) for row in codes.tolist())
    data = bytearray(b"".join(number.to_bytes(size, "little") for number in numbers))
    return torch.frombuffer(data, dtype=torch.int32).view(len(codes), -1)


def _round(weight, bits, groups, symmetric):
    """Gives codes, scales and zero points. The zero points are random, and reach both ends."""
    shape = (len(weight), int(groups.max()) + 1)
    scales = (weight.abs().max() / 2**bits * (1 + torch.rand(shape))).half()
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, scales.float()[:, groups] * (codes - zeros[:, groups])


def gptq(weight, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    outputs, inputs = weight.shape
    places = torch.randperm(inputs) if desc_act else torch.arange(inputs)
    groups = places // (group_size if group_size > 0 else inputs)
    codes, scales, zeros, dense = _round(weight, bits, groups, sym)
    if checkpoint_format == "gptq_v2":
        qzeros = to_words(zeros.T, bits)
    elif bits == 3:
        qzeros = to_words((zeros.T - 1) % 8, bits)
    else:
        qzeros = to_words(zeros.T, bits) - to_words(torch.ones_like(zeros.T), bits)
    tensors = {"qweight": to_words(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": groups.int(), "bias": torch.zeros(outputs).half()}, dense


def awq(weight, group_size=32):
    groups = torch.arange(weight.shape[1]) // group_size
    codes, scales, zeros, dense = _round(weight, 4, groups, symmetric=False)
    qweight, qzeros = (
        to_words(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)
        for values in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, dense


def write(model, folder, config, quantise, shards=1):
    """`quantise` takes a layer's name and matrix, and gives a format's result, or None.

    Gives the folders of the checkpoint and of its twin.
    """
    twin = Path(models.save(model, folder / "twin"))
    target = Path(shutil.copytree(twin, folder / "quantised"))
    dense = {name: t.clone() for name, t in load_file(twin / "model.safetensors").items()}
    tensors = dict(dense)
    for name, weight in list(dense.items()):
        layer = name.removesuffix(".weight")
        turn = torch.t if ".c_" in name else torch.clone  # GPT-2's are [inputs, outputs]
        if (
            layer != name
            and weight.dim() == 2
            and (result := quantise(layer, turn(weight).float()))
        ):
            del tensors[name]
            tensors = {f"{layer}.{key}": value for key, value in result[0].items()} | tensors
            dense[name] = turn(result[1])
    save_tensors(dense, twin)
    save_tensors(tensors, target, shards)
    edit_json(target / "config.json", quantization_config=config)
    return str(target), str(twin)


def write_gptq(model, folder, shards=1, **options):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32} | options
    return write(model, folder, config, in_layers(gptq, **options), shards)


def in_layers(format, **options):
    """Quantises what the usual tools do: the layers' matrices, but not a router."""

    def quantise(name, weight):
        is_router = name.endswith((".gate", ".router"))
        return format(weight, **options) if name.count(".") > 2 and not is_router else None

    return quantise


def save_tensors(tensors, folder, shards=1):
    tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    (folder / "model.safetensors").unlink()
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return
    files = {name: f"part-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def on_the_hub(folders, cache, monkeypatch):
    """Serves each folder as the repository of that name. Yields the paths that were asked for."""
    repos = {
        name: {"main": {path.name: path.read_bytes() for path in Path(folder).iterdir()}}
        for name, folder in folders.items()
    }
    return hub.serve(repos, cache, monkeypatch)


def open_source(name, **settings):
    target = TargetSettings(model_name=str(name), **settings)
    return opening.open_source(load_card(target), target, torch.device("cpu"))


def assert_weights(source, expected):
    assert source.tensors.keys() == expected.keys()
    for name, weight in source.tensors.items():
        dense = weight.dense() if isinstance(weight, QuantisedMatrix) else weight
        assert torch.equal(dense, expected[name]), name


def last_logits(engine, tokens):
    (sequence := Sequence(engine.cache)).commit(0, tokens)
    return run(engine, [sequence])[0][0]
