import uuid

import pytest

from common.entry import read_entry
from common.keys import GROUP
from common.settings import load_settings
from common.streams import connect
from orchestrator.result_log import NotOursError, ResultLog

START, TOKENS, DONE = ({"type": kind} for kind in ("start", "tokens", "done"))


@pytest.fixture
async def streams(redis_url):
    async with connect(load_settings({"redis_url": redis_url, "namespace": uuid.uuid4().hex})) as s:
        await s.create_group(s.keys.requests)
        await s.redis.xadd(s.keys.requests, {"id": "r", "prompt": "p"})
        yield s


@pytest.fixture
async def entry(streams):
    return (await streams.read_group(streams.keys.requests, "owner", ">", 1))[0]


@pytest.fixture
def results(streams, entry):
    return ResultLog(streams, "owner", entry.id, read_entry(entry.fields), ttl_s=50)


async def written(streams):
    entries = await streams.read(streams.keys.results("r"), "0", block=False)
    return [(entry.id, entry.text()["type"]) for entry in entries]


async def test_the_last_event_settles_the_entry_and_starts_the_expiry(streams, results):
    redis, keys = streams.redis, streams.keys
    await results.append(START)
    assert (await redis.xlen(keys.requests), await redis.ttl(keys.results("r"))) == (1, -1)
    await results.append(DONE)
    assert await redis.xlen(keys.requests) == 0
    assert (await redis.xpending(keys.requests, GROUP))["pending"] == 0
    assert 0 < await redis.ttl(keys.results("r")) <= 50


async def test_an_owner_that_lost_the_entry_writes_nothing(streams, entry, results):
    await results.append(START)
    await streams.redis.xclaim(streams.keys.requests, GROUP, "another", 0, [entry.id])
    with pytest.raises(NotOursError):
        await results.append(DONE)
    assert await written(streams) == [("1-0", "start")]


async def test_an_event_that_is_sent_twice_is_written_once(streams, entry, results):
    await results.append(START)
    again = ResultLog(streams, "owner", entry.id, read_entry(entry.fields), ttl_s=50)
    await again.append(START)
    assert await written(streams) == [("1-0", "start")]


async def test_a_stream_that_was_lost_is_written_again(streams, results):
    await results.append(START)
    await results.append(TOKENS)
    await streams.redis.delete(streams.keys.results("r"))
    await results.append(DONE)
    assert await written(streams) == [("1-0", "start"), ("2-0", "tokens"), ("3-0", "done")]


async def test_a_reader_may_delete_what_it_has_read(streams, results):
    await results.append(START)
    await results.append(TOKENS)
    await streams.redis.xdel(streams.keys.results("r"), "1-0")
    await results.append(DONE)
    assert await written(streams) == [("2-0", "tokens"), ("3-0", "done")]


async def test_a_log_that_is_ahead_of_its_owner_ends_in_an_error(streams, entry, results):
    """As when Redis goes back to a snapshot, and hands out an entry that had ended."""
    await results.append(START)
    await results.append(TOKENS)
    rerun = ResultLog(streams, "owner", entry.id, read_entry(entry.fields), ttl_s=50)
    with pytest.raises(NotOursError):
        await rerun.append(START)
    assert await written(streams) == [("1-0", "start"), ("2-0", "tokens"), ("3-0", "error")]
    assert await streams.redis.xlen(streams.keys.requests) == 0
