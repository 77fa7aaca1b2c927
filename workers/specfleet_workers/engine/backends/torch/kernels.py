"""The ways to multiply by a weight matrix. On a CPU they decide whether speculation pays."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from specfleet_workers.engine.backends.native.matrix import Matrix

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Kernel:
    name: str
    pack: Callable[[Tensor, Tensor | None], Linear]  # copies a weight [out, in]; takes a bias
    tolerance: float  # the largest error, relative to the output, of a kernel that works
    holds: Callable[[Tensor], bool] = lambda weight: True


def _portable(weight: Tensor, bias: Tensor | None) -> Linear:
    own = weight.clone()
    return lambda x: linear(x, own, bias)


def _onednn(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
    run = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: run(x, packed, bias, "none", [], "")


def _fp16(weight: Tensor, bias: Tensor | None) -> Linear:
    """Half the bytes to stream, while activations and sums stay in float32."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    run = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: run(x, packed)


def _fits_fp16(weight: Tensor) -> bool:
    """True of 16-bit checkpoints within float16's range: only values under 2^-17 lose a bit."""
    # In blocks, which stay in the processor's cache.
    errors = [(block - block.half()).abs_().max() for block in weight.flatten().split(2**17)]
    smallest, largest = weight.aminmax()
    return bool(torch.stack(errors).max() <= max(-smallest, largest) * 2**-20)


def _int8(weight: Tensor, bias: Tensor | None) -> Linear:
    """Lossy, so for drafters only."""
    packed, halve_range = _pack_int8(weight, bias), _int8_saturates()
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
    """Processors without VNNI add products in 16 bits, and need activations of 7."""
    ones = torch.ones(64, 64)
    sums = torch.ops.quantized.linear_dynamic(ones, _pack_int8(ones, None), False)
    return bool(sums.min() < 63)


NATIVE = Kernel("native", Matrix, tolerance=1e-4)
NATIVE_INT8 = Kernel("native", partial(Matrix, lossy=True), tolerance=0.1)
INT8 = Kernel("int8", _int8, tolerance=0.1)
FP16 = Kernel("fp16", _fp16, tolerance=1e-4, holds=_fits_fp16)
ONEDNN = Kernel("onednn", _onednn, tolerance=1e-4)
PORTABLE = Kernel("portable", _portable, tolerance=1e-4)
