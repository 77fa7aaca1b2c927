import asyncio
import json
import uuid

import pytest
from redis.exceptions import ConnectionError as RedisConnectionError

from specfleet.client import remote_request as call_module
from specfleet.client.delivered import Delivered
from specfleet.client.session import Session, check
from specfleet_common.errors import RequestError
from specfleet_common.protocol.checksum import checksum
from specfleet_common.protocol.events import DoneEvent, StartEvent, TokensEvent, encode_event
from specfleet_common.redis.connection import connect
from specfleet_common.redis.streams import MAX_CONNECTIONS, entry_time
from specfleet_common.settings import load_settings
from tests.support.fleet import Fleet

ASK = {"prompt": "the quick", "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(any_redis, tiny):
    with Fleet(any_redis, tiny) as fleet:
        fleet.url = any_redis
        yield fleet.start()


@pytest.fixture(autouse=True)
def _short_silences(monkeypatch):
    monkeypatch.setattr(call_module, "_MIN_SILENCE_S", 0.05)


async def open_session(url, namespace):
    settings = load_settings({"redis_url": url, "namespace": namespace})
    async with connect(settings) as streams, Session(streams) as session:
        yield session


@pytest.fixture
async def session(fleet):
    async for session in open_session(fleet.url, fleet.namespace):
        yield session


@pytest.fixture
async def unserved(redis_url):
    """A session whose events the test writes."""
    async for session in open_session(redis_url, uuid.uuid4().hex):
        yield session


async def write(session, request_id, *events, body=ASK):
    pipeline, key = session.streams.redis.pipeline(), session.streams.keys.results(request_id)
    origin = {"digest": check(body | {"id": request_id}).digest()}
    pipeline.delete(key)
    for n, event in enumerate(events, 1):
        fields = encode_event(event)
        pipeline.xadd(key, fields | origin if n == 1 else fields, f"{n}-0")
    await pipeline.execute()


def piece(text):
    return TokensEvent(text=text, token_ids=list(text.encode()))


def done(text):
    return DoneEvent(
        text=text, token_ids=list(text.encode()), finish_reason="stop", usage={}, stats={}
    )


START = StartEvent(seed=7, prompt_tokens=2, model="m", fingerprint="f")


async def test_more_streams_than_connections_wait_at_once(unserved):
    calls, readers = [], []
    for _ in range(2 * MAX_CONNECTIONS):
        calls.append(await unserved.send(ASK))
        readers.append(asyncio.create_task(calls[-1].last()))
    for n, call in enumerate(calls):
        await write(unserved, call.id, START, piece(str(n)), done(str(n)))
    texts = [event.text for event in await asyncio.gather(*readers)]
    assert texts == [str(n) for n in range(len(calls))]


async def test_a_result_that_redis_wrote_again_in_other_pieces_is_given_once(unserved):
    call = await unserved.send(ASK)
    await write(unserved, call.id, START, piece("a"), piece("b"), piece("c"), piece("d"))
    events = [await anext(call) for _ in range(5)]
    await write(unserved, call.id, START, piece("abcde"), done("abcde"))
    events += [event async for event in call]
    assert [getattr(event, "text", None) for event in events] == [None, *"abcde", "abcde"]


async def write_summed(session, request_id, *events, salt=""):
    """Writes a result with the checksums of a real one. With a salt, they are of another kind."""
    pipeline, key = session.streams.redis.pipeline(), session.streams.keys.results(request_id)
    pipeline.delete(key)
    crc = ""
    for n, event in enumerate(events, 1):
        fields = encode_event(event) | {"digest": check(ASK | {"id": request_id}).digest()}
        crc = checksum(crc + salt, fields)
        pipeline.xadd(key, fields | {"crc": crc}, f"{n}-0")
    await pipeline.execute()


@pytest.mark.parametrize(
    ("again", "salt"),
    [("ab c d", ""), ("a bcd", ""), ("abcd", ""), ("a b c d", "sums of a later release")],
)
async def test_a_second_writing_is_noticed_without_a_broken_connection(unserved, again, salt):
    call = await unserved.send(ASK)
    await write_summed(unserved, call.id, START, piece("a"), piece("b"), salt=salt)
    events = [await anext(call) for _ in range(3)]
    await write_summed(
        unserved, call.id, START, *map(piece, again.split()), done("abcd"), salt=salt
    )
    *pieces, last = events[1:] + [event async for event in call]
    assert ("".join(one.text for one in pieces), last.type) == ("abcd", "done")


async def test_a_cancel_is_sent_again_with_a_request_that_redis_lost(unserved):
    redis, keys = unserved.streams.redis, unserved.streams.keys
    call = await unserved.send(ASK)
    await write(unserved, call.id, START)
    await anext(call)
    await unserved.cancel(call.id)
    await redis.delete(keys.requests, keys.cancel, keys.results(call.id))
    reader = asyncio.create_task(call.last())
    while not (cancel := await unserved.streams.first(keys.cancel)):
        await asyncio.sleep(0.02)
    assert entry_time(cancel.id) >= entry_time((await unserved.streams.first(keys.requests)).id)
    reader.cancel()


def test_tool_calls_and_reasoning_that_are_delivered_are_skipped():
    def calls(reasoning, *pieces):
        return TokensEvent(text="", token_ids=[], reasoning=reasoning, tool_calls=list(pieces))

    def opening(index, arguments):
        return {"index": index, "id": "x", "function": {"name": "f", "arguments": arguments}}

    delivered = Delivered()
    delivered.news(calls("so", opening(0, '{"a')))
    delivered.rewind()
    assert delivered.news(calls("s")) is None
    new = delivered.news(calls("o", opening(0, '{"a": 1}'), opening(1, "{")))
    assert new.reasoning == ""
    assert new.tool_calls == [{"index": 0, "function": {"arguments": '": 1}'}}, opening(1, "{")]


def test_each_prompt_score_is_delivered_once_however_it_is_split():
    def scored(*tokens):
        return TokensEvent(text="", token_ids=[], prompt_logprobs=[{"token_id": t} for t in tokens])

    delivered = Delivered()
    assert delivered.news(scored(1, 2, 3)) == scored(1, 2, 3)
    delivered.rewind()
    assert delivered.news(scored(1, 2)) is None
    assert delivered.news(scored(3, 4)) == scored(4)
    assert delivered.news(piece("ab")) == piece("ab")


def test_a_result_that_comes_out_otherwise_is_an_error():
    delivered = Delivered()
    delivered.news(piece("ab"))
    delivered.rewind()
    with pytest.raises(RequestError, match="came out otherwise"):
        delivered.news(piece("ax"))


async def test_a_request_that_redis_lost_is_sent_again_with_its_seed(unserved):
    redis, keys = unserved.streams.redis, unserved.streams.keys
    call = await unserved.send(ASK)
    await write(unserved, call.id, START)
    await anext(call)
    await redis.delete(keys.requests, keys.results(call.id))
    reader = asyncio.create_task(call.last())
    while not (entry := await unserved.streams.first(keys.requests)):
        await asyncio.sleep(0.02)
    assert json.loads(entry.text()["json"]) == ASK | {"id": call.id, "seed": 7}
    await write(unserved, call.id, START, done(""), body=ASK | {"seed": 7})
    assert (await reader).type == "done"


@pytest.mark.parametrize("redis_url", ["real_redis"], indirect=True)  # fakeredis hangs up
async def test_a_key_that_is_no_stream_fails_only_its_own_reader(unserved):
    await unserved.streams.redis.set(unserved.streams.keys.results("odd"), "text")
    good = await unserved.send(ASK)
    reader = asyncio.create_task(good.last())
    assert (await unserved.resume("odd").last()).code == "internal"
    await write(unserved, good.id, START, done(""))
    assert (await reader).type == "done"


async def test_resume_waits_for_a_queued_request_and_refuses_an_unknown_one(unserved):
    await unserved.send(ASK | {"id": "waiting"}, bulk=True)
    reader = asyncio.create_task(unserved.resume("waiting").last())
    for _ in range(2):
        assert "no request 'other'" in (await unserved.resume("other").last()).message
    await write(unserved, "waiting", START, done(""))
    assert (await reader).type == "done"


async def test_an_id_gives_its_own_body_the_kept_result_and_another_body_an_error(session):
    first = await session.run(ASK | {"id": "mine", "metadata": {"n": 1}})
    assert first.metadata == {"n": 1}
    assert await session.run(ASK | {"id": "mine", "metadata": {"n": 1}}) == first
    assert "in use" in (await session.run(ASK | {"id": "mine"})).message
    assert (await session.run(ASK | {"id": "not valid"})).message.startswith("id: should")


async def test_an_xadd_whose_reply_was_lost_is_generated_once(fleet, session, monkeypatch):
    redis, sent = session.streams.redis, []

    async def lose_first_reply(*arguments):
        sent.append(await type(redis).xadd(redis, *arguments))
        if len(sent) == 1:
            raise RedisConnectionError("reset")
        return sent[-1]

    monkeypatch.setattr(redis, "xadd", lose_first_reply)
    before = set(fleet.redis.keys(f"{fleet.namespace}:results:*"))
    assert (await session.run(ASK)).type == "done"
    assert len(sent) == 2
    assert len(set(fleet.redis.keys(f"{fleet.namespace}:results:*")) - before) == 1


async def test_closing_a_call_early_cancels_it(fleet, session):
    with fleet.target.frozen():
        with await session.send(ASK) as call:
            await anext(call)
        assert (await session.resume(call.id).last()).finish_reason == "cancelled"


async def test_another_requests_answer_under_our_entrys_id_is_not_taken_for_ours(unserved):
    redis, keys = unserved.streams.redis, unserved.streams.keys
    remote = await unserved.send(ASK)
    lost = await unserved.streams.first(keys.requests)
    await redis.xdel(keys.requests, lost.id)
    for n, event in enumerate([START, piece("theirs"), done("theirs")], 1):
        await redis.xadd(keys.results(lost.id), encode_event(event), f"{n}-0")
    reader = asyncio.create_task(remote.last())
    while not (reader.done() or await unserved.streams.first(keys.requests)):
        await asyncio.sleep(0.02)
    await write(unserved, remote.id, START, done("ours"))
    assert (await reader).text == "ours"
