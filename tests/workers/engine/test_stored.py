"""An engine from the store, against one that is built from the model's files."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model

from specfleet_common.model.card import load_card
from specfleet_common.model.families import FAMILIES
from specfleet_common.model.store import Store
from specfleet_common.model.stored_card import open_card
from specfleet_common.settings import DraftSettings, TargetSettings
from specfleet_workers.engine import building, stored
from specfleet_workers.engine.backends.native.matrix import NativeMatrix
from specfleet_workers.engine.loading import load_engine
from tests.support import checkpoints, gguf_files, hub, models
from tests.support.heads.oracle import Oracle
from tests.support.passes import assert_stock

pytestmark = pytest.mark.slow

PROMPT = list(range(10, 30))
NATIVE_FAMILIES = [name for name, family in FAMILIES.items() if family.is_native]


@pytest.fixture
def store(tmp_path):
    if not models.has_native_kernels():
        pytest.skip("needs cc with OpenMP")
    return Store(tmp_path / "cache", 10**9)


def load(name, store, role=TargetSettings, head=None, **options):
    settings = role(model_name=name, device="cpu", kernel="native", kv_cache_gb=0.004, **options)
    return load_engine(open_card(settings, store), settings, head, store)


def load_without_packing(name, store, **options):
    with (
        patch.object(NativeMatrix, "_pack", side_effect=AssertionError("packed again")),
        patch("specfleet_workers.engine.backends.probe._works", return_value=True),  # which packs
    ):
        return load(name, store, **options)


def outcome(engine):
    logits = checkpoints.last_logits(engine, PROMPT).tolist()
    facts = engine.kernel, engine.dtype, engine.cache.shape, engine.expert_rows, engine.max_context
    return logits, engine.fingerprint, engine.details, engine.tuning, engine.max_rows, facts


def assert_stored_equals_fresh(name, store, **options):
    fresh = outcome(load(name, None, **options))
    assert outcome(load(name, store, **options)) == fresh
    assert outcome(load_without_packing(name, store, **options)) == fresh


def test_a_stored_model_needs_none_of_its_files_read(tiny, store):
    load(tiny, store)
    with (
        patch("specfleet_common.model.stored_card.load_card", side_effect=AssertionError),
        patch.object(building, "open_source", side_effect=AssertionError),
    ):
        engine = load(tiny, store)
    assert_stock(tiny, checkpoints.last_logits(engine, PROMPT), PROMPT)


@pytest.mark.parametrize("family", [*NATIVE_FAMILIES, "gpt2"])
def test_every_family_gives_the_same_bits(tmp_path, store, family):
    assert_stored_equals_fresh(models.save(models.random_model(family), tmp_path / "m"), store)


def test_each_way_of_holding_one_model_has_its_entry(tiny, store):
    for options in (
        {},
        {"quantize": "int4"},
        {"quantize": "int8"},
        {"kv_dtype": "float16"},
        {"role": DraftSettings},
        {"role": DraftSettings, "quantize": "int4"},
    ):
        assert_stored_equals_fresh(tiny, store, **options)


def test_settings_that_touch_no_weight_share_an_entry(tiny, store):
    load(tiny, store)
    options = {"max_context": 40, "prefill_chunk": 7, "prefix_cache": 0, "served_model_name": "a"}
    fresh = outcome(load(tiny, None, **options))
    assert outcome(load_without_packing(tiny, store, **options)) == fresh


def test_a_card_with_other_end_tokens_leaves_no_trace_in_the_fingerprint(tiny, store):
    settings = TargetSettings(model_name=tiny, device="cpu", kernel="native", kv_cache_gb=0.004)
    load_engine(replace(load_card(settings), eos_tokens=(7,)), settings, None, store)
    assert_stored_equals_fresh(tiny, store)


@pytest.mark.parametrize("kind", ["F16", "Q4_K", "IQ4_NL", "gptq"])
def test_quantised_files_give_the_same_bits(tmp_path, store, kind):
    model = models.random_model(**gguf_files.WIDE, num_hidden_layers=1)
    if kind == "gptq":
        name, _ = checkpoints.write_gptq(model, tmp_path, desc_act=True)
    else:
        name = gguf_files.save(model, tmp_path / "model.gguf", kind)
    assert_stored_equals_fresh(str(name), store)


def test_a_target_with_a_head_takes_its_matrices_from_the_store(tiny, store):
    with patch.object(building, "load_head", lambda *_: Oracle(tiny)):
        assert_stored_equals_fresh(tiny, store, head=DraftSettings(model_name="oracle"))
    assert_stored_equals_fresh(tiny, store)


def test_a_changed_model_or_adapter_takes_the_place_of_the_old(tmp_path, store):
    for seed in range(2):
        folder = models.save(models.random_model(seed=seed), tmp_path / "m")
        assert_stored_equals_fresh(folder, store)
    assert len(list(store.folder.glob("weights-*"))) == 1
    for _ in range(2):
        config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        get_peft_model(models.random_model(), config).save_pretrained(tmp_path / "lora")
        assert_stored_equals_fresh(folder, store, lora=str(tmp_path / "lora"))


def test_a_model_that_changes_as_it_loads_is_not_stored(tiny, tmp_path, store):
    folder = shutil.copytree(tiny, tmp_path / "m")
    list_details = building.list_details

    def change_config(*arguments):
        checkpoints.edit_json(folder / "config.json", rms_norm_eps=0.125)
        return list_details(*arguments)

    with patch.object(building, "list_details", change_config):
        load(str(folder), store)
    assert not list(store.folder.glob("weights-*"))


def test_a_damaged_cache_is_rebuilt(tiny, store, caplog):
    fresh = outcome(load(tiny, store))
    for file in store.folder.iterdir():
        file.write_bytes(bytes(4096) + file.read_bytes()[4096:])
    assert outcome(load(tiny, store)) == fresh
    assert caplog.text.count("rebuilding a damaged file") == 2  # the card and the weights
    assert outcome(load_without_packing(tiny, store)) == fresh


def test_a_model_that_the_cache_has_no_room_for_still_loads(tiny, store):
    engine = load(tiny, Store(store.folder, 1000))
    assert_stock(tiny, checkpoints.last_logits(engine, PROMPT), PROMPT)
    assert not list(store.folder.iterdir())


def test_weights_that_map_in_small_pages_are_copied(tiny, store):
    expected = checkpoints.last_logits(load(tiny, store), PROMPT)
    with patch.object(stored, "gains_by_copying", return_value=True):
        engine = load_without_packing(tiny, store)
    (file,) = store.folder.glob("weights-*")
    with file.open("r+b") as opened:  # which a mapping would show
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(checkpoints.last_logits(engine, PROMPT), expected)


@pytest.mark.parametrize("kind", ["dense", "gptq", "gguf"])
@pytest.mark.parametrize("has_listing", [False, True])
def test_a_downloaded_model_loads_without_a_word_to_the_hub(
    tmp_path, store, monkeypatch, kind, has_listing
):
    model, name = models.random_model(), "some/model"
    (folder := tmp_path / "m").mkdir()
    if kind == "gguf":
        gguf_files.save(model, folder / "model-F32.gguf")
        name += ":F32"
    elif kind == "gptq":
        folder = Path(checkpoints.write_gptq(model, folder)[0])
    else:
        models.save(model, folder)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with hub.serve({"some/model": {"main": files}}, tmp_path / "hub", monkeypatch) as requests:
        if has_listing:
            snapshot_download("some/model")  # as `hf download` does
            requests.clear()
        fresh = outcome(load(name, store))
        assert has_listing != bool(requests)
        requests.clear()
        assert outcome(load_without_packing(name, store)) == fresh
        assert outcome(load(name, None)) == fresh
        assert requests == []
