"""The types whose codes point into a codebook of vectors, widened to 8 bits a weight."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from specfleet_workers.engine.weights.gguf.blocks import Raw
from specfleet_workers.engine.weights.quantised import Blocks, Factors

CODEBOOK_KINDS = (
    *(Kind.IQ1_S, Kind.IQ1_M, Kind.IQ2_XXS, Kind.IQ2_XS, Kind.IQ2_S),
    *(Kind.IQ3_XXS, Kind.IQ3_S),
)
_GROUP = 16
_UNIT = 2.0**-27  # every weight is a multiple of an eighth of the smallest float16


def widen(rows: Raw, kind: Kind) -> Blocks:
    """Takes [outputs, bytes], and changes no weight's value.

    In each of these types, a group's weights are one scale times whole numbers of at most 62. So
    their greatest common divisor will do as a scale, whatever the layout was.
    """
    with np.errstate(invalid="ignore"):
        weights = gguf.dequantize(rows, kind).reshape(len(rows), -1, _GROUP)
        units = (weights / np.float32(_UNIT)).astype(np.int64)
    scales = np.maximum(np.gcd.reduce(units, axis=-1), 1).astype(np.float32) * np.float32(_UNIT)
    is_finite = np.isfinite(weights).all(-1)
    scales[~is_finite] = np.nan  # for the caller to find, as in the other types
    levels = torch.from_numpy(weights / scales[..., None]).flatten(1)
    return Blocks(levels.add_(128).to(torch.uint8), 8, _GROUP, Factors(torch.from_numpy(scales)))
