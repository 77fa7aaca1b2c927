import pytest
import torch

from specfleet_common.model.families import PagedState
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.pages import Pages, runs_of
from tests.support import models

CPU = torch.device("cpu")


@pytest.mark.parametrize("transposed_keys", [False, True])
def test_moves_that_wait_for_a_pass_end_as_they_would_one_by_one(transposed_keys):
    cache = KVCache(
        KVShape([PagedState(1, 1, None)], torch.float32, transposed_keys), Pages(2, 0), CPU
    )
    for pool in cache.pools[0]:
        pool.view(-1).copy_(torch.arange(cache.num_slots))
    expected = list(range(cache.num_slots))
    for sources, destinations in ([16, 17, 20], [15, 16, 17]), ([16, 17], [16, 15]), ([15], [3]):
        cache.move(sources, destinations)
        for destination, value in zip(destinations, [expected[s] for s in sources], strict=True):
            expected[destination] = value
    cache.settle()
    assert cache.settle() == ([], [])
    assert [pool.view(-1).tolist() for pool in cache.pools[0]] == [expected] * 2


def test_layers_may_differ_in_their_windows_but_not_in_their_heads():
    shape = KVShape([PagedState(2, 8, 4), PagedState(2, 8, None)], torch.half, False)
    assert shape.bytes_per_token == 2 * 2 * 2 * 8 * 2
    with pytest.raises(ValueError, match="too many values"):
        KVCache(
            KVShape([*shape.layers, PagedState(4, 4, None)], torch.half, False), Pages(1, 0), CPU
        )


def test_neighbours_that_grow_together_each_stay_in_one_run(tiny):
    cache = models.load(tiny, kernel="portable").cache
    neighbours = [[], [], []]
    for length in range(1, 200):
        assert all(cache.pages.grow(pages, length) for pages in neighbours)
    assert [len(runs_of(pages, 199)) for pages in neighbours] == [1, 1, 1]
    assert not cache.pages.grow(neighbours[0], cache.capacity)
    assert len(neighbours[0]) == 13
