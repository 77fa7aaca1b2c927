"""Every type that is served, through a whole fleet, against transformers' `generate`."""

from dataclasses import replace

import pytest

from specfleet_common.model.families import FAMILIES
from specfleet_workers.engine.models import quirks, stock
from tests.support import models
from tests.support.every_family import CONFIGS, WINDOW, tiny_model
from tests.support.fleet import Fleet

pytestmark = pytest.mark.slow

PROMPT = [20, 170, 45, 299, 8]  # shorter than the window
NUM_TOKENS = 3 * WINDOW


def expected_tokens(folder):
    return models.stock_greedy(folder, PROMPT, NUM_TOKENS, eos_token_id=-1, pad_token_id=0)


def served(url, folder, **flags):
    """The model drafts for itself, so that its trees are deep and their KV is kept."""
    flags |= {"draft.quantize": "none", "target.prefill_chunk": 16}
    with Fleet(url, folder, steady_costs=True, **flags) as fleet:
        return fleet.start(folder).generate(
            prompt_token_ids=PROMPT, temperature=0, max_tokens=NUM_TOKENS, ignore_eos=True
        )


@pytest.mark.parametrize("family", CONFIGS)
def test_greedy_output_equals_generate_past_the_window(any_redis, family, tmp_path):
    folder = models.save(tiny_model(family), tmp_path)
    expected = expected_tokens(folder)
    assert len(set(expected)) >= 5  # a model that repeats itself would hide a fault
    result = served(any_redis, folder)
    assert result["token_ids"] == expected
    assert result["stats"]["accepted_tokens"] >= WINDOW


def wrong_row(family, **values):
    return lambda patch: patch.setitem(FAMILIES, family, replace(FAMILIES[family], **values))


def attention_without(option):
    def attention(*arguments, **options):
        return stock._attention(*arguments, **options | {option: None})

    mapping = stock.AttentionInterface._global_mapping
    return lambda patch: patch.setitem(mapping, stock.ATTENTION, attention)


FAULTS = {
    "starcoder2": wrong_row("starcoder2", windowed_layers="none"),
    "olmo3": wrong_row("olmo3", windowed_layers="all"),
    "vaultgemma": attention_without("softcap"),
    "granite_swa": attention_without("s_aux"),
    "llama4_text": lambda patch: patch.setattr(quirks, "_tune_temperature", lambda *_: None),
    "gemma": lambda patch: patch.setattr(
        stock, "scaled_embedding", lambda path, packer: packer.embedding(path)
    ),
}


@pytest.mark.parametrize("family", FAULTS)
def test_a_wrong_layer_changes_the_tokens(any_redis, family, tmp_path, monkeypatch):
    folder = models.save(tiny_model(family), tmp_path)
    expected = expected_tokens(folder)
    FAULTS[family](monkeypatch)
    tokens = served(any_redis, folder)["token_ids"]
    assert len(tokens) == len(expected)
    assert tokens != expected
