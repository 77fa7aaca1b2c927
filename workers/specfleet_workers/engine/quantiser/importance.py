"""Guesses from the weights alone which inputs of a matrix are large, and so magnify its errors.

A few inputs of a trained model are far larger than the rest, and cause most of the harm that
rounding does. They leave two marks: their columns are unusually small on average, or hold one
unusually large weight. Every step here is exact or a single float32 operation.
"""

import torch
from torch import Tensor

from specfleet_common.model.families import family_of
from specfleet_workers.engine.weights.quantised import DenseMatrix, slab_bounds
from specfleet_workers.engine.weights.source import WeightSource

_SAMPLED_ROWS = 128
_MOST_IMPORTANCE = 4096  # more would drown a group's other weights in float32 sums
_MOST_RATIO = 64
_LARGEST_WEIGHT = torch.finfo(torch.float16).max

_ATTENTION_NORMS = ("input_layernorm", "ln_1")
_MLP_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2")
# For the matrices that follow a norm, the norm's names. The first that a model has is the one.
_NORMS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn"), _ATTENTION_NORMS),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), _ATTENTION_NORMS),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "c_fc"), _MLP_NORMS),
    "lm_head": ("norm", "ln_f"),
}


def norm_gains(source: WeightSource, path: str) -> Tensor | None:
    """Gives what the norm before a matrix says of its inputs' importance, if there is a norm."""
    *steps, leaf = path.split(".")
    owner = ".".join(steps[:3]) or source.skeleton.base_model_prefix
    names = _NORMS.get(leaf, ())
    if names is _MLP_NORMS and "experts" in steps:
        names = ("pre_feedforward_layernorm_2", *names)  # Gemma 4's experts have their own
    if f"{owner}.post_feedforward_layernorm.weight" in source.tensors:
        # In such a layer it norms the attention's output, and not the MLP's input.
        names = tuple(name for name in names if name != "post_attention_layernorm")
    for name in names:
        if isinstance(weight := source.tensors.get(f"{owner}.{name}.weight"), Tensor):
            gains = (weight.float() + family_of(source.skeleton.config).norm_offset).abs()
            # Within the layers, a small gain often only tames a large input.
            return gains if steps else gains * gains
    return None


def input_importance(weight: DenseMatrix, gains: Tensor | None, name: str) -> Tensor:
    """Weighs each input's squared error. Raises ValueError for weights that no code can hold."""
    peaks = torch.stack([_peaks(weight[slice(*rows)]) for rows in slab_bounds(weight.shape)])
    peaks = peaks.amax(0)
    if not peaks.max() <= _LARGEST_WEIGHT:
        fault = "beyond float16's range" if peaks.isfinite().all() else "not finite"
        raise ValueError(f"{name} cannot be quantised: it has weights that are {fault}")
    # An odd step meets every place in a head. So few float16s add up exactly, in any order.
    sample = weight[:: len(weight) // _SAMPLED_ROWS | 1].abs().half()
    smallness = _relative(sample.sum(0, dtype=torch.float64).float()).reciprocal()
    importance = 1 + _fourth_power(smallness) + _fourth_power(_relative(peaks)) * 0.5
    if gains is not None:
        importance *= _relative(gains.nan_to_num())
    return importance.clamp_max(_MOST_IMPORTANCE)


def _peaks(slab: Tensor) -> Tensor:
    return slab.abs().amax(0).float()


def _relative(values: Tensor) -> Tensor:
    """Gives the ratios to the median, within bounds."""
    return (values / values.median().clamp_min(2.0**-60)).clamp(1 / _MOST_RATIO, _MOST_RATIO)


def _fourth_power(x: Tensor) -> Tensor:
    square = x * x
    return square * square
