import pytest
import torch

from specfleet_common.errors import FatalError
from specfleet_common.model.layer_states import PagedState, RecurrentState
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.cache import memory
from specfleet_workers.engine.cache.kv_cache import KVShape
from tests.support import models


def test_the_cache_keeps_to_its_budget_and_limits_the_context(tiny):
    bytes_per_token = 2 * 2 * 2 * 16 * 4  # keys and values, layers, heads, width, float32
    engine = models.load(tiny, kv_cache_gb=70 * bytes_per_token / 1e9)
    assert engine.cache.capacity == engine.max_context == 64


@pytest.mark.parametrize(
    ("options", "num_tokens"),
    [
        ({}, 1600),
        ({"drafter": True, "kv_dtype": "float32"}, 480),
        ({"kv_cache_fraction": 0.9}, 2880),
    ],
)
def test_the_cache_takes_its_fraction_of_free_memory(tiny, monkeypatch, options, num_tokens):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 3201 * 512)
    assert models.load(tiny, kv_cache_gb=None, **options).cache.capacity == num_tokens


def test_a_fraction_too_small_for_a_page_is_named(tiny):
    with pytest.raises(FatalError, match=r"kv_cache_fraction of 1e-12 .* holds no page"):
        models.load(tiny, kv_cache_gb=None, kv_cache_fraction=1e-12)


@pytest.mark.parametrize("num_periods", range(1, 17))
def test_the_least_size_that_a_refusal_names_is_enough(num_periods):
    period = [RecurrentState(16, 32, 128, 128, 4)] * 3 + [PagedState(2, 256, None)]
    shape = KVShape(period * num_periods, torch.half, transposed_keys=True)

    def size(gb):
        return memory.size_cache(TargetSettings(kv_cache_gb=gb), shape, 99, torch.device("cpu"), 1)

    with pytest.raises(ValueError, match="needs a kv_cache_gb of at least") as refusal:
        size(1e-6)
    assert size(float(str(refusal.value).split()[-1])).num_states == 1
