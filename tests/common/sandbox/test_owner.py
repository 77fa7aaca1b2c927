"""Limits that really stop the work, and processes that leave nothing behind."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from specfleet_common.errors import FatalError, RequestError
from specfleet_common.sandbox import owner
from specfleet_common.sandbox.lines import Line
from specfleet_common.sandbox.owner import ChildEndedError, Queue, Sandbox
from tests.support import sandboxed
from tests.support.fleet import wait_until
from tests.support.sandboxed import is_gone

MIB = 2**20


@pytest.fixture
def sandbox():
    """A new one each time, since a traceback may keep an earlier test's child alive."""
    with closing(Sandbox(list, [1], max_bytes=64 * MIB)) as sandbox:
        sandbox.wait_until_ready()
        yield sandbox


def test_each_child_starts_from_the_set_up_and_keeps_its_state(sandbox):
    first, second = sandbox.spawn(), sandbox.spawn()
    assert first.call(sandboxed.add, 2, cpu_s=5) == [1, 2]
    with pytest.raises(RequestError, match="field: is large"):
        first.call(sandboxed.refuse, cpu_s=5)
    assert first.call(sandboxed.add, 3, cpu_s=5) == [1, 2, 3]
    assert second.call(sandboxed.add, 4, cpu_s=5) == [1, 4]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ([sandboxed.spin], "time"),
        ([sandboxed.fill, 200 * MIB], "memory"),
        ([sandboxed.crash], "crash"),
    ],
)
def test_a_call_that_passes_a_limit_ends_its_child_alone(sandbox, call, cause):
    neighbour = sandbox.spawn()
    with pytest.raises(ChildEndedError) as caught:
        sandbox.spawn().call(*call, cpu_s=0.2)
    assert (caught.value.cause, caught.value.refusal("to run").code) == (cause, "too_large")
    assert neighbour.call(sandboxed.add, 2, cpu_s=5) == [1, 2]


def test_a_child_that_was_given_back_is_used_again_unless_it_is_busy_or_was_slow():
    def is_used_again(child):
        sandbox.give_back(child)
        return sandbox.spawn() is child

    with closing(Sandbox(list)) as sandbox:
        child = sandbox.spawn()
        assert is_used_again(child)
        child.send(sandboxed.sleep, 60, cpu_s=5)
        assert not is_used_again(child)
        child = sandbox.spawn()
        child.send(sandboxed.work, 0.2, cpu_s=5)
        child.poll(60, busy_s=0.025)
        assert child.result() == "worked"
        assert not is_used_again(child)


def test_waiting_is_not_counted(sandbox):
    child = sandbox.spawn()
    child.call(sandboxed.pid, cpu_s=5)
    assert child.call(sandboxed.sleep, 0.2, cpu_s=0.1) == "slept"


def test_a_wait_can_end_as_soon_as_the_call_proves_slow(sandbox):
    with closing(sandbox.spawn()) as child:
        child.send(sandboxed.spin, cpu_s=100)
        assert not child.poll(100, busy_s=0.05)
        assert 0.05 <= child.busy_s < 50


async def test_cancelling_kills_the_child(sandbox, tmp_path):
    file = tmp_path / "pid"
    task = asyncio.create_task(Queue(sandbox).run(sandboxed.spin, file, cpu_s=1000))
    pid = int(await asyncio.to_thread(wait_until, lambda: file.exists() and file.read_text()))
    task.cancel()
    await asyncio.wait([task])
    wait_until(lambda: is_gone(pid))


async def test_endless_calls_are_few_at_a_time_and_let_a_short_one_by(sandbox, monkeypatch):
    monkeypatch.setattr(owner, "_MAX_NEW", 1)
    monkeypatch.setattr(owner, "_MAX_LONG", 2)
    monkeypatch.setattr(owner, "_NEW_S", 0.1)
    with closing(sandbox.spawn()) as child:
        server = psutil.Process(child.call(sandboxed.pid, cpu_s=5)).parent()
    queue = Queue(sandbox)
    endless = [asyncio.create_task(queue.run(sandboxed.spin, cpu_s=1000)) for _ in range(5)]
    await asyncio.sleep(0)
    assert await queue.run(sandboxed.add, 2, cpu_s=5) == [1, 2]
    wait_until(lambda: len(server.children()) == 3)  # with the spare
    assert sandbox.spawn().call(sandboxed.work, 0.1, cpu_s=5) == "worked"
    for task in endless:
        task.cancel()
    await asyncio.wait(endless)
    wait_until(lambda: len(server.children()) == 1)


async def test_a_server_that_was_killed_is_replaced():
    with closing(Sandbox(list)) as sandbox:
        child = sandbox.spawn()
        server = psutil.Process(child.call(sandboxed.pid, cpu_s=5)).parent()
        server.kill()
        wait_until(lambda: is_gone(server.pid))
        with pytest.raises(ChildEndedError, match="lost"):
            child.call(sandboxed.sleep, 5, cpu_s=5)
        assert await Queue(sandbox).run(sandboxed.add, 2, cpu_s=5) == [2]


def test_a_set_up_that_fails_is_reported():
    with closing(Sandbox(int, "x")) as sandbox, pytest.raises(FatalError):
        sandbox.wait_until_ready()


def test_a_busy_child_dies_with_its_owner():
    script = """
from specfleet_common.sandbox.lines import Line
from specfleet_common.sandbox.owner import Sandbox
from tests.support import sandboxed
sandbox = Sandbox(list)
child = sandbox.spawn()
print(child.call(sandboxed.pid, cpu_s=5), flush=True)
child.call(sandboxed.spin, cpu_s=200)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        server = child.ppid()
        wait_until(lambda: child.cpu_times().user > 0.1)
        os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: is_gone(child.pid) and is_gone(server))


async def test_a_line_of_endless_calls_leaves_another_its_places():
    with closing(Sandbox(list)) as sandbox:
        queue, started = Queue(sandbox), []
        spawn = sandbox.spawn
        sandbox.spawn = lambda: started.append(1) or spawn()
        crowd = [queue.run(sandboxed.spin, cpu_s=1000, line=Line("a")) for _ in range(100)]
        endless = list(map(asyncio.create_task, crowd))
        await asyncio.sleep(0)
        assert await queue.run(sandboxed.add, 2, cpu_s=5, line=Line("b")) == [2]
        assert len(started) < 10
        for task in endless:
            task.cancel()
        await asyncio.wait(endless)
