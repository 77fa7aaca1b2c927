"""Who finds an answer in memory, for how long, and what makes room."""

import asyncio
import random
import uuid
from collections import Counter
from itertools import pairwise

import pytest

from specfleet_common.protocol.request import UNCHECKED_TENANT, move_store_to_salt, validate_request
from specfleet_common.redis.connection import connect
from specfleet_common.settings import OrchestratorSettings, load_settings
from specfleet_orchestrator.memory import answers
from specfleet_orchestrator.memory.answers import Memory
from specfleet_orchestrator.memory.index import NgramIndex
from specfleet_orchestrator.memory.scope import OVERHEAD_TOKENS, SLICE_TOKENS

PROMPT = [1, 2, 3]


class Driver:
    """Plays the lifecycle's part. The answer named n is the tokens from 1000 * n on."""

    def __init__(self, streams, **settings):
        self.memory = Memory(OrchestratorSettings(**settings), streams)
        self.redis = streams.redis
        self.key = streams.keys.results

    async def finish(self, n, length=10, **fields):
        await self.redis.set(self.key(n), "", ex=100)
        expiry = await self.redis.pexpiretime(self.key(n))
        tokens = [*PROMPT, *range(1000 * n, 1000 * n + length)]
        request = validate_request({"prompt": "", **fields})
        self.memory.remember(request, tokens, len(PROMPT), str(n), expiry)

    async def known(self, **fields):
        recall = self.memory.recall(validate_request({"prompt": "", **fields}))
        await self.memory.settle()
        return recall and [n for n in range(1, 60) if knows(recall, n)]


def knows(recall, n):
    recall.follow(range(1000 * n, 1000 * n + 4))
    return [hint.token for hint in recall.hints([], lambda _: True)] == [1000 * n + 4]


@pytest.fixture
async def streams(redis_url):
    settings = load_settings({"redis_url": redis_url, "namespace": uuid.uuid4().hex})
    async with connect(settings) as streams:
        yield streams


async def test_tenant_and_salt_together_name_a_scope(streams):
    driver = Driver(streams)
    scopes = [{"tenant": "a"}, {"cache_salt": "a"}, {"tenant": "a", "cache_salt": "b"}]
    scopes += [{"tenant": "ab"}, {"tenant": "b", "cache_salt": "b"}]
    scopes += [{"tenant": UNCHECKED_TENANT + "1", "cache_salt": "a"}]
    for n, scope in enumerate(scopes, 1):
        await driver.finish(n, **scope)
    for n, scope in enumerate(scopes, 1):
        assert await driver.known(**scope) == [n]


@pytest.mark.parametrize("nobody", [{}, {"tenant": UNCHECKED_TENANT + "1"}])
async def test_a_request_with_neither_has_memory_only_if_the_operator_says_so(streams, nobody):
    driver = Driver(streams)
    await driver.finish(1, **nobody)
    assert (await driver.known(**nobody), driver.memory.size) == (None, 0)
    driver = Driver(streams, memory_shared=True)
    await driver.finish(1, **nobody)
    await driver.finish(2, tenant="a")
    assert (await driver.known(**nobody), await driver.known(tenant="a")) == ([1], [2])


async def test_a_size_of_zero_turns_it_off(streams):
    driver = Driver(streams, memory_tokens=0, memory_shared=True)
    await driver.finish(1, tenant="a")
    assert (await driver.known(tenant="a"), driver.memory.size) == (None, 0)


async def test_an_unstored_answer_is_not_kept_in_either_spelling(streams):
    driver = Driver(streams)
    move_store_to_salt(for_an_older_fleet := {"tenant": "a", "store": False})
    await driver.finish(1, tenant="a", store=False)
    await driver.finish(2, **for_an_older_fleet)
    assert driver.memory.size == 0
    await driver.finish(3, tenant="a")
    assert await driver.known(tenant="a", store=False) == [3]


