from itertools import zip_longest
from unittest.mock import patch

import pytest
import torch

from specfleet_common.model.layer_states import PagedState, RecurrentState
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.pages import Pages, runs_of
from tests.support import models, recording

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


def test_a_move_takes_along_every_layer_and_head():
    layers = [PagedState(2, 3, None), PagedState(1, 5, None), PagedState(2, 3, None)]
    cache = KVCache(KVShape(layers, torch.float32, False, head_width=4), Pages(2, 0), CPU)
    pools = [*(pool for pair in cache.pools.values() for pool in pair), cache.head_slots[None]]
    expected = [pool.normal_().clone() for pool in pools]
    for pool in expected:
        pool[:, [15, 16]] = pool[:, [16, 30]]
    cache.move([16, 30], [15, 16])
    cache.settle()
    assert all(map(torch.equal, pools, expected))


def launches_to_settle(num_pages, num_moves):
    """Counts as CUDA would, which cuts an indexing until its slices span less than 2 GB each."""
    shape = KVShape([PagedState(4, 128, None)] * 28, torch.bfloat16, False)  # Qwen2.5 7B
    cache = KVCache(shape, Pages(num_pages, 0), torch.device("meta"))
    cache.move(list(range(1, num_moves + 1)), list(range(num_moves)))
    with patch.object(recording, "UNCAPTURABLE", ()), recording.Recording() as steps:
        cache.settle()
    count = len(steps.launches)
    for operation, arguments, *_ in steps.steps:
        if operation.__name__.startswith("index"):
            pool, indices, *_ = arguments
            dims = zip_longest(pool.shape, pool.stride(), indices)
            span = sum((size - 1) * stride for size, stride, index in dims if index is None)
            count += span * pool.element_size() // 2**31
    return count


def test_settling_takes_the_same_launches_in_a_cache_of_any_size():
    small = launches_to_settle(num_pages=10, num_moves=1)
    assert launches_to_settle(num_pages=65_000, num_moves=200) == small <= 8  # 60 GB


def test_only_layers_that_store_kv_take_room_and_each_by_its_own_heads():
    sharing = PagedState(4, 6, None, source=2)
    layers = [PagedState(2, 8, 4), RecurrentState(1, 1, 8, 8, 4), PagedState(4, 6, None), sharing]
    shape = KVShape(layers, torch.half, False)
    assert shape.bytes_per_token == 2 * (2 * 8 + 4 * 6) * 2
    pools = KVCache(shape, Pages(1, 0), CPU).pools
    assert {layer: keys.shape[::2] for layer, (keys, _) in pools.items()} == {
        0: (2, 8),
        2: (4, 6),
        3: (4, 6),
    }
    assert pools[3] is pools[2]


def test_neighbours_that_grow_together_each_stay_in_one_run(tiny):
    cache = models.load(tiny, kernel="portable").cache
    neighbours = [[], [], []]
    for length in range(1, 200):
        assert all(cache.pages.grow(pages, length) for pages in neighbours)
    assert [len(runs_of(pages, 199)) for pages in neighbours] == [1, 1, 1]
    assert not cache.pages.grow(neighbours[0], cache.capacity)
    assert len(neighbours[0]) == 13
