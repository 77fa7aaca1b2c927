"""The layout of each of GGUF's block types, and how it unpacks into `Blocks`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

from specfleet_workers.engine.weights.quantised import Blocks, Factors

# Some rows of a matrix, or one field of them, as [outputs, blocks, bytes] in uint8.
Raw = NDArray[Any]


def unpack(rows: Raw, kind: Kind) -> Blocks:
    """Takes [outputs, bytes] of a type in `LAYOUTS`."""
    return LAYOUTS[kind](rows.reshape(len(rows), -1, GGML_QUANT_SIZES[kind][1]))


def _fields(raw: Raw, *sizes: int) -> list[Raw]:
    """Cuts each block into fields of these sizes, and one of what is left."""
    return np.split(raw, np.cumsum(sizes), axis=-1)


def _digits(field: Raw, bits: int, run: int) -> Raw:
    """Unpacks numbers of `bits` bits. Each `run` bytes give their lowest first, then the next."""
    runs = np.ascontiguousarray(field).reshape(*field.shape[:2], -1, 1, run)
    digits = np.concatenate([runs >> shift for shift in range(0, 8, bits)], axis=3)
    digits &= 2**bits - 1
    return digits.reshape(*field.shape[:2], -1)


def _rows(values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)).flatten(1)


def _half(field: Raw) -> Tensor:
    return _rows(field.copy().view(np.float16))


def _two_level(coarse: Raw, fine: Raw) -> Factors:
    return Factors(_half(coarse), _rows(fine.view(np.int8)), fine.shape[-1])


def _small_codes(packed: Raw, bits: int) -> Tensor:
    """Gives the codes of a block of 32. Fifth bits, if any, come first and are in order."""
    codes = _digits(packed[..., -16:], 4, 16)
    if bits == 5:
        codes |= np.unpackbits(packed[..., :4], axis=-1, bitorder="little") << 4
    return _rows(codes)


def _centred(raw: Raw, bits: int, table: tuple[int, ...] | None = None) -> Blocks:
    scale, packed = _fields(raw, 2)
    return Blocks(_small_codes(packed, bits), bits, 32, Factors(_half(scale)), table=table)


def _with_minimum(raw: Raw, bits: int) -> Blocks:
    scale, minimum, packed = _fields(raw, 2, 2)
    offsets = Factors(-_half(minimum))
    codes = _small_codes(packed, bits)
    return Blocks(codes, bits, 32, Factors(_half(scale)), -(2 ** (bits - 1)), offsets)


def _q8_0(raw: Raw) -> Blocks:
    scale, levels = _fields(raw, 2)
    return Blocks(_rows(levels ^ 128), 8, 32, Factors(_half(scale)))


def _q2_k(raw: Raw) -> Blocks:
    fine, packed, scale, offset = _fields(raw, 16, 64, 2)
    scales = _two_level(scale, fine & 15)
    return Blocks(_rows(_digits(packed, 2, 32)), 2, 16, scales, -2, _two_level(offset, fine >> 4))


def _q3_k(raw: Raw) -> Blocks:
    high, low, fine_low, fine_high, scale = _fields(raw, 32, 64, 8, 4)
    fine = (_digits(fine_low, 4, 8) | _digits(fine_high, 2, 4) << 4) - 32
    codes = _digits(low, 2, 32) | _digits(high, 1, 32) << 2
    return Blocks(_rows(codes), 3, 16, _two_level(scale, fine))


def _q4_k_or_q5_k(raw: Raw, bits: int) -> Blocks:
    scale, offset, first_scales, first_offsets, last, packed = _fields(raw, 2, 2, 4, 4, 4)
    # Of eight 6-bit numbers, the last four have their top bits in the bytes of the first four.
    scales, offsets = (
        _two_level(coarse, np.concatenate([first & 63, low | first >> 6 << 4], axis=-1))
        for coarse, first, low in (
            (scale, first_scales, last & 15),
            (offset, first_offsets, last >> 4),
        )
    )
    codes = _digits(packed[..., -128:], 4, 32)
    if bits == 5:
        codes |= _digits(packed[..., :32], 1, 32) << 4
    return Blocks(_rows(codes), bits, 32, scales, -(2 ** (bits - 1)), offsets)


def _q6_k(raw: Raw) -> Blocks:
    low, high, fine, scale = _fields(raw, 128, 64, 16)
    codes = _digits(low, 4, 64) | _digits(high, 2, 32) << 4
    return Blocks(_rows(codes), 6, 16, _two_level(scale, fine))


def _iq4_xs(raw: Raw) -> Blocks:
    scale, fine_high, fine_low, packed = _fields(raw, 2, 2, 4)
    scales = _two_level(scale, (_digits(fine_low, 4, 1) | _digits(fine_high, 2, 1) << 4) - 32)
    return Blocks(_rows(_digits(packed, 4, 16)), 4, 32, scales, table=quants.IQ4_NL.kvalues)


def _ternary(codes: Raw, scale: Raw) -> Blocks:
    ones = np.ones((*scale.shape[:2], 8), np.uint8)
    return Blocks(_rows(codes), 2, 32, _two_level(scale, ones), zeros=-1)


def _tq1_0(raw: Raw) -> Blocks:
    *parts, scale = _fields(raw, 32, 16, 4)
    # A byte is a fraction of 256, whose digits in base 3 are the codes.
    shifted = [
        part * np.uint8(3**place)
        for part, places in zip(parts, (5, 5, 4), strict=True)
        for place in range(places)
    ]
    codes = np.concatenate(shifted, axis=-1).astype(np.uint16) * 3 >> 8
    return _ternary(codes.astype(np.uint8), scale)


def _tq2_0(raw: Raw) -> Blocks:
    packed, scale = _fields(raw, 64)
    return _ternary(_digits(packed, 2, 32), scale)


def _mxfp4(raw: Raw) -> Blocks:
    exponent, packed = _fields(raw, 1)
    scales = Factors(_rows(quants.MXFP4.e8m0_to_fp32_half(exponent)).bfloat16())
    return Blocks(_rows(_digits(packed, 4, 16)), 4, 32, scales, table=quants.MXFP4.kvalues)


def _nvfp4(raw: Raw) -> Blocks:
    scale, packed = _fields(raw, 4)
    scales = Factors(_rows(quants.NVFP4.ue4m3_to_fp32(scale)).half())
    return Blocks(_rows(_digits(packed, 4, 8)), 4, 16, scales, table=quants.NVFP4.kvalues)


LAYOUTS: dict[Kind, Callable[[Raw], Blocks]] = {
    Kind.Q4_0: partial(_centred, bits=4),
    Kind.Q4_1: partial(_with_minimum, bits=4),
    Kind.Q5_0: partial(_centred, bits=5),
    Kind.Q5_1: partial(_with_minimum, bits=5),
    Kind.Q8_0: _q8_0,
    Kind.Q2_K: _q2_k,
    Kind.Q3_K: _q3_k,
    Kind.Q4_K: partial(_q4_k_or_q5_k, bits=4),
    Kind.Q5_K: partial(_q4_k_or_q5_k, bits=5),
    Kind.Q6_K: _q6_k,
    Kind.IQ4_NL: partial(_centred, bits=4, table=quants.IQ4_NL.kvalues),
    Kind.IQ4_XS: _iq4_xs,
    Kind.TQ1_0: _tq1_0,
    Kind.TQ2_0: _tq2_0,
    Kind.MXFP4: _mxfp4,
    Kind.NVFP4: _nvfp4,
}
