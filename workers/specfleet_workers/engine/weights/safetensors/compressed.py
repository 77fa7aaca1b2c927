"""Reads a matrix of compressed-tensors or FP8. Both store it as [outputs, inputs]."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from specfleet_common.model.quantisation import CompressedWeights, Fp8
from specfleet_workers.engine.weights.quantised import Blocks, Factors, QuantisedMatrix
from specfleet_workers.engine.weights.safetensors.layer import (
    FLOATS,
    Layer,
    as_zeros,
    num_words,
    signed,
    unpack,
)

_FLOAT8 = torch.float8_e4m3fn
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1, by its bits

ReadSlab = Callable[[int, int], Tensor]


def read_fp8(layer: Layer, config: Fp8) -> QuantisedMatrix:
    """Its weights are compressed-tensors' float8, but its config does not give the strategy."""
    key = "weight_scale_inv" if "weight_scale_inv" in layer.tensors else "weight_scale"
    shape = layer.tensors[key].values.shape if key in layer.tensors else ()
    scheme = CompressedWeights(type="float")
    if shape in ((layer.outputs,), (layer.outputs, 1)):
        scheme.strategy = "channel"
    elif any(size > 1 for size in shape):
        scheme.block_structure = config.weight_block_size
    return read_compressed(layer, scheme, key)  # in spite of its name, the "inverse" multiplies


def read_compressed(
    layer: Layer, scheme: CompressedWeights, scale_key: str = "weight_scale"
) -> QuantisedMatrix:
    height, width = scheme.block_structure or (1, scheme.group_size)
    if width is None and scheme.strategy != "channel":
        height = layer.outputs
    group = layer.group(width)
    grid = (-(-layer.outputs // height), -(-layer.inputs // group))
    is_float4 = (scheme.type, scheme.num_bits) == ("float", 4)
    read_codes = _codes(layer, scheme)
    read_scales = _scales(layer, scale_key, grid)
    all_zeros = cache(_zeros(layer, scheme, grid))
    order = layer.take_order("weight_g_idx", group)

    def read(start: int, stop: int) -> Blocks:
        codes = read_codes(start, stop)
        codes = codes if order is None else codes.gather(1, order.expand_as(codes))
        rows = torch.arange(start, stop) // height
        scales = layer.finite(read_scales(rows))
        if is_float4:
            halves = scales.float() / 2 if scales.dtype == torch.float16 else scales / 2
            return Blocks(codes, 4, group, Factors(halves), table=_TWICE_FLOAT4)
        zeros = all_zeros()
        zeros = zeros[rows] if isinstance(zeros, Tensor) else zeros
        if scheme.num_bits == 7:  # for which there is no kernel
            return Blocks(codes + 64, 8, group, Factors(scales), zeros)
        return Blocks(codes, scheme.num_bits, group, Factors(scales), zeros)

    kind = f"{scheme.type}{scheme.num_bits}"
    return QuantisedMatrix((layer.outputs, layer.inputs), kind, read, order)


def _codes(layer: Layer, scheme: CompressedWeights) -> ReadSlab:
    bits = scheme.num_bits
    shape = [layer.outputs, layer.inputs]
    if "weight_shape" in layer.tensors:
        stated = layer.take("weight_shape", (torch.int64, torch.int32), (2,)).tolist()
        if stated != shape:
            raise ValueError(f"{layer} has the shape {stated}, but the config calls for {shape}")
    if scheme.type == "float" and bits == 4:
        packed = layer.take("weight_packed", (torch.uint8,), (layer.outputs, -(-layer.inputs // 2)))
    elif scheme.type == "int" and "weight_packed" in layer.tensors:
        words = num_words(layer.inputs, bits)
        packed = layer.take("weight_packed", (torch.int32,), (layer.outputs, words))
    else:
        levels = layer.take("weight", (torch.int8 if scheme.type == "int" else _FLOAT8,), (*shape,))
        return lambda start, stop: _as_codes(levels[start:stop], bits, layer)
    return lambda start, stop: unpack(packed[start:stop], bits, layer.inputs)


def _as_codes(levels: Tensor, bits: int, layer: Layer) -> Tensor:
    if levels.dtype == _FLOAT8:
        if (levels.view(torch.uint8) & 127).max() == 127:
            raise ValueError(f"{layer} has weights that are not numbers")
        return levels
    codes = levels.view(torch.uint8) + (1 << bits - 1)
    if int(codes.max()) >> bits:
        raise ValueError(f"{layer} has weights of more than the config's {bits} bits")
    return codes


def _scales(layer: Layer, key: str, grid: tuple[int, int]) -> Callable[[Tensor], Tensor]:
    """Makes a reader of some rows of the scales."""
    if "weight_global_scale" in layer.tensors:  # NVFP4
        divisor = layer.take("weight_global_scale", FLOATS, (1,))
        dividends = layer.take(key, (_FLOAT8, *FLOATS), grid)
        return lambda rows: dividends[rows].float() / divisor.float()
    scales = layer.take(key, (*FLOATS, torch.uint8), grid)
    if scales.dtype == torch.uint8:  # powers of two, which bfloat16 holds
        return lambda rows: scales[rows].view(torch.float8_e8m0fnu).bfloat16()
    return lambda rows: scales[rows]


def _zeros(
    layer: Layer, scheme: CompressedWeights, grid: tuple[int, int]
) -> Callable[[], Tensor | int]:
    """Makes a reader of all the zero points."""
    key = "weight_zero_point"
    if scheme.symmetric:
        # Early releases of the library stored them anyway.
        if (unused := layer.tensors.pop(key, None)) and unused.values.float().any():
            raise ValueError(f"{unused} is not 0, but the config calls the weights symmetric")
        return lambda: 0
    bits = scheme.num_bits
    if key in layer.tensors and layer.tensors[key].values.dtype == torch.int32:
        words = layer.take(key, (torch.int32,), (num_words(grid[0], bits), grid[1]))
        return lambda: as_zeros(signed(unpack(words.t(), bits, grid[0]), bits).t().contiguous())
    zeros = layer.take(key, (torch.int8,), grid)
    return lambda: as_zeros(zeros)
