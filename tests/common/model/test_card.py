"""What is read from a checkpoint's small files, and what they alone refuse."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.settings import TargetSettings
from tests.support import checkpoints, models


def set_config(**values):
    return lambda folder: checkpoints.edit_json(folder / "config.json", **values)


AWQ = {"quant_method": "awq"}
OWN_CODE = {"AutoConfig": "code.Config"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "settings", "problem"),
    [
        (lambda folder: (folder / "config.json").unlink(), {}, "it has no config.json"),
        (set_config(model_type=None), {}, "its config.json has no model_type"),
        (set_config(model_type="novel"), {}, "'novel' is not supported: transformers lacks it$"),
        (set_config(model_type="novel", auto_map=OWN_CODE), {}, "own code is never run"),
        (set_config(model_type="paligemma"), {}, "'paligemma' is not supported"),
        (set_config(model_type="llava", text_config={"model_type": "mamba"}), {}, "'mamba' is not"),
        (
            set_config(model_type="gemma3", quantization_config={"quant_method": "hqq"}),
            {},
            "the quantisation method 'hqq' is not supported",
        ),
        (set_config(architectures=["LlamaForSequenceClassification"]), {}, "does not generate"),
        (set_config(hidden_act="novel"), {}, "novel"),
        (set_config(quantization_config=AWQ), {"quantize": "int4"}, "it is quantised already"),
    ],
)
def test_a_checkpoint_that_cannot_be_served_is_refused_before_its_weights_download(
    tiny, damage, settings, problem, tmp_path, monkeypatch
):
    damage(folder := Path(shutil.copytree(tiny, tmp_path / "model")))
    with (
        checkpoints.on_the_hub({"a/b": folder}, tmp_path / "cache", monkeypatch) as requests,
        pytest.raises(FatalError, match=f"^cannot load the model a/b: .*{problem}") as error,
    ):
        models.load("a/b", **settings)
    assert "\n" not in str(error.value)
    assert not [path for path in requests if "safetensors" in path]


@pytest.mark.slow
@pytest.mark.parametrize("named_class", [None, "LlamaTokenizerFast", "MistralCommonBackend"])
@pytest.mark.parametrize("has_json", [False, True])
def test_tekken_loads_where_mistral_common_is_installed(named_class, has_json, tmp_path):
    tekken = pytest.importorskip("mistral_common.tokens.tokenizers.tekken")
    shutil.copy(
        Path(tekken.__file__).parents[2] / "data/tekken_240911.json", tmp_path / "tekken.json"
    )
    AutoConfig.for_model("mistral", vocab_size=131072).save_pretrained(tmp_path)
    settings = TargetSettings(model_name=str(tmp_path))
    if has_json:
        load_card(settings).tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    if named_class:
        (tmp_path / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": named_class})
        )
    text = "Grüße, WORLD's 1234 naïve\n\n  tokens! 你好"
    expected = tekken.Tekkenizer.from_file(tmp_path / "tekken.json").encode(text, False, False)
    backend = load_card(settings).tokenizer.backend_tokenizer
    assert backend.encode(text, add_special_tokens=False).ids == expected
