"""`python -m chaos.recovery`: how long each failure pauses a stream, with the default settings.

It also counts takeovers, of which a fleet that is merely slow must have none.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from random import Random
from statistics import median
from typing import Annotated, get_args

import typer

from chaos.roles import HOLD_GIL, HOLD_GIL_S
from chaos.servers import Failover, ReplicaSet
from chaos.stage import KEYS, Actor, BrokenPromiseError, Stage, staged
from specfleet_common.protocol.member import RoleName

_ROLES: tuple[RoleName, ...] = ("orchestrator", "target", "draft")
_STREAM = {"prompt": "red", "ignore_eos": True}
# Enough that some were generated after the fault, whatever was on its way then.
_NUM_EVENTS = 50
_HOGS_A_CORE = 16
_LOAD_S = 20
_SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent != 1: pass"
# After a break, lifelines decide nothing for two seconds.
_CALM_S = 2.5


@dataclass(frozen=True)
class Fault:
    """Something that happens to a stream."""

    name: str
    # Called to cause it. What it returns, if anything, is held for `lasts_s`.
    cause: Callable[[], AbstractContextManager[None] | None]
    lasts_s: float = 0.0
    is_death: bool = False


def main(
    runs: Annotated[int, typer.Option(min=1, help="of each fault")] = 1,
    only: Annotated[str, typer.Option(help="a word in the names of the faults to cause")] = "",
    sentinels: Annotated[bool, typer.Option(help="add a replica, Sentinels and failovers")] = False,
) -> None:
    with staged(dict.fromkeys(_ROLES, 2), {}, sentinels=sentinels) as stage:
        print(f"{'':40}{'median pause':>14}{'longest':>10}{'takeovers':>11}{'workers left':>14}")
        for fault in _faults(stage):
            if only in fault.name:
                _report(stage, fault, runs)


def _faults(stage: Stage) -> Iterator[Fault]:
    yield Fault("none", lambda: None)
    for role in _ROLES:
        for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
            cause = partial(_replace_the_busy, stage, role, number)
            yield Fault(f"{role}, {number.name}", cause, is_death=True)
    for role in _ROLES:
        cause = partial(_hold_gil, stage, role)
        yield Fault(f"{role}, GIL held for {HOLD_GIL_S} s", cause, HOLD_GIL_S + 1)
    yield Fault(f"{_HOGS_A_CORE} busy processes a core for {_LOAD_S} s", _loaded_machine, _LOAD_S)
    yield Fault("connections cut", partial(stage.proxy.cut, Random(0), 1, 0), _CALM_S)
    yield Fault("Redis frozen for 2 s", partial(stage.freeze_redis, 2), _CALM_S)
    yield Fault("Redis killed and restarted", partial(stage.restart_redis, 0), _CALM_S)
    if isinstance(stage.servers, ReplicaSet):
        for how in get_args(Failover):
            yield Fault(f"failover by {how}", partial(_fail_over, stage.servers, how), _CALM_S)


def _report(stage: Stage, fault: Fault, runs: int) -> None:
    def counts() -> list[int]:
        return [stage.count_logged(words) for words in ("took over a request", "worker left")]

    before = counts()
    pauses = [_longest_pause_s(stage, fault) for _ in range(runs)]
    time.sleep(1)  # until both orchestrators have looked at the fleet
    takeovers, left = (now - then for now, then in zip(counts(), before, strict=True))
    times = f"{median(pauses):12.1f} s{max(pauses):8.1f} s"
    # Both orchestrators say so when a worker leaves.
    print(f"{fault.name:40}{times}{takeovers:11}{left / 2:14g}", flush=True)
    if not fault.is_death and (takeovers or left):
        raise BrokenPromiseError(f"a live member was taken for dead: {fault.name}")


def _longest_pause_s(stage: Stage, fault: Fault) -> float:
    if isinstance(stage.servers, ReplicaSet):
        stage.servers.settle()
    request_id = stage.redis.xadd(KEYS.requests, {"json": json.dumps(_STREAM)})
    lengths: dict[int, float] = {}  # when each was first seen

    def has_reached(length: int, at: float = 0.0) -> bool:
        lengths.setdefault(stage.redis.xlen(KEYS.results(request_id)), time.monotonic())
        return max(lengths) >= length and time.monotonic() >= at

    stage.wait_until(partial(has_reached, _NUM_EVENTS), "the stream to begin")
    stage.wait_until(lambda: sum(m["load"] for m in stage.members()) == 3, "three roles to have it")
    lengths.clear()
    has_reached(0)
    with fault.cause() or nullcontext():
        end = max(lengths) + _NUM_EVENTS, time.monotonic() + fault.lasts_s
        stage.wait_until(partial(has_reached, *end), "the stream to go on")
    stage.redis.xadd(KEYS.cancel, {"id": request_id})
    for actor in [actor for actor in stage.actors if actor.is_doomed]:
        actor.signal(signal.SIGKILL)
    stage.settle()
    stage.wait_until(lambda: not any(m["load"] for m in stage.members()), "members to be idle")
    return max(later - earlier for earlier, later in pairwise(lengths.values()))


def _the_busy(stage: Stage, role: RoleName) -> Actor:
    (pid,) = (m["pid"] for m in stage.members() if m["role"] == role and m["load"])
    (actor,) = (actor for actor in stage.actors if actor.process.pid == pid)
    return actor


def _replace_the_busy(stage: Stage, role: RoleName, number: signal.Signals) -> None:
    victim = _the_busy(stage, role)
    victim.is_doomed = True
    victim.signal(number)
    stage.spawn(role)


def _hold_gil(stage: Stage, role: RoleName) -> None:
    _the_busy(stage, role).signal(HOLD_GIL)


def _fail_over(servers: ReplicaSet, how: Failover) -> None:
    servers.fail_over(how)
    servers.mend(how)


@contextmanager
def _loaded_machine() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(_HOGS_A_CORE * (os.cpu_count() or 1)):
            hog = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", _SPIN]))
            stack.callback(hog.kill)
        yield


if __name__ == "__main__":
    typer.run(main)
