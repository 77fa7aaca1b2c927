import asyncio
import socket
import uuid
from contextlib import nullcontext
from unittest.mock import AsyncMock

import pytest
from redis import exceptions

from specfleet_common.errors import FatalError, RequestError
from specfleet_common.protocol import messages
from specfleet_common.redis import inbox
from specfleet_common.redis.connection import connect
from specfleet_common.redis.retries import with_retries
from specfleet_common.settings import load_settings


def settings_for(url):
    return load_settings({"redis_url": url, "namespace": uuid.uuid4().hex})


async def test_an_inbox_gives_each_message_once_and_skips_rubbish(redis_url):
    sent = [messages.Release(request=str(n), owner="o", round=0, traceparent="") for n in range(3)]
    async with connect(settings_for(f"{redis_url}?protocol=3")) as streams:
        await inbox.send(streams, "w", sent[:2])
        await streams.redis.xadd(streams.keys.inbox("w"), {"msgpack": b"\xc1"})
        await inbox.send(streams, "w", sent[2:])
        assert await streams.redis.ttl(streams.keys.inbox("w")) > 0
        mail = inbox.Inbox(streams, "w")
        assert await mail.receive() == sent
        assert await mail.receive() == []


async def test_a_large_reply_arrives_whole(redis_url):
    value = b"0123456789abcdef" * 2**19
    async with connect(settings_for(redis_url)) as streams:
        await streams.redis.xadd(streams.keys.requests, {"big": value})
        assert (await streams.first(streams.keys.requests)).fields == [(b"big", value)]
        await streams.redis.delete(streams.keys.requests)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("redis://me:hunter2@127.0.0.1:{port}", r"cannot reach Redis at redis://127.0.0.1:\d+"),
        ("redis://me:hunter2/@127.0.0.1:{port}", "percent-encoded"),
    ],
)
async def test_a_redis_out_of_reach_is_named_without_its_password(url, problem):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(FatalError, match=problem) as caught:
            async with connect(settings_for(url.format(port=deaf.getsockname()[1]))):
                pass
    assert "hunter2" not in str(caught.value)


async def test_a_cancel_at_any_step_of_a_command_ends_the_task_and_leaves_no_reply(any_redis):
    async with connect(settings_for(any_redis)) as streams:

        async def ask_forever():
            while True:
                await streams.redis.echo("old")

        for num_steps in range(40):
            task = asyncio.create_task(ask_forever())
            for _ in range(num_steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task], timeout=5)
            assert task.cancelled()
            assert await streams.redis.echo("new") == b"new"


@pytest.mark.parametrize(
    ("failure", "patience_s", "ending", "num_tries"),
    [
        (exceptions.ConnectionError("gone"), None, None, 3),
        (exceptions.ConnectionError("gone"), 0, RequestError, 1),
        (exceptions.ResponseError("WRONGTYPE"), None, exceptions.ResponseError, 1),
    ],
)
async def test_only_an_absence_is_waited_out_and_only_within_the_patience(
    failure, patience_s, ending, num_tries
):
    operation = AsyncMock(side_effect=[failure, failure, "answer"])
    with pytest.raises(ending) if ending else nullcontext():
        assert await with_retries(operation, patience_s) == "answer"
    assert operation.await_count == num_tries
