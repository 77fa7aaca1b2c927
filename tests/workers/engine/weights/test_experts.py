from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import linear

from specfleet_workers.engine.weights.experts import split_experts
from specfleet_workers.engine.weights.skeleton import (
    expert_modules,
    linear_layers,
    make_skeleton,
    take_parameters,
)
from tests.support.models import GEMMA4_MIXTURE, random_model


def source_of(model):
    skeleton = deepcopy(model)
    tensors = take_parameters(skeleton)
    return SimpleNamespace(
        skeleton=skeleton,
        tensors=tensors,
        matrices=linear_layers(skeleton),
        dtype=torch.float32,
        checksum=None,
        release=tensors.pop,
    )


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("mixtral", {}), ("qwen3_5_moe_text", {}), ("gemma4_text", GEMMA4_MIXTURE), ("gpt_oss", {})],
)
@torch.no_grad()
def test_an_experts_matrices_compute_what_transformers_does_with_the_stacks(family, overrides):
    model = random_model(family, **overrides)
    source = split_experts(source_of(model))
    expected = make_skeleton(model.config, "eager")
    expected.check(source.tensors, "the source")
    assert source.matrices == expected.matrices

    path = expert_modules(model)[-1]
    module = model.get_submodule(path)

    def project(x, layer):
        prefix = f"{path}.2.{layer}"
        return linear(x, source.tensors[f"{prefix}.weight"], source.tensors.get(f"{prefix}.bias"))

    x = torch.randn(3, model.config.hidden_size)
    gate = project(x, "gate_proj")
    up = project(x, "up_proj")
    if family == "gpt_oss":
        inner = module._apply_gate(torch.stack([gate, up], -1).flatten(1))
    else:
        inner = module.act_fn(gate) * up
    reference = module(x, torch.full((3, 1), 2), torch.ones(3, 1))
    torch.testing.assert_close(project(inner, "down_proj"), reference, rtol=1e-4, atol=1e-4)


def test_a_stack_is_released_with_the_last_of_its_views():
    stacked = source_of(random_model("mixtral"))
    source = split_experts(stacked)
    assert split_experts(source) is source
    last = "model.layers.1.mlp.experts.0.up_proj.weight"
    for name in source.tensors.keys() - {last}:
        source.release(name)
    assert list(stacked.tensors) == ["model.layers.1.mlp.experts.gate_up_proj"]
    source.release(last)
    assert not stacked.tensors
