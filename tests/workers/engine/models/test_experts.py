from types import SimpleNamespace

import pytest
import torch

from specfleet_workers.engine.backends.torch.kernels import PORTABLE
from specfleet_workers.engine.models.experts import PackedExperts
from specfleet_workers.engine.weights.packing import Packer
from specfleet_workers.engine.weights.skeleton import expert_modules, split_stack
from tests.support import models


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"num_experts": 5}),
        ("qwen3_5_moe_text", {}),
        ("gemma4_text", models.GEMMA4_MIXTURE),
        ("gpt_oss", {}),
    ],
)
def test_experts_equal_transformers_in_whatever_order_the_router_lists_them(family, overrides):
    model = models.random_model(family, **overrides).requires_grad_(False)
    path = expert_modules(model)[0]
    stock = model.get_submodule(path)
    tensors = {}
    for name, stack in stock.named_parameters(path):
        tensors |= split_stack(model, name, stack)
    source = SimpleNamespace(skeleton=model, tensors=tensors, release=tensors.pop)
    progress = SimpleNamespace(advance=lambda amount: None)
    packer = Packer(source, [PORTABLE], torch.device("cpu"), torch.float32, {}, progress)
    experts = PackedExperts(path, packer)
    assert not tensors

    x = torch.randn(7, model.config.hidden_size)
    shares, chosen = torch.rand(7, 4).topk(3)  # the last expert gets no row
    output = experts(x, chosen, shares)
    torch.testing.assert_close(output, stock(x, chosen, shares), atol=1e-4, rtol=0)
    assert torch.equal(experts(x, chosen.flip(1), shares.flip(1)), output)
