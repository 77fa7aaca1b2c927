import asyncio
import uuid

import pytest

from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.settings import load_settings
from specfleet_orchestrator.queue.intake import Intake
from specfleet_orchestrator.queue.leases import MAX_OWNER_DEATHS, QUARANTINE_AT, Lease, Leases
from tests.support.lifelines import member


async def test_a_hand_over_outlives_a_connection_that_was_cut_while_idle(real_redis):
    settings = load_settings({"redis_url": real_redis, "namespace": uuid.uuid4().hex})
    async with connect(settings) as streams, Intake.open(streams, "old") as intake:
        await streams.create_group(streams.keys.requests)
        await streams.redis.xadd(streams.keys.requests, {"prompt": "p"})
        (entry,) = await intake.read(Lane.INTERACTIVE)
        await streams.redis.client_kill_filter(_id=await streams.quick.run("CLIENT", "ID"))
        await Leases(streams, "old", 3600).hand_over(Lane.INTERACTIVE, [])
        taken = await Leases(streams, "new", 3600).take_over(Lane.INTERACTIVE, [], expired=False)
    assert taken == [Lease(EntryKey(Lane.INTERACTIVE, entry.id), is_takeover=True, deaths=0)]


class Owners:
    """Orchestrators that pass one entry on. A judge's verdict on a lifeline is given, not found."""

    def __init__(self, streams):
        self.streams = streams
        self.holder = "first"

    async def lose_holder(self):
        await self.streams.redis.hset(self.streams.keys.lifeline(self.holder), "is_lost", 1)

    async def come_back(self, name):
        await Registry(self.streams).announce(member(name, "orchestrator"), 60)

    async def take_over(self, name, lease_s=3600):
        """Gives the entry's deaths, or None if it stays with its holder."""
        await asyncio.sleep(0.005)
        self.leases = Leases(self.streams, name, lease_s)
        if not (taken := await self.leases.take_over(Lane.BULK, [], expired=True)):
            return None
        self.holder, (self.lease,) = name, taken
        return self.lease.deaths

    async def kill_and_take_over(self, name):
        await self.lose_holder()
        return await self.take_over(name)


@pytest.fixture
async def owners(redis_url):
    settings = load_settings({"redis_url": redis_url, "namespace": uuid.uuid4().hex})
    async with connect(settings) as streams, Intake.open(streams, "first") as intake:
        await streams.create_group(streams.keys.batch)
        await streams.redis.xadd(streams.keys.batch, {"prompt": "p"})
        await intake.read(Lane.BULK)
        yield Owners(streams)


async def test_an_owner_without_a_lifeline_keeps_its_entries_until_its_lease_runs_out(owners):
    assert await owners.take_over("second") is None
    assert await owners.take_over("second", lease_s=0.001) == 1


async def test_false_alarms_do_not_add_up(owners):
    for name in "abababab":
        accused = owners.holder
        assert await owners.kill_and_take_over(name) == 1
        await owners.come_back(accused)
    await owners.leases.hand_over(Lane.BULK, [])
    assert await owners.take_over("last") == 0


async def test_an_owner_that_has_just_come_back_has_not_died_of_its_expired_lease(owners):
    await owners.lose_holder()
    await owners.come_back("first")
    assert await owners.take_over("second", lease_s=0.001) == 0


async def test_a_false_alarm_in_a_risky_step_is_taken_back(owners):
    assert [await owners.kill_and_take_over(name) for name in "ab"] == [1, QUARANTINE_AT]
    async with owners.leases.risky_step(owners.lease):
        assert await owners.kill_and_take_over("c") == QUARANTINE_AT + 1
    await owners.come_back("b")
    assert await owners.kill_and_take_over("d") == QUARANTINE_AT


async def test_the_death_that_would_end_a_request_waits_for_the_lease(owners):
    assert [await owners.kill_and_take_over(name) for name in "ab"] == [1, QUARANTINE_AT]
    async with owners.leases.risky_step(owners.lease):
        await owners.kill_and_take_over("c")
    async with owners.leases.risky_step(owners.lease):
        assert await owners.kill_and_take_over("d") is None
        assert await owners.take_over("d", lease_s=0.001) == MAX_OWNER_DEATHS
