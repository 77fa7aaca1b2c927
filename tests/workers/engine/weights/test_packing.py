"""What a source hands over, and what it gives up as its weights are packed."""

from types import SimpleNamespace

import pytest
import torch

from specfleet_common.model.families import FAMILIES, can_fuse
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.backends.torch.kernels import PORTABLE
from specfleet_workers.engine.models.fused import FusedModel
from specfleet_workers.engine.models.stock import ATTENTION, StockModel
from specfleet_workers.engine.weights import checkpoint
from specfleet_workers.engine.weights.packing import Packer
from tests.support import models


def packer_of(source):
    progress = SimpleNamespace(advance=lambda amount: None)
    return Packer(source, [PORTABLE], torch.device("cpu"), torch.float32, {}, progress)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_is_released_and_only_tied_ones_keep_their_pages(
    family, tmp_path, monkeypatch
):
    model = models.random_model(family).bfloat16()
    settings = TargetSettings(model_name=models.save(model, tmp_path))
    source = checkpoint.CheckpointSource(settings, ATTENTION)
    assert list(source.skeleton.parameters()) == []
    released = []
    monkeypatch.setattr(
        checkpoint, "_release_pages", lambda tensor: released.append(tensor.numel())
    )
    (FusedModel if can_fuse(model.config) else StockModel)(packer_of(source))
    assert source.tensors == {}
    num_tied = model.lm_head.weight.numel() if model.config.tie_word_embeddings else 0
    assert sum(released) == model.num_parameters() - num_tied


def test_the_packer_needs_only_named_tensors():
    first, second, bias, x = torch.randn(3, 4), torch.randn(5, 4), torch.randn(8), torch.randn(2, 4)
    tensors = {"a.weight": first, "b.weight": second, "a.bias": bias[:3], "b.bias": bias[3:]}
    (linear,) = packer_of(SimpleNamespace(tensors=tensors, release=tensors.pop)).pack([["a", "b"]])
    torch.testing.assert_close(linear(x), x @ torch.cat([first, second]).T + bias)
    assert tensors == {}
