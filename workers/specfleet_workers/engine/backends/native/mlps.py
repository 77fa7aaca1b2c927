"""The steps of a layer's second block: an MLP, a mixture of experts, or both."""

import ctypes
from ctypes import c_int, c_void_p
from typing import Any

from torch import Tensor

from specfleet_common.model.families import own_value
from specfleet_workers.engine.backends.native.matrix import fields
from specfleet_workers.engine.backends.native.program import (
    SLIM,
    WIDE,
    Activation,
    Kind,
    Place,
    Program,
)

_SILU, _GELU, _CLAMPED_SILU, _SIGMOID_OF_FIRST = range(4)
SILU = Activation(_SILU)
_ACTIVATIONS = {"silu": SILU, "gelu_pytorch_tanh": Activation(_GELU)}
_SCORES = Place("scores")
_SHARED = Place("shared")


class _CMixture(ctypes.Structure):
    """`Mixture` in mixture.h."""

    _fields_ = (
        *fields(c_void_p, "gate_ups downs scales"),
        *fields(c_int, "num_experts num_chosen renormalises"),
        ("activation", Activation),
    )


def activation_of(config: Any) -> Activation | None:
    """Gives the activation of the model's MLPs, if the kernels have it."""
    if config.model_type == "gpt_oss":
        return Activation(_CLAMPED_SILU, config.swiglu_alpha, config.swiglu_limit)
    return _ACTIVATIONS.get(own_value(config, "hidden_activation") or config.hidden_act)


def add_mlp(program: Program, path: str, out: Place, *, adds: bool) -> None:
    """Appends what the module at `path` makes of `SLIM`."""
    module = program.packer.source.skeleton.get_submodule(path)
    if not hasattr(module, "experts"):
        _add_dense(program, path, out, adds=adds)
        return
    router = "router" if hasattr(module, "router") else "gate"
    add_router(program, f"{path}.{router}")
    num_chosen = getattr(module, router).top_k
    renormalises = getattr(getattr(module, router), "norm_topk_prob", True)
    if hasattr(module, "shared_expert"):
        width = program.config.hidden_size
        _add_dense(program, f"{path}.shared_expert", _SHARED, adds=False)
        program.multiply([f"{path}.shared_expert_gate"], SLIM, WIDE)
        gate = Activation(_SIGMOID_OF_FIRST)
        program.add(Kind.ACTIVATE, WIDE, _SHARED, width, gate, other=_SHARED)
        program.add(Kind.SCALE, _SHARED, out, width, number=1.0, adds=adds)
        adds = True
    add_experts(program, f"{path}.experts", out, num_chosen, renormalises=renormalises, adds=adds)


def add_router(program: Program, layer: str) -> None:
    """Appends the scores that a linear layer gives the experts for `SLIM`."""
    program.multiply([layer], SLIM, _SCORES)


def add_experts(
    program: Program,
    path: str,
    out: Place,
    num_chosen: int,
    *,
    renormalises: bool = True,
    scales: Tensor | None = None,
    adds: bool = False,
) -> None:
    """Appends the sum of the experts that the last router chose, for `SLIM`."""
    count = program.packer.source.skeleton.get_submodule(path).num_experts
    experts = [f"{path}.{index}" for index in range(count)]
    mixture = _CMixture(
        program.keep(program.matrices([[f"{e}.gate_proj", f"{e}.up_proj"] for e in experts])),
        program.keep(program.matrices([[f"{e}.down_proj"] for e in experts])),
        program.keep(scales),
        count,
        num_chosen,
        renormalises,
        activation_of(program.config),
    )
    program.add(Kind.MIX, SLIM, out, program.config.hidden_size, mixture, other=_SCORES, adds=adds)


def _add_dense(program: Program, path: str, out: Place, *, adds: bool) -> None:
    is_joined = f"{path}.gate_up_proj.weight" in program.packer.source.tensors
    names = ["gate_up_proj"] if is_joined else ["gate_proj", "up_proj"]
    inner = program.multiply([f"{path}.{name}" for name in names], SLIM, WIDE) // 2
    activation = activation_of(program.config)
    program.add(Kind.ACTIVATE, WIDE, WIDE, inner, activation, other=WIDE.at(inner))
    program.multiply([f"{path}.down_proj"], WIDE, out, adds=adds)
