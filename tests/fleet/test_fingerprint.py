"""Members whose model or kernel differs a little never share a request."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from specfleet_common.errors import FatalError
from tests.support import models
from tests.support.fleet import Fleet, wait_until

ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    model = models.random_model("mistral")
    model.config.max_position_embeddings = 2**15
    return models.save(model, tmp_path_factory.mktemp("mistral"))


@pytest.fixture(scope="module")
def serving(any_redis, mistral):
    with Fleet(any_redis, mistral) as fleet:
        fleet.add_worker("target")
        yield fleet


def edited(model, folder, file="config.json", **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return {"target.model_name": str(folder)}


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"sliding_window": 3}, "config's sliding_window is 3 here"),
        ("config.json", {"rms_norm_eps": 0.1}, "rms_norm_eps is 0.1 here, and the default there"),
        ("config.json", {"hidden_act": "gelu"}, "hidden_act is gelu here"),
        ("generation_config.json", {"eos_token_id": 9}, "the end tokens"),
    ],
)
def test_a_target_with_another_config_is_refused(serving, mistral, tmp_path, file, change, cause):
    with pytest.raises(FatalError, match=cause):
        serving.add_worker("target", **edited(mistral, tmp_path, file, **change))


def test_a_target_with_one_other_weight_is_refused(serving, mistral, tmp_path):
    other = edited(mistral, tmp_path)
    weights = load_file(f"{mistral}/model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] += 1
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(FatalError, match="the weights' checksum"):
        serving.add_worker("target", **other)


def test_a_target_on_another_kernel_is_refused(serving):
    (running, *_) = serving.members()
    if running["kernel"] == "portable":
        pytest.skip("this machine has one kernel")
    with pytest.raises(FatalError, match=f"the kernel is portable here, and {running['kernel']}"):
        serving.add_worker("target", **{"target.kernel": "portable"})


def test_a_copy_that_another_transformers_saved_joins(serving, mistral, tmp_path):
    serving.add_worker("target", **edited(mistral, tmp_path, transformers_version="4.40.0"))
    wait_until(lambda: len(serving.members()) == 2)


def test_a_request_does_not_go_on_under_another_config(any_redis, mistral, tmp_path):
    with Fleet(any_redis, mistral) as fleet:
        running = fleet.start().send(**ENDLESS)
        wait_until(lambda: len(fleet.entries(running)) > 1)
        fleet.target.stop()
        fleet.add_worker("target", **edited(mistral, tmp_path, rms_norm_eps=0.1))
        assert fleet.result(running)["code"] == "unavailable"
        before = fleet.entries(running)[0][1]["fingerprint"]
        assert fleet.generate(prompt="a", max_tokens=1).events[0]["fingerprint"] != before


def test_a_request_does_not_go_on_with_other_sampling_defaults(any_redis, mistral, tmp_path):
    edited(mistral, tmp_path)
    with Fleet(any_redis, str(tmp_path)) as fleet:
        running = fleet.start().send(**ENDLESS)
        wait_until(lambda: len(fleet.entries(running)) > 1)
        fleet.orchestrator.stop()
        edited(mistral, tmp_path, "generation_config.json", do_sample=True, temperature=0.3)
        fleet.add_orchestrator()
        assert "generation config" in fleet.result(running)["message"]
