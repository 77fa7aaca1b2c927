"""When a model counts as downloaded, so that the hub is not asked."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from specfleet_common.model.card import load_card
from specfleet_common.model.gguf.names import find_cached_file
from specfleet_common.model.hub_cache import is_cached
from specfleet_common.model.store import Store
from specfleet_common.model.stored_card import open_card, recall_card
from specfleet_common.settings import TargetSettings
from tests.support import hub, models

COMMIT = "1" * 40
INDEX = "model.safetensors.index.json"
GENERATION = "generation_config.json"
ON_HUB = TargetSettings(model_name="some/model")


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (folder := tmp_path / "models--some--model" / "snapshots" / COMMIT).mkdir(parents=True)
    (refs := folder.parents[1] / "refs").mkdir()
    (refs / "main").write_text(COMMIT)
    return folder


@pytest.fixture
def files(tiny, tmp_path, monkeypatch):
    """Those of `main`, on a hub. The branch `v2` has another end token."""
    files = {path.name: path.read_bytes() for path in Path(tiny).iterdir()}
    branches = {
        name: files | {GENERATION: json.dumps({"eos_token_id": token}).encode()}
        for name, token in (("main", 7), ("v2", 8))
    }
    with hub.serve({"some/model": branches}, tmp_path / "hub", monkeypatch):
        yield list(files)


def test_a_checkpoint_needs_all_its_shards_and_the_revision_that_is_named(snapshot):
    (snapshot / "config.json").write_text("{}")
    (snapshot / INDEX).write_text(json.dumps({"weight_map": {"x": "a.bin", "y": "b.bin"}}))
    (snapshot / "a.bin").touch()
    assert not is_cached("some/model", None)
    (snapshot / "b.bin").touch()
    assert [is_cached("some/model", name) for name in (None, COMMIT, "v2")] == [True, True, False]
    (snapshot / INDEX).write_text("[")
    assert not is_cached("some/model", None)


def test_a_gguf_file_is_not_taken_for_one_of_a_similar_type_nor_without_a_shard(snapshot):
    for name in ("m-UD-Q4_K_M.gguf", "m-Q8_0-00001-of-00002.gguf"):
        (snapshot / name).touch()
    assert find_cached_file("some/model:UD-Q4_K_M", None) == snapshot / "m-UD-Q4_K_M.gguf"
    assert find_cached_file("some/model:Q4_K_M", None) is None
    assert find_cached_file("some/model:Q8_0", None) is None
    (snapshot / "m-Q8_0-00002-of-00002.gguf").touch()
    assert find_cached_file("some/model:q8_0", None) == snapshot / "m-Q8_0-00001-of-00002.gguf"


@pytest.mark.slow
@pytest.mark.parametrize("missing", [GENERATION, "chat_template.jinja", "tokenizer.json"])
@pytest.mark.parametrize("has_listing", [False, True])
def test_a_file_that_a_download_left_out_is_fetched(files, missing, has_listing):
    if has_listing:
        snapshot_download("some/model", ignore_patterns=missing)
    for name in set(files) - {missing}:
        hf_hub_download("some/model", name)
    card = load_card(ON_HUB)
    assert (card.eos_tokens, card.tokenizer.chat_template) == ((models.EOS, 7), models.TEMPLATE)


@pytest.mark.slow
def test_a_card_that_went_without_a_file_is_not_kept(files, tmp_path):
    store = Store(tmp_path / "cache", 10**8)
    for name in set(files) - {GENERATION}:
        hf_hub_download("some/model", name)
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        assert open_card(ON_HUB, store).eos_tokens == (models.EOS,)
    assert open_card(ON_HUB, store).eos_tokens == (models.EOS, 7)


@pytest.mark.slow
def test_each_revision_has_its_card(files, tmp_path):
    store = Store(tmp_path / "cache", 10**8)
    later = ON_HUB.model_copy(update={"revision": "v2"})
    for read in (open_card, recall_card):
        assert [read(each, store).eos_tokens[-1] for each in (ON_HUB, later)] == [7, 8]
