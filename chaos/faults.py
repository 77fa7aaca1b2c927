"""Each thing that the driver does to the fleet."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial

from chaos.stage import Actor, Stage
from specfleet_common.protocol.member import RoleName

Fault = Callable[[Stage, random.Random], None]
MAX_LOST_BYTES = 300_000
LOSE_TAIL = "lose the tail of Redis's log"


def _victim(role: RoleName, stage: Stage, rng: random.Random) -> Actor:
    """Picks a process that is at work, so that no fault is wasted on one that is starting."""

    def candidates() -> list[Actor]:
        pids = {member["pid"] for member in stage.members()}
        return [
            actor
            for actor in stage.actors
            if actor.role == role
            and actor.process.pid in pids
            and not (actor.is_doomed or actor.thaw_at)
        ]

    return rng.choice(stage.wait_until(candidates, f"a {role}"))


def end(role: RoleName, number: signal.Signals, stage: Stage, rng: random.Random) -> None:
    victim = _victim(role, stage, rng)
    victim.is_doomed = True
    victim.signal(number)
    stage.spawn(role)


def freeze(role: RoleName, stage: Stage, rng: random.Random) -> None:
    """Stops a process, mostly for longer than a lease or a heartbeat lasts."""
    victim = _victim(role, stage, rng)
    victim.signal(signal.SIGSTOP)
    victim.thaw_at = time.monotonic() + rng.uniform(0.5, 7)


_ROLES: tuple[RoleName, ...] = ("orchestrator", "target", "draft")
FAULTS: dict[str, Fault] = {
    **{f"kill {role}": partial(end, role, signal.SIGKILL) for role in _ROLES},
    **{f"stop {role}": partial(end, role, signal.SIGTERM) for role in _ROLES},
    **{f"freeze {role}": partial(freeze, role) for role in _ROLES},
    "restart Redis": lambda stage, rng: stage.restart_redis(rng.uniform(0.1, 2)),
    LOSE_TAIL: lambda stage, rng: stage.restart_redis(0.1, rng.randint(1, MAX_LOST_BYTES)),
    "freeze Redis": lambda stage, rng: stage.freeze_redis(rng.uniform(0.2, 2)),
    "cut connections": lambda stage, rng: stage.proxy.cut(rng, rng.choice((0.3, 1)), 0),
    "lose replies": lambda stage, rng: stage.proxy.cut(rng, rng.choice((0.3, 1)), 0.3),
}


def schedule(rng: random.Random) -> Iterator[str]:
    """Yields shuffled rounds of every fault. The orchestrator holds the most, so gets more."""
    names = [*FAULTS, "kill orchestrator", "freeze orchestrator"]
    while True:
        yield from rng.sample(names, len(names))
