"""Which targets Gemma 4's assistant is taken for."""

import pytest

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.model.heads.card import is_head, load_head_card
from specfleet_common.settings import TargetSettings
from tests.support import checkpoints, models
from tests.support.heads.assistant import Assistant

ALL_FULL = {"layer_types": ["full_attention"] * 5}


def card_of(name):
    return load_card(TargetSettings(model_name=str(name)))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    target = models.save(models.random_model("gemma4_text"), tmp_path_factory.mktemp("gemma"))
    return Assistant(target, (20, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_5_text", {}, "it reads the KV of Gemma 4, not of qwen3_5_text"),
        ("gemma4_text", {"hidden_size": 96}, "it reads hidden states of 80 numbers, not 96"),
        ("gemma4_text", {"vocab_size": 290}, "its target has 300 tokens, not 290"),
        ("gemma4_text", ALL_FULL, "it reads a layer of sliding_attention, and the target has none"),
        ("gemma4_text", models.GEMMA4_MIXTURE, "its full_attention reads 2 KV heads of 32, not 1 "),
    ],
)
def test_that_of_another_target_is_refused(family, options, cause, reference, tmp_path):
    other = models.save(models.random_model(family, **options), tmp_path / "other")
    for head in (reference.save(tmp_path / "head"), reference.save_gguf(tmp_path / "head.gguf")):
        assert is_head(head, None)
        with pytest.raises(ValueError, match=f"made for another target than {other}: {cause}"):
            load_head_card(head, None, card_of(other))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"text_config": None}, "has no text_config"),
        ({"num_centroids": 7}, "cannot choose 3 of 7 equal clusters among 300 tokens"),
        ({"num_centroids": 0}, "cannot choose 3 of 0 "),
        ({"centroid_intermediate_top_k": 21}, "cannot choose 21 of 20 "),
    ],
)
def test_a_config_that_cannot_be_is_refused(values, cause, reference, tmp_path):
    head = reference.save(tmp_path)
    checkpoints.edit_json(tmp_path / "config.json", **values)
    with pytest.raises(ValueError, match=cause):
        load_head_card(head, None, card_of(reference.target))


def test_its_gguf_file_is_no_model_and_must_be_whole(reference, tmp_path):
    head = reference.save_gguf(tmp_path / "a.gguf", tensors={"nextn.pre_projection.weight": None})
    with pytest.raises(FatalError, match="is a drafting head, not a model"):
        card_of(head)
    with pytest.raises(ValueError, match=r"lacks the tensor nextn\.pre_projection\.weight"):
        load_head_card(head, None, card_of(reference.target))
