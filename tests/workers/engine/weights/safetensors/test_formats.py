"""Each format's weights, against its library or against the codes that were written."""

from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from specfleet_common.model.quantisation import Awq, CompressedWeights, Fp8, Gptq
from specfleet_workers.engine.weights.safetensors.compressed import read_compressed, read_fp8
from specfleet_workers.engine.weights.safetensors.files import MappedTensor
from specfleet_workers.engine.weights.safetensors.gptq import read_awq, read_gptq
from specfleet_workers.engine.weights.safetensors.layer import Layer
from tests.support import checkpoints

OUTPUTS, INPUTS = 64, 96
GROUP = {"strategy": "group", "group_size": 32}
FLOAT4 = {"num_bits": 4, "type": "float"}


@pytest.fixture
def weight():
    torch.manual_seed(0)
    return torch.randn(OUTPUTS, INPUTS)


def layer_of(tensors):
    mapped = {key: MappedTensor(key, "file", t.contiguous(), None, 0) for key, t in tensors.items()}
    return Layer("layer", OUTPUTS, INPUTS, mapped, "file")


def assert_weights(matrix, expected):
    assert torch.equal(matrix.dense(), expected)
    stored = expected if matrix.order is None else expected[:, matrix.order]
    assert torch.equal(matrix.read(13, 42).dense(), stored[13:42])


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"group_size": 32},
        {"group_size": -1, "sym": False},
        {"group_size": 64, "sym": False, "desc_act": True},  # the last group is short
        {"group_size": 16, "sym": False, "checkpoint_format": "gptq_v2"},
    ],
)
def test_gptq_gives_the_weights_that_were_written(weight, bits, options):
    tensors, expected = checkpoints.gptq(weight, bits, **options)
    matrix = read_gptq(layer_of(tensors), Gptq(bits=bits, **options))
    assert_weights(matrix, expected)
    slab = matrix.read(0, 1)
    assert slab.scales.coarse.dtype == torch.float16
    assert isinstance(slab.zeros, int) == options.get("sym", True)
    assert (matrix.order is not None) == options.get("desc_act", False)


def test_awq_gives_the_weights_that_were_written(weight):
    tensors, expected = checkpoints.awq(weight)
    assert_weights(read_awq(layer_of(tensors), Awq(group_size=32)), expected)


@pytest.mark.parametrize(
    ("format", "options", "grid"),
    [
        *(("pack-quantized", GROUP | {"num_bits": bits}, (64, 3)) for bits in range(2, 9)),
        ("pack-quantized", GROUP | {"num_bits": 4, "symmetric": False}, (64, 3)),
        ("pack-quantized", {"num_bits": 3, "strategy": "channel", "symmetric": False}, (64, 1)),
        ("pack-quantized", {"num_bits": 4, "symmetric": False}, (1,)),
        ("int-quantized", {"strategy": "channel"}, (64, 1)),
        ("int-quantized", {"group_size": -1, "symmetric": False}, (64, 1)),
        ("int-quantized", {"strategy": "tensor"}, (1,)),
        ("naive-quantized", GROUP | {"num_bits": 4}, (64, 3)),
        ("float-quantized", {"type": "float", "strategy": "tensor"}, (1,)),
        ("float-quantized", {"type": "float", "strategy": "channel"}, (64, 1)),
        (
            "float-quantized",
            {"type": "float", "strategy": "block", "block_structure": [48, 64]},
            (2, 2),
        ),
        ("mxfp8-quantized", GROUP | {"type": "float"}, (64, 3)),
        ("mxfp4-pack-quantized", GROUP | FLOAT4, (64, 3)),
        ("nvfp4-pack-quantized", FLOAT4 | {"strategy": "tensor_group", "group_size": 16}, (64, 6)),
    ],
)
def test_compressed_tensors_gives_the_librarys_weights(weight, format, options, grid):
    args = QuantizationArgs(**options)
    scale = (1 + torch.rand(grid)) * 4 / 2**args.num_bits
    scale = scale.log2().round().exp2() if format.startswith("mx") else scale
    scale = scale.to(torch.float8_e4m3fn if format.startswith("nv") else torch.bfloat16).float()
    zeros = None if args.symmetric else torch.randint(-4, 4, grid, dtype=torch.int8)
    divisor = torch.tensor([1.37]) if format.startswith("nv") else None
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zeros}
    state = {k: v for k, v in (state | {"weight_global_scale": divisor}).items() if v is not None}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    tensors = BaseCompressor.get_value_from_registry(format).compress(state, scheme)

    levels = quantize(weight, scale, zeros, args, global_scale=divisor)
    expected = dequantize(levels, scale, zeros, args, global_scale=divisor)
    assert len(expected.unique()) > 8
    layer = layer_of(tensors)
    assert_weights(read_compressed(layer, CompressedWeights(**args.model_dump())), expected)
    assert not layer.tensors


def test_compressed_tensors_may_give_each_input_its_group(weight):
    """The library no longer reads these, so its weights are those of the sorted inputs."""
    args = QuantizationArgs(**GROUP)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry("int-quantized")
    state = {"weight": weight, "weight_scale": (1 + torch.rand(OUTPUTS, 3)) / 50}
    tensors = compressor.compress(state, scheme)
    places = torch.randperm(INPUTS)
    shuffled = tensors | {"weight": tensors["weight"][:, places], "weight_g_idx": places // 32}
    expected = compressor.decompress(tensors, scheme)["weight"][:, places]
    assert_weights(read_compressed(layer_of(shuffled), CompressedWeights(**GROUP)), expected)


@pytest.mark.parametrize(
    ("block", "scale_fmt", "key"),
    [
        ((16, 32), "float", "weight_scale_inv"),
        ((16, 32), "ue8m0", "weight_scale_inv"),
        (None, "float", "weight_scale"),
        ((1, INPUTS), "float", "weight_scale"),  # as fbgemm_fp8 has them
    ],
)
def test_fp8_gives_the_weights_of_transformers(weight, block, scale_fmt, key):
    config = SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    quantiser = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantiser).convert({"layer.weight": weight}).values()
    expected = Fp8Dequantize(quantiser)._dequantize_one(codes, scales, torch.float32)
    stored = scales.view(torch.uint8) if scale_fmt == "ue8m0" else scales.squeeze()
    ours = Fp8(weight_block_size=block) if key == "weight_scale_inv" else Fp8()
    assert_weights(read_fp8(layer_of({"weight": codes, key: stored}), ours), expected)
