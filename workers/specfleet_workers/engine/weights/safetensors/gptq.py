"""Reads a matrix of GPTQ or AWQ. Both store it as [inputs, outputs], in 32-bit words."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from specfleet_common.model.quantisation import Awq, Gptq
from specfleet_workers.engine.weights.quantised import Blocks, Factors, QuantisedMatrix
from specfleet_workers.engine.weights.safetensors.layer import (
    FLOATS,
    Layer,
    as_zeros,
    num_words,
    signed,
    unpack,
)

_WORDS = (torch.int32,)


def read_gptq(layer: Layer, config: Gptq) -> QuantisedMatrix:
    """A word holds neighbouring inputs' codes, or neighbouring outputs' zero points."""
    scheme = config.of_layer(layer.name)
    bits = scheme.bits
    group = layer.group(scheme.group_size)
    words = layer.take("qweight", _WORDS, (num_words(layer.inputs, bits), layer.outputs))
    order = layer.take_order("g_idx", group)

    def read_codes(start: int, stop: int) -> Tensor:
        codes = unpack(words[:, start:stop].t(), bits, layer.inputs)
        return codes if order is None else codes.gather(1, order.expand_as(codes))

    def unpack_zeros(packed: Tensor) -> Tensor:
        if config.format == "gptq_v2":
            return unpack(packed, bits, layer.outputs)
        # The first format stores them one too low.
        if bits == 3:
            return unpack(packed, bits, layer.outputs) + 1 & 7
        # GPTQModel subtracts from whole words, so that a zero point of 0 borrows from the next.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return unpack(packed + ones, bits, layer.outputs)

    read = _reader(layer, bits, group, read_codes, unpack_zeros)
    return QuantisedMatrix((layer.outputs, layer.inputs), f"{config.format} int{bits}", read, order)


def read_awq(layer: Layer, config: Awq) -> QuantisedMatrix:
    """A word holds the codes, or the zero points, of eight neighbouring outputs."""
    words = layer.take("qweight", _WORDS, (layer.inputs, num_words(layer.outputs, 4)))

    def read_codes(start: int, stop: int) -> Tensor:
        codes = _unpack_awq(words[:, start // 8 : num_words(stop, 4)])
        return codes.t()[start % 8 :][: stop - start].contiguous()

    def unpack_zeros(packed: Tensor) -> Tensor:
        return _unpack_awq(packed)[:, : layer.outputs]

    read = _reader(layer, 4, layer.group(config.group_size), read_codes, unpack_zeros)
    return QuantisedMatrix((layer.outputs, layer.inputs), "awq int4", read)


def _unpack_awq(words: Tensor) -> Tensor:
    """A word's low half has the even outputs, and its high half the odd ones."""
    codes = unpack(words, 4, 8 * words.shape[1])
    return codes.view(len(words), -1, 2, 4).transpose(2, 3).flatten(1)


def _reader(
    layer: Layer,
    bits: int,
    group: int,
    read_codes: Callable[[int, int], Tensor],
    unpack_zeros: Callable[[Tensor], Tensor],
) -> Callable[[int, int], Blocks]:
    groups = -(-layer.inputs // group)
    scales = layer.take("scales", FLOATS, (groups, layer.outputs))
    packed_zeros = layer.take("qzeros", _WORDS, (groups, num_words(layer.outputs, bits)))

    @cache
    def all_zeros() -> Tensor | int:
        return as_zeros(signed(unpack_zeros(packed_zeros), bits).t().contiguous())

    def read(start: int, stop: int) -> Blocks:
        zeros = all_zeros()
        zeros = zeros[start:stop] if isinstance(zeros, Tensor) else zeros
        factors = Factors(layer.finite(scales[:, start:stop].t().contiguous()))
        return Blocks(read_codes(start, stop), bits, group, factors, zeros)

    return read
