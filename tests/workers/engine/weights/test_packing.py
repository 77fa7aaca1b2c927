"""What a source hands over, and what it gives up as its weights are packed."""

from types import SimpleNamespace

import pytest
import torch

from specfleet_common.model.families import can_fuse
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.backends.torch.kernels import PORTABLE
from specfleet_workers.engine.batch import Taps
from specfleet_workers.engine.models.fused import FusedModel
from specfleet_workers.engine.models.stock import ATTENTION, StockModel
from specfleet_workers.engine.weights import checkpoint
from specfleet_workers.engine.weights.packing import Packer
from tests.support import models
from tests.support.models import FAMILIES


def packer_of(source):
    progress = SimpleNamespace(advance=lambda amount: None)
    return Packer(source, [PORTABLE], torch.device("cpu"), torch.float32, {}, progress)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pages_of_every_weight_are_released_once(family, tmp_path, monkeypatch):
    model = models.random_model(family).bfloat16()
    settings = TargetSettings(model_name=models.save(model, tmp_path))
    source = checkpoint.CheckpointSource(settings, ATTENTION)
    assert list(source.skeleton.parameters()) == []
    released = []
    monkeypatch.setattr(
        checkpoint, "_release_pages", lambda tensor: released.append(tensor.numel())
    )
    (FusedModel if can_fuse(model.config) else StockModel)(packer_of(source), Taps())
    assert source.tensors == {}
    saved = (buffer for name, buffer in model.named_buffers() if name in model.state_dict())
    assert sum(released) == model.num_parameters() + sum(buffer.numel() for buffer in saved)


def test_a_tied_weight_keeps_its_pages_for_its_other_name(tmp_path, monkeypatch):
    settings = TargetSettings(model_name=models.save(models.random_model("qwen2"), tmp_path))
    source = checkpoint.CheckpointSource(settings, ATTENTION)
    released = []
    monkeypatch.setattr(checkpoint, "_release_pages", released.append)
    source.release("lm_head.weight")
    assert not released


def test_the_packer_needs_only_named_tensors():
    first, second, bias, x = torch.randn(3, 4), torch.randn(5, 4), torch.randn(8), torch.randn(2, 4)
    tensors = {"a.weight": first, "b.weight": second, "a.bias": bias[:3], "b.bias": bias[3:]}
    (linear,) = packer_of(SimpleNamespace(tensors=tensors, release=tensors.pop)).pack([["a", "b"]])
    torch.testing.assert_close(linear(x), x @ torch.cat([first, second]).T + bias)
    assert tensors == {}
