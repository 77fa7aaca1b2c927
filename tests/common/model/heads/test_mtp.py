"""Whether a target has MTP layers, and whether some that come apart from it are its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.model.heads.card import has_head, is_head, load_head_card
from specfleet_common.settings import TargetSettings
from tests.support import checkpoints, gguf_files, models
from tests.support.heads.mtp import Mtp

INDEX = "model.safetensors.index.json"
DEEPER = {"num_hidden_layers": 8, "layer_types": None}


def card_of(name):
    return load_card(TargetSettings(model_name=str(name)))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Its target is as a fine-tune is saved: with the config's key, and without the tensors."""
    model = models.random_model("qwen3_5_text", mtp_num_hidden_layers=1)
    return Mtp(models.save(model, tmp_path_factory.mktemp("qwen")))


def fine_tuned(reference, folder):
    pass


def with_the_bases_index(reference, folder):
    checkpoints.save_tensors({"lm_head.weight": torch.ones(2)}, folder, shards=2)
    shards = {"mtp.fc.weight": "part-0.safetensors", "mtp.norm.weight": "gone.safetensors"}
    checkpoints.edit_json(folder / INDEX, weight_map=shards)


def with_a_shard_outside(reference, folder):
    save_file(reference.tensors(), folder.parent / "other.safetensors")
    shards = {"mtp.fc.weight": "../other.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))


def whole(reference, folder):
    reference.add_to(folder)


def sharded_without_the_key(reference, folder):
    reference.add_to(folder, shards=3)
    checkpoints.edit_json(folder / "config.json", mtp_num_hidden_layers=0)


def beside(reference, folder):
    save_file(reference.tensors(), folder / "mtp.safetensors")


LAYOUTS = [
    (fine_tuned, False),
    (with_the_bases_index, False),
    (with_a_shard_outside, False),
    (whole, True),
    (sharded_without_the_key, True),
    (beside, True),
]


@pytest.mark.parametrize(("lay_out", "has_layers"), LAYOUTS)
def test_only_the_files_tell_whether_a_checkpoint_has_them(
    lay_out, has_layers, reference, tmp_path
):
    lay_out(reference, folder := shutil.copytree(reference.target, tmp_path / "copy"))
    assert has_head(card_of(folder), None) == has_layers
    assert not is_head(str(folder), None)


@pytest.mark.slow
@pytest.mark.parametrize(("lay_out", "has_layers"), LAYOUTS)
def test_the_hub_tells_without_a_download(lay_out, has_layers, reference, tmp_path, monkeypatch):
    lay_out(reference, folder := shutil.copytree(reference.target, tmp_path / "copy"))
    with checkpoints.on_the_hub({"owner/qwen": folder}, tmp_path / "cache", monkeypatch):
        card = card_of("owner/qwen")
        assert has_head(card, None) == has_layers
        assert not list((tmp_path / "cache").rglob("*.safetensors"))
        for shard in folder.glob("part-*"):  # this hub cannot list its files for transformers
            hf_hub_download("owner/qwen", shard.name)
        if has_layers:
            assert models.load("owner/qwen", head="owner/qwen").head
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert has_head(card, None) == has_layers


def test_a_gguf_file_has_them_if_it_has_their_tensors(reference, tmp_path):
    target = models.stock_model(reference.target)
    plain = gguf_files.save(target, tmp_path / "plain.gguf")
    both = reference.save_gguf(tmp_path / "both.gguf")
    emptied = reference.save_gguf(tmp_path / "e.gguf", tensors={"blk.4.nextn.eh_proj.weight": None})
    alone = reference.save_gguf(tmp_path / "mtp.gguf", alone=True)
    assert [has_head(card_of(name), None) for name in (plain, both, emptied)] == [0, 1, 0]
    assert [is_head(name, None) for name in (plain, both, alone)] == [False, False, True]
    with pytest.raises(FatalError, match="has only the MTP layers"):
        card_of(alone)


def test_another_familys_layers_are_not_taken_up(tmp_path):
    folder = models.save(models.random_model("qwen3"), tmp_path)
    save_file({"mtp.fc.weight": torch.ones(2)}, Path(folder, "mtp.safetensors"))
    card = card_of(folder)
    assert not has_head(card, None)
    with pytest.raises(ValueError, match=r"and not of qwen3$"):
        load_head_card(folder, None, card)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_5_text", {"hidden_size": 96}, "it reads hidden states of 80 numbers, not 96"),
        ("qwen3_5_text", {"vocab_size": 290}, "its target has 300 tokens, not 290"),
        ("qwen3_5_text", DEEPER, "a qwen3_5_text of 4 layers, not a qwen3_5_text of 8 layers"),
        ("qwen3_5_moe_text", {}, "a qwen3_5_text of 4 layers, not a qwen3_5_moe_text of 4 layers"),
    ],
)
def test_those_of_another_target_are_refused(family, options, cause, reference, tmp_path):
    other = models.save(models.random_model(family, **options), tmp_path / "other")
    file = reference.save_gguf(tmp_path / "mtp.gguf", alone=True)
    for head in (file, reference.save_as_speculators(tmp_path / "head")):
        assert is_head(head, None)
        with pytest.raises(ValueError, match=f"made for another target than {other}: {cause}"):
            load_head_card(head, None, card_of(other))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("nextn.eh_proj", None, "mtp.gguf has no MTP layers"),
        ("nextn.hnorm", None, "lacks the tensor blk.4.nextn.hnorm.weight"),
        ("attn_q", torch.ones(8, 80), "has blk.4.attn_q.weight in the shape"),
        ("nextn.gate", torch.ones(80), "for which an MTP layer has no place"),
    ],
)
def test_an_incomplete_gguf_layer_is_refused(name, value, cause, reference, tmp_path):
    tensors = {f"blk.4.{name}.weight": value}
    file = reference.save_gguf(tmp_path / "mtp.gguf", alone=True, tensors=tensors)
    with pytest.raises(ValueError, match=cause):
        load_head_card(file, None, card_of(reference.target))
