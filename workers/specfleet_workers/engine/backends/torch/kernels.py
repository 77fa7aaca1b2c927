"""torch's ways to multiply by a weight matrix. On a CPU they decide whether speculation pays."""

import warnings
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

from specfleet_workers.engine.backends.torch.widening import WideningMatrix
from specfleet_workers.engine.weights.packing import Linear, LinearKernel


def _portable(weight: Tensor, bias: Tensor | None) -> Linear:
    copy = weight.clone()
    return lambda x: linear(x, copy, bias)


def _onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    run = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: run(x, packed, bias, "none", [], "")


def _fp16(weight: Tensor, bias: Tensor | None) -> Linear:
    """Packs to half the bytes, while activations and sums stay in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    run = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: run(x, packed)


def _fits_fp16(weight: Tensor) -> bool:
    """Tells whether float16 holds the weights.

    It holds 16-bit checkpoints within its range: only values under 2^-17 lose a bit.
    """
    # In blocks, which stay in the processor's cache.
    errors = [(block - block.half()).abs_().max() for block in weight.flatten().split(2**17)]
    smallest, largest = weight.aminmax()
    return bool(torch.stack(errors).max() <= max(-smallest, largest) * 2**-20)


def _int8(weight: Tensor, bias: Tensor | None) -> Linear:
    """Packs to a byte a weight. That is lossy, so it is for drafters only."""
    packed = _pack_int8(weight, bias)
    halve_range = _int8_saturates()
    run = torch.ops.quantized.linear_dynamic.default
    return lambda x: run(x, packed, halve_range)


def _pack_int8(weight: Tensor, bias: Tensor | None) -> object:
    warnings.filterwarnings("ignore", message=r"torch\.quantize_per_tensor")
    scales = (weight.abs().amax(1) / 127).clamp_min(1e-12).double()
    zeros = torch.zeros(len(scales), dtype=torch.long)
    quantised = torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8)
    return torch.ops.quantized.linear_prepack(quantised, bias)


@cache
def _int8_saturates() -> bool:
    """Tells whether activations must keep to 7 bits: without VNNI, products add in 16."""
    ones = torch.ones(64, 64)
    sums = torch.ops.quantized.linear_dynamic(ones, _pack_int8(ones, None), False)
    return bool(sums.min() < 63)


INT8 = LinearKernel("int8", _int8, tolerance=0.1)
FP16 = LinearKernel("fp16", _fp16, tolerance=1e-4, holds=_fits_fp16)
ONEDNN = LinearKernel("onednn", _onednn, tolerance=1e-4)
PORTABLE = LinearKernel("portable", _portable, tolerance=1e-4, pack_parts=WideningMatrix)
