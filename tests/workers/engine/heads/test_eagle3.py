"""An EAGLE-3 head gives its reference's logits, in every layout and with every option."""

import pytest

from tests.support import models
from tests.support.heads.eagle3 import Eagle3
from tests.support.heads.rounds import head_follows

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BOTH = ("embed_tokens", "lm_head")
OPTIONS = {
    "3.1": {"flags": ["fc_norm", "norm_output"], "layer": "qwen3", "num_outputs": 300},
    "norms first": {"flags": ["norm_before_fc", "norm_before_residual"], "rope": LLAMA3},
    "the target's ends": {"ends": (), "num_outputs": 300, "rope": YARN, "has_bias": True},
    "some of the target's outputs": {"ends": (), "window": 3},
    "narrow": {"ends": BOTH, "width": 32, "rope": {"partial_rotary_factor": 0.5}, "window": 9},
    "fewer tokens": {"ends": BOTH, "vocab_size": 298, "num_outputs": 298},
    "more tokens": {"ends": BOTH, "vocab_size": 303, "num_outputs": 301},
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return models.save(models.random_model(num_hidden_layers=8), tmp_path_factory.mktemp("deep"))


def follows(target, head, reference):
    head_follows(models.load(target, head=head), reference, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_the_layout_of_speculators(tiny, name, tmp_path):
    reference = Eagle3(tiny, [0, 2, 1], **OPTIONS[name])
    follows(tiny, reference.save(tmp_path), reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file_name"),
    [
        ("3.1", "model.safetensors"),
        ("narrow", "model.safetensors"),
        ("norms first", "pytorch_model.bin"),
    ],
)
def test_the_original_layout_taps_three_layers_by_the_targets_depth(
    deep, name, file_name, tmp_path
):
    reference = Eagle3(deep, [2, 4, 5], **OPTIONS[name])
    follows(deep, reference.save_original(tmp_path, file_name), reference)


@pytest.mark.slow
def test_one_without_fc_starts_from_the_targets_final_norm(tiny, tmp_path):
    reference = Eagle3(tiny, None, **OPTIONS["the target's ends"])
    head = reference.save_original(tmp_path, eagle_config={"use_aux_hidden_state": False})
    follows(tiny, head, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"flags": ["norm_before_fc", "norm_before_residual"]},
        {"ends": (), "num_outputs": 300, "has_bias": True},
        {"ends": BOTH, "width": 32},
    ],
)
def test_a_gguf_file(tiny, options, tmp_path):
    reference = Eagle3(tiny, [0, 1, 2], **options)
    follows(tiny, reference.save_gguf(tmp_path / "head.gguf"), reference)
