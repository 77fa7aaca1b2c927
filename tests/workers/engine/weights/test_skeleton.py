import pytest
import torch

from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.weights.skeleton import make_skeleton
from tests.support.models import FAMILIES, random_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [*((family, {}) for family in FAMILIES), ("llama", {"rope_parameters": YARN})],
)
def test_a_skeleton_has_the_buffers_and_tensor_names_of_the_real_model(family, overrides):
    model = random_model(family, **overrides)
    skeleton = make_skeleton(model.config, ATTENTION, split_experts=False)
    assert not list(skeleton.model.parameters())
    assert skeleton.shapes.keys() == model.state_dict().keys()
    assert skeleton.model.tp_plan == model.tp_plan
    computed = {n: buffer for n, buffer in model.named_buffers() if n not in skeleton.shapes}
    torch.testing.assert_close(dict(skeleton.model.named_buffers()), computed, rtol=0, atol=0)


def test_tensors_that_do_not_fit_the_config_are_named():
    model = random_model("qwen2")
    skeleton = make_skeleton(model.config, ATTENTION)
    tensors = dict(model.named_parameters())
    with pytest.raises(ValueError, match=r"^a\.bin lacks 1 weights, such as lm_head\.weight$"):
        skeleton.check(tensors, "a.bin")
    skeleton.tie(tensors)
    skeleton.check(tensors, "a.bin")
    with pytest.raises(ValueError, match=r"a\.bin has extra, for which the config has no place"):
        skeleton.check(tensors | {"extra": torch.ones(1)}, "a.bin")
    with pytest.raises(ValueError, match=r"norm.weight in a\.bin has the shape \[3\], .* \[64\]"):
        skeleton.check(tensors | {"model.norm.weight": torch.ones(3)}, "a.bin")
