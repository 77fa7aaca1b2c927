"""Whose lifeline counts as lost. Every member here is under the documented ACL rule."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import psutil
import pytest
import redis

from specfleet_common.redis.connection import connect
from specfleet_common.redis.lifeline.holder import lifeline
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.settings import load_settings
from tests.support.lifelines import User, member

MEMBER = """
import asyncio, sys
from specfleet_common.redis.connection import connect
from specfleet_common.redis.lifeline.holder import lifeline
from specfleet_common.sandbox.owner import Sandbox
from specfleet_common.settings import load_settings

async def main():
    settings = load_settings({"redis_url": sys.argv[1], "namespace": sys.argv[2]})
    async with connect(settings) as streams, lifeline(streams, "process"):
        await asyncio.to_thread(input)
        sandbox = Sandbox(list)
        await asyncio.to_thread(sandbox.wait_until_ready)
        print("started", flush=True)
        await asyncio.to_thread(input)

asyncio.run(main())
"""


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := await condition()):
            await asyncio.sleep(0.02)
    return value


class Court:
    """A namespace with one judge."""

    def __init__(self, url, stack):
        self.user = User(url)
        self.admin = stack.enter_context(redis.Redis.from_url(url, protocol=2))
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self.settings = self._settings(self.user)
        self._stack = stack

    async def join(self, name, user=None):
        """Gives a function that closes the member's lifeline, as its death would."""
        held = await self._stack.enter_async_context(AsyncExitStack())
        streams = await held.enter_async_context(connect(self._settings(user or self.user)))
        await held.enter_async_context(lifeline(streams, name))
        await self.announce(name)
        await self.beats(name)
        return held.aclose

    async def announce(self, name):
        await with_retries(lambda: self.registry.announce(member(name), 3600))

    async def lost(self):
        return await with_retries(lambda: self.registry.lost("judge"))

    async def beats(self, name, count=1):
        """Waits for so many beats, and gives all who were found lost meanwhile."""
        seen, lost = {self.field(name, "beat_ms")}, set()

        async def has_beaten():
            lost.update(await self.lost())
            seen.add(self.field(name, "beat_ms"))
            return len(seen) > count

        await until(has_beaten)
        return lost

    def field(self, name, field):
        return self.admin.hget(f"{self.namespace}:lifeline:{name}", field)

    def _settings(self, user):
        return load_settings({"redis_url": user.url, "namespace": self.namespace})


@pytest.fixture
async def court(real_redis):
    async with AsyncExitStack() as stack:
        court = Court(real_redis, stack)
        async with connect(court.settings) as streams:
            court.registry = Registry(streams)
            await court.join("judge")
            yield court


@asynccontextmanager
async def member_process(court):
    command = [sys.executable, "-c", MEMBER, court.user.url, court.namespace]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            await court.announce("process")
            await court.beats("process")
            yield process
        finally:
            process.kill()


async def test_on_a_full_redis_only_a_closed_lifeline_is_lost(court):
    court.admin.config_set("maxmemory", 1)
    try:
        await court.announce("of an earlier release")
        await court.join("alive")
        await (await court.join("dead"))()
        assert await until(court.lost) == {"dead"}
    finally:
        court.admin.config_set("maxmemory", 0)


async def test_a_member_that_lives_without_its_lifeline_is_left_to_its_lease(court):
    await (await court.join("unlucky"))()
    await until(court.lost)
    await court.announce("unlucky")
    assert await court.beats("judge", 2) == set()


@pytest.mark.slow
async def test_a_sandbox_that_outlives_a_killed_member_does_not_keep_it_alive(court):
    async with member_process(court) as process:
        process.stdin.write(b"start a sandbox\n")
        process.stdin.flush()
        assert await asyncio.to_thread(process.stdout.readline) == b"started\n"
        (server,) = psutil.Process(process.pid).children()
        server.suspend()
        try:
            sockets = {one.raddr for one in server.net_connections("tcp")}
            await court.beats("process", 2)
            process.kill()
            assert await until(court.lost) == {"process"}
            assert not sockets
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.slow
async def test_a_frozen_member_is_never_lost_even_when_its_beats_run_out(court):
    async with member_process(court) as process:
        process.send_signal(signal.SIGSTOP)
        while court.field("process", "is_fed") == b"1":
            assert await court.beats("judge") == set()
        assert await court.beats("judge", 6) == set()
        process.send_signal(signal.SIGCONT)
        await court.beats("process", 2)
        # A request that froze it is not cleared by its waking.
        assert court.field("process", "returns") is None


@pytest.mark.slow
async def test_a_stall_of_redis_loses_nobody(court):
    await court.join("other")
    pid = court.admin.info("server")["process_id"]
    for seconds in (0.5, 0.7, 1.2):
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(seconds, os.kill, (pid, signal.SIGCONT)).start()
        assert await court.lost() == set()
        assert await court.beats("other", 2) == set()


@pytest.mark.slow
async def test_a_judge_that_was_cut_off_too_gives_the_others_time_to_return(court, real_redis):
    await court.join("slow", user := User(real_redis))
    with user.cut_off():
        court.user.cut()
        assert await until(court.lost) == {"slow"}
        seconds, microseconds = court.admin.time()
        assert seconds * 1e3 + microseconds / 1e3 >= int(court.field("judge", "mended_ms")) + 2000
    await court.beats("slow")
    assert await court.lost() == set()


async def test_the_fallback_gets_no_lifeline(fake_redis):
    settings = load_settings({"redis_url": fake_redis, "namespace": uuid.uuid4().hex})
    async with connect(settings) as streams, lifeline(streams, "one"):
        for _ in range(5):
            await Registry(streams).announce(member("one"), 60)
            assert await Registry(streams).lost("one") == set()
        assert not await streams.redis.keys(streams.keys.lifeline("*"))
