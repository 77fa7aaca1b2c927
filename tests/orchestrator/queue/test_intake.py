import tracemalloc
import uuid

import pytest

from specfleet_common.protocol.entry import MAX_ENTRY_BYTES, read_entry
from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from specfleet_orchestrator.queue.intake import Intake


@pytest.fixture
async def streams(real_redis):
    settings = load_settings({"redis_url": real_redis, "namespace": uuid.uuid4().hex})
    async with connect(settings) as streams:
        await streams.create_group(streams.keys.requests)
        yield streams
        await streams.redis.delete(streams.keys.requests)


async def test_entries_arrive_as_they_were_sent(streams):
    lane = Lane.INTERACTIVE
    fields = [(b"1-1", b"*2\r\n"), (b"", b""), (b"id", b"\xff" * 200_000), (b"id", b"twice")]
    flat = [item for pair in fields for item in pair]
    ids = [
        await streams.redis.execute_command("XADD", streams.keys.requests, "*", *flat)
        for _ in range(2)
    ]
    async with Intake.open(streams, "owner") as intake:
        entries = await intake.read(lane)
        assert [(e.id.encode(), e.fields) for e in entries] == [(name, fields) for name in ids]
        assert await intake.fetch(EntryKey(lane, entries[1].id)) == entries[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [lambda: {"prompt": bytes(8 * MAX_ENTRY_BYTES)}, lambda: dict.fromkeys(range(20_000), 1)],
)
async def test_a_huge_entry_is_refused_under_its_id_without_being_held(streams, body):
    lane = Lane.INTERACTIVE
    await streams.redis.xadd(streams.keys.requests, body() | {"id": "mine", "reply_to": "box"})
    await streams.redis.xadd(streams.keys.requests, {"prompt": "a neighbour"})
    async with Intake.open(streams, "owner") as intake:
        tracemalloc.start()
        try:
            huge, neighbour = await intake.read(lane)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    refused = read_entry(huge.fields, huge.size)
    assert (refused.id, refused.reply_to, refused.request.code) == ("mine", "box", "too_large")
    assert peak < MAX_ENTRY_BYTES / 2
    assert read_entry(neighbour.fields).request.prompt == "a neighbour"
