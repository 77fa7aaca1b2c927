"""From a GGUF file's RoPE keys and factors to transformers' `rope_parameters`."""

import math
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from specfleet_common.errors import quote
from specfleet_common.model.gguf.file import GgufFile

# Tensors that hold a divisor for each frequency: Llama 3's, and longrope's two.
FACTOR_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_STOPS = 1e20  # a divisor from which on a frequency turns nothing
_ORIGINAL_CONTEXT = ".rope.scaling.original_context_length"
_YARN_OPTIONS = {
    "attention_factor": ".rope.scaling.yarn_attn_factor",
    "beta_fast": ".rope.scaling.yarn_beta_fast",
    "beta_slow": ".rope.scaling.yarn_beta_slow",
}


def rope_parameters(file: GgufFile, head_dim: int, *, rotates_part: bool) -> dict[str, Any]:
    rotated = file.positive(".rope.dimension_count", int, head_dim)
    values = {"rope_theta": file.positive(".rope.freq_base", float, 10_000.0)}
    if rotates_part and rotated < head_dim and not rotated % 2:
        values["partial_rotary_factor"] = rotated / head_dim
    else:
        _check_whole(file, ".rope.dimension_count", head_dim)
    return values | _scaling(file, rotated // 2)


def sliding_parameters(file: GgufFile, theta: float, head_dim: int | None = None) -> dict[str, Any]:
    """Gives the RoPE of the layers with a window, where only the others' is scaled."""
    if head_dim:
        _check_whole(file, ".rope.dimension_count_swa", head_dim)
    theta = file.positive(".rope.freq_base_swa", float, theta)
    return {"rope_type": "default", "rope_theta": theta}


def proportional_parameters(file: GgufFile, head_dim: int) -> dict[str, Any]:
    """Gives Gemma 4's RoPE, which stops its slowest frequencies. A file has vast divisors there."""
    _check_whole(file, ".rope.dimension_count", head_dim)
    divisors = _divisors(file, FACTOR_TENSORS[0], head_dim // 2)
    num_turning = divisors.count(1.0)
    if not num_turning or any(divisor < _STOPS for divisor in divisors[num_turning:]):
        raise file.refusal(f"should have ones and then 1e30s for {FACTOR_TENSORS[0]}")
    return {
        "rope_type": "proportional",
        "rope_theta": file.positive(".rope.freq_base", float, 1_000_000.0),
        "partial_rotary_factor": num_turning / len(divisors),
    }


def _check_whole(file: GgufFile, key: str, head_dim: int) -> None:
    if (rotated := file.positive(key, int, head_dim)) != head_dim:
        raise file.refusal(f"rotates {rotated} of a head's {head_dim}, which is not supported")


def _scaling(file: GgufFile, num_frequencies: int) -> dict[str, Any]:
    kind = file.get(".rope.scaling.type", str) or "linear"
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise file.refusal(f"has the RoPE scaling {quote(kind)}, which is not supported")
    keys = (".rope.scaling.factor", ".rope.scale_linear")  # the second is of older files
    factors = [file.positive(key, float) for key in keys if file.get(key, float)]
    factor = factors[0] if factors and kind != "none" else 1.0
    context = file.positive(".context_length", int)
    llama3, short, long = (_divisors(file, name, num_frequencies) for name in FACTOR_TENSORS)

    if llama3 or short or long or kind == "longrope":
        if kind == "yarn" or bool(short) != bool(long) or bool(llama3) == bool(short):
            raise file.refusal(f"has RoPE factors that do not fit its scaling, {kind}")
        # Llama 3's divisors are longrope's with one range, which is the whole context.
        original = context if llama3 else file.positive(_ORIGINAL_CONTEXT, int)
        return {
            "rope_type": "longrope",
            "short_factor": [divisor * factor for divisor in llama3 or short],
            "long_factor": [divisor * factor for divisor in llama3 or long],
            "factor": max(1.0, context / original),
            "attention_factor": file.positive(".rope.scaling.attn_factor", float, 1.0),
            "original_max_position_embeddings": original,
        }
    if kind == "yarn":
        options = {name: key for name, key in _YARN_OPTIONS.items() if file.get(key, float)}
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": file.positive(_ORIGINAL_CONTEXT, int, context),
            "truncate": file.flag(".rope.scaling.yarn_truncate", True),
            **{name: file.positive(key, float) for name, key in options.items()},
        }
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _divisors(file: GgufFile, name: str, count: int) -> list[float]:
    if not (tensor := file.tensors.get(name)):
        return []
    if (tensor.kind, tensor.shape) == (GGMLQuantizationType.F32, (count,)):
        divisors: list[float] = np.frombuffer(tensor.read(0, tensor.num_bytes), "<f4").tolist()
        if all(0 < divisor < math.inf for divisor in divisors):
            return divisors
    raise file.refusal(f"should have {count} positive numbers in F32 for {name}")
