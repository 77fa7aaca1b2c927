import pytest

from specfleet_common.errors import FatalError
from specfleet_workers.engine.cache import memory
from tests.support import models


def test_the_cache_keeps_to_its_budget_and_limits_the_context(tiny):
    bytes_per_token = 2 * 2 * 2 * 16 * 4  # keys and values, layers, heads, width, float32
    engine = models.load(tiny, kv_cache_gb=70 * bytes_per_token / 1e9)
    assert engine.cache.capacity == engine.max_context == 64


@pytest.mark.parametrize(
    ("options", "num_tokens"),
    [({}, 1600), ({"drafter": True}, 480), ({"kv_cache_fraction": 0.9}, 2880)],
)
def test_the_cache_takes_its_fraction_of_free_memory(tiny, monkeypatch, options, num_tokens):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 3201 * 512)
    assert models.load(tiny, kv_cache_gb=None, **options).cache.capacity == num_tokens


def test_a_fraction_too_small_for_a_page_is_named(tiny):
    with pytest.raises(FatalError, match=r"kv_cache_fraction of 1e-12 .* holds no page"):
        models.load(tiny, kv_cache_gb=None, kv_cache_fraction=1e-12)
