"""A call is refused for an outage, and not for a rush, a slow Redis or a late heartbeat."""

import asyncio
import json
import uuid

import pytest
from redis import exceptions

from specfleet.client.session import Session
from specfleet.gateway import readiness as module
from specfleet.gateway.readiness import Readiness
from specfleet_common.errors import RequestError
from specfleet_common.redis.connection import connect
from specfleet_common.redis.streams import MAX_CONNECTIONS
from specfleet_common.settings import client_settings


@pytest.fixture
async def session(any_redis, monkeypatch):
    monkeypatch.setattr(module, "_POLL_S", 0.01)
    monkeypatch.setattr(module, "_GRACE_S", 60)
    settings = client_settings(redis_url=any_redis, namespace=uuid.uuid4().hex)
    async with connect(settings) as streams, Session(streams) as session:
        await announce(session, ready=True)
        yield session


async def announce(session, ready):
    await session.streams.redis.set(session.streams.keys.fleet, json.dumps({"ready": ready}))


def count_reads(session, monkeypatch, before=None):
    """Lists the reads of the fleet's record. `before` runs ahead of each, with its number."""
    reads, run = [], session.streams.quick.run

    async def counted(*command):
        if command[0] == "GET":
            reads.append(command)
            if before:
                await before(len(reads))
        return await run(*command)

    monkeypatch.setattr(session.streams.quick, "run", counted)
    return reads


async def test_300_calls_share_one_read_and_need_none_of_the_busy_connections(session, monkeypatch):
    pool, readiness = session.streams.redis.connection_pool, Readiness(session)
    busy = [await pool.get_connection() for _ in range(MAX_CONNECTIONS)]
    reads = count_reads(session, monkeypatch)
    await asyncio.gather(*(readiness.check() for _ in range(300)))
    assert len(reads) == 1
    for connection in busy:
        await pool.release(connection)


@pytest.mark.parametrize("trouble", ["slow", "away", "expired", "no target"])
async def test_calls_wait_for_a_trouble_that_passes(session, monkeypatch, trouble):
    async def cause(number):
        if number > 2:
            await announce(session, ready=True)
        elif trouble == "slow":
            await asyncio.sleep(0.1)
        elif trouble == "away":
            raise exceptions.ConnectionError
        elif trouble == "expired":
            await session.streams.redis.delete(session.streams.keys.fleet)
        else:
            await announce(session, ready=False)

    await (readiness := Readiness(session)).check()
    monkeypatch.setattr(module, "_READ_S", 0.05 if trouble == "slow" else 60)
    reads = count_reads(session, monkeypatch, cause)
    await asyncio.gather(*(readiness.check() for _ in range(300)))
    assert len(reads) >= (1 if trouble == "slow" else 3)


async def test_only_the_first_calls_of_an_outage_wait(session, monkeypatch):
    monkeypatch.setattr(module, "_GRACE_S", 0.05)
    await (readiness := Readiness(session)).check()
    await session.streams.redis.delete(session.streams.keys.fleet)
    reads = count_reads(session, monkeypatch)
    counts = []
    for one in (readiness, readiness, Readiness(session)):
        reads.clear()
        with pytest.raises(RequestError, match="no orchestrator is running"):
            await one.check()
        counts.append(len(reads))
    assert counts[1:] == [1, 1]
