import asyncio
import uuid
from dataclasses import replace

import pytest

from specfleet_common.protocol.entry import read_entry
from specfleet_common.protocol.events import DoneEvent, StartEvent, TokensEvent
from specfleet_common.protocol.keys import GROUP, EntryKey, Lane
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from specfleet_orchestrator.queue.intake import Intake
from specfleet_orchestrator.queue.result_log import MAX_UNWRITTEN, NotOursError, ResultLog

START = StartEvent(seed=1, prompt_tokens=1, model="m", fingerprint="f")
TOKENS = TokensEvent(text="", token_ids=[])
DONE = DoneEvent(text="", token_ids=[], finish_reason="stop", usage={}, stats={})
BODY = {"id": "r", "prompt": "p", "reply_to": "box"}


@pytest.fixture
async def streams(redis_url):
    async with connect(load_settings({"redis_url": redis_url, "namespace": uuid.uuid4().hex})) as s:
        await s.create_group(s.keys.requests)
        yield s


@pytest.fixture
async def entry(streams):
    return await deliver(streams, "owner")


@pytest.fixture
async def results(streams, entry):
    return await opened(streams, entry, "owner")


async def deliver(streams, owner, **changes):
    await streams.redis.xadd(streams.keys.requests, BODY | changes)
    async with Intake.open(streams, owner) as intake:
        return (await intake.read(Lane.INTERACTIVE))[0]


async def opened(streams, entry, owner):
    await streams.redis.xclaim(streams.keys.requests, GROUP, owner, 0, [entry.id], justid=True)
    key = EntryKey(Lane.INTERACTIVE, entry.id)
    results = ResultLog(streams, owner, key, read_entry(entry.fields), ttl_s=50)
    await results.open()
    return results


async def write(results, *events):
    for event in events:
        await results.append(event)
    await results.flush()


async def written(streams, request_id="r"):
    entries = await streams.read(streams.keys.results(request_id), "0", block=False)
    return [(entry.id, entry.text()["type"]) for entry in entries]


async def num_replies(streams):
    return await streams.redis.xlen(streams.keys.replies("box"))


async def test_the_last_event_settles_the_entry_and_starts_the_expiry(streams, entry, results):
    redis, keys = streams.redis, streams.keys
    await redis.set(keys.deaths(entry.id), 1)
    await write(results, START)
    assert (await redis.xlen(keys.requests), await redis.ttl(keys.results("r"))) == (1, -1)
    await results.append(DONE)
    assert (await redis.xlen(keys.requests), await num_replies(streams)) == (0, 1)
    assert (await redis.xpending(keys.requests, GROUP))["pending"] == 0
    assert 0 < await redis.ttl(keys.results("r")) <= 50
    assert not await redis.exists(keys.claims, keys.deaths(entry.id))


async def test_a_round_does_not_wait_for_its_event_unless_redis_is_far_behind(streams, results):
    for _ in range(MAX_UNWRITTEN - 1):
        with pytest.raises(StopIteration):  # it ended without waiting for anything
            results.append(TOKENS).send(None)
    await results.append(TOKENS)
    assert len(await written(streams)) == MAX_UNWRITTEN


async def test_an_owner_that_lost_the_entry_writes_nothing_and_is_told(streams, entry, results):
    await write(results, START)
    await opened(streams, entry, "another")
    told = asyncio.get_running_loop().create_future()
    results.on_failure = told.set_result
    await results.append(TOKENS)
    assert isinstance(await told, NotOursError)
    assert await written(streams) == [("1-0", "start")]


async def test_an_owner_that_has_the_entry_again_does_not_join_two_histories(
    streams, entry, results
):
    await write(results, START)
    await write(await opened(streams, entry, "another"), replace(TOKENS, text="theirs"))
    await opened(streams, entry, "owner")
    with pytest.raises(NotOursError):
        await write(results, replace(TOKENS, text="ours"), DONE)
    assert await written(streams) == [("1-0", "start"), ("2-0", "tokens")]


async def test_an_event_that_is_sent_twice_is_written_once(streams, entry, results):
    again = await opened(streams, entry, "owner")
    await write(results, START)
    await write(again, START, DONE)
    assert await written(streams) == [("1-0", "start"), ("2-0", "done")]


@pytest.mark.parametrize("other_body", [False, True])
async def test_one_id_taken_by_two_orchestrators_at_once_is_generated_once(streams, other_body):
    entries = {"a": await deliver(streams, "a")}
    entries["b"] = await deliver(streams, "b", prompt="q" if other_body else "p")

    async def serve(owner):
        await write(await opened(streams, entries[owner], owner), START, TOKENS, DONE)

    outcomes = await asyncio.gather(*map(serve, entries), return_exceptions=True)
    (loser,) = [entry for entry, error in zip(entries.values(), outcomes, strict=True) if error]
    assert await written(streams) == [("1-0", "start"), ("2-0", "tokens"), ("3-0", "done")]
    assert await written(streams, loser.id) == [("1-0", "error")] * other_body
    assert await num_replies(streams) == 1 + other_body
    assert await streams.redis.xlen(streams.keys.requests) == 0


async def test_a_stream_that_was_lost_is_written_again(streams, results):
    await write(results, START, TOKENS)
    await streams.redis.delete(streams.keys.results("r"))
    await results.append(DONE)
    assert await written(streams) == [("1-0", "start"), ("2-0", "tokens"), ("3-0", "done")]


async def test_a_reader_may_delete_what_it_has_read(streams, results):
    await write(results, START, TOKENS)
    await streams.redis.xdel(streams.keys.results("r"), "1-0")
    await results.append(DONE)
    assert await written(streams) == [("2-0", "tokens"), ("3-0", "done")]


async def test_a_running_request_whose_entry_was_trimmed_still_ends(streams, entry, results):
    await write(results, START)
    await streams.redis.xdel(streams.keys.requests, entry.id)
    await streams.redis.xclaim(streams.keys.requests, GROUP, "owner", 0, [entry.id], justid=True)
    await results.append(DONE)
    assert await written(streams) == [("1-0", "start"), ("2-0", "done")]


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("has_id", [False, True])
async def test_a_lease_on_another_entry_with_our_entrys_id_lets_us_write_nothing(
    streams, has_begun, has_id
):
    redis, keys = streams.redis, streams.keys
    await redis.xadd(keys.requests, BODY if has_id else {"prompt": "p"})
    async with Intake.open(streams, "owner") as intake:
        (entry,) = await intake.read(Lane.INTERACTIVE)
        results = await opened(streams, entry, "owner")
        await write(results, *[START] * has_begun)
        # The new primary has none of that, and took another request in the same millisecond.
        await redis.delete(keys.requests, keys.claims, keys.results(results.id))
        await streams.create_group(keys.requests)
        await redis.xadd(keys.requests, {"id": "other", "prompt": "q"}, id=entry.id)
        await intake.read(Lane.INTERACTIVE)
    with pytest.raises(NotOursError):
        await write(results, *[START] * (not has_begun), DONE)
    assert await written(streams, results.id) == []
    assert (await redis.xpending(keys.requests, GROUP))["pending"] == 1