async def test_a_prompt_is_matched_and_never_guessed(streams):
    driver = Driver(streams)
    await driver.finish(1, tenant="a")
    recall = driver.memory.recall(validate_request({"prompt": "", "tenant": "a"}))
    await driver.memory.settle()
    guesses = [[hint.token for hint in recall.hints(PROMPT[:n], bool)] for n in (1, 2, 3)]
    assert guesses == [[], [], [1000]]


async def test_a_request_that_comes_after_a_delete_never_sees_the_answer(streams):
    driver = Driver(streams)
    for n in range(1, 5):
        await driver.finish(n, length=300, tenant="a")
    await driver.memory.settle()
    await driver.redis.delete(driver.key(1))
    await driver.redis.expire(driver.key(2), 5)  # as the gateway deletes what is still being read
    await driver.redis.set(driver.key(3), "another request's, under the same id")
    recall = driver.memory.recall(validate_request({"prompt": "", "tenant": "a"}))
    while not knows(recall, 4):
        assert not any(knows(recall, n) for n in (1, 2, 3))
        await asyncio.sleep(0)
    assert await driver.known(tenant="a") == [4]


async def test_answers_that_nobody_asks_for_are_freed_with_their_results(streams, monkeypatch):
    monkeypatch.setattr(answers, "SWEEP_S", 0.01)
    monkeypatch.setattr(answers, "_CHECKED_AT_ONCE", 3)
    driver = Driver(streams)
    for n in range(1, 9):
        await driver.finish(n, tenant=f"t{n % 3}", cache_salt=str(n))
    sweeping = asyncio.create_task(driver.memory.sweep_forever())
    await driver.redis.delete(*map(driver.key, range(1, 9)))
    async with asyncio.timeout(30):
        while driver.memory.size or driver.memory._scopes:
            await asyncio.sleep(0.01)
    sweeping.cancel()


async def test_a_flood_under_any_salts_displaces_only_its_tenants_oldest(streams):
    size = len(PROMPT) + 10 + OVERHEAD_TOKENS
    driver = Driver(streams, memory_tokens=10 * size)
    for n in (1, 2, 3):
        await driver.finish(n, tenant="quiet")
    for n in range(10, 50):
        await driver.finish(n, tenant="loud", cache_salt=str(n % 2))
    assert await driver.known(tenant="quiet") == [1, 2, 3]
    assert await driver.known(tenant="loud", cache_salt="1") == [43, 45, 47, 49]
    await driver.finish(50, length=5000, tenant="long")
    assert await driver.known(tenant="quiet") == [1, 2, 3]
    assert await driver.known(tenant="long") == [50]


async def test_the_largest_tenant_always_gives_way(streams):
    driver, rng, expected = Driver(streams, memory_tokens=600), random.Random(0), []
    for n in range(1, 60):
        tenant, length = rng.choice("aaabbcd"), rng.randint(5, 60)
        await driver.finish(n, length, tenant=tenant)
        expected.append((n, tenant, len(PROMPT) + length + OVERHEAD_TOKENS))
        while (sizes := Counter(t for _, t, size in expected for _ in range(size))).total() > 600:
            largest = max(sorted(sizes), key=sizes.get)
            expected.remove(next(one for one in expected if one[1] == largest))
        assert driver.memory.size == sizes.total()
    for tenant in "abcd":
        assert await driver.known(tenant=tenant) == [n for n, t, _ in expected if t == tenant]


async def test_the_loop_never_waits_for_more_than_a_slice_of_all_scopes(streams, monkeypatch):
    driver, num_indexed, seen = Driver(streams), 0, [0]

    def add(index, text, start, end):
        nonlocal num_indexed
        num_indexed += end - start

    monkeypatch.setattr(NgramIndex, "add", add)
    for tenant in "abcd":
        request = validate_request({"prompt": "", "tenant": tenant})
        driver.memory.remember(request, range(5001), 1, tenant, 1)
    while seen[-1] < 20_000:
        seen.append(num_indexed)
        await asyncio.sleep(0)
    assert max(after - before for before, after in pairwise(seen)) == SLICE_TOKENS
    await driver.memory.settle()
