"""Each thing that the driver does to the fleet."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import get_args

from redis.exceptions import OutOfMemoryError

from chaos import neighbours
from chaos.audience import Audience
from chaos.hostile import INPUTS
from chaos.servers import Failover, ReplicaSet
from chaos.stage import Actor, BrokenPromiseError, Stage
from specfleet_common.protocol.member import RoleName

Fault = Callable[[Audience, random.Random], None]
MAX_LOST_BYTES = 300_000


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


def lose_tail(audience: Audience, rng: random.Random) -> None:
    audience.stage.restart_redis(0.1, rng.randint(1, MAX_LOST_BYTES))
    audience.recover()


def fill_redis(audience: Audience, rng: random.Random) -> None:
    """Keeps Redis over its limit, often for longer than a heartbeat lasts. Requests must end."""
    redis = audience.stage.redis
    redis.config_set("maxmemory", 1)
    with suppress(OutOfMemoryError):
        redis.set("padding", "")
        raise BrokenPromiseError("Redis is not full")
    audience.read_for(rng.uniform(0.2, 2))
    audience.wait_for_an_ending()
    redis.config_set("maxmemory", 0)


def fail_over(how: Failover, lags: bool, audience: Audience, rng: random.Random) -> None:
    """Has the Sentinels promote the replica. One that `lags` lacks events that were read."""
    servers = audience.stage.servers
    assert isinstance(servers, ReplicaSet)
    servers.settle()
    if lags:
        servers.stop_replicating()
        audience.read_for(rng.uniform(0.1, 1))
    servers.fail_over(how)
    servers.mend(how)
    audience.recover()


def _on_stage(fault: Callable[[Stage, random.Random], None]) -> Fault:
    return lambda audience, rng: fault(audience.stage, rng)


_ROLES: tuple[RoleName, ...] = ("orchestrator", "target", "draft")
_ON_STAGE: dict[str, Callable[[Stage, random.Random], None]] = {
    **{f"kill {role}": partial(end, role, signal.SIGKILL) for role in _ROLES},
    **{f"stop {role}": partial(end, role, signal.SIGTERM) for role in _ROLES},
    **{f"freeze {role}": partial(freeze, role) for role in _ROLES},
    "restart Redis": lambda stage, rng: stage.restart_redis(rng.uniform(0.1, 2)),
    "freeze Redis": lambda stage, rng: stage.freeze_redis(rng.uniform(0.2, 2)),
    "cut connections": lambda stage, rng: stage.proxy.cut(rng, rng.choice((0.3, 1)), 0),
    "lose replies": lambda stage, rng: stage.proxy.cut(rng, rng.choice((0.3, 1)), 0.3),
}
_USUAL: dict[str, Fault] = {
    **{name: _on_stage(fault) for name, fault in _ON_STAGE.items()},
    "lose the tail of Redis's log": lose_tail,
    "fill Redis": fill_redis,
}
_NEIGHBOURS: dict[str, Fault] = {
    f"hostile neighbour: {name}": _on_stage(partial(neighbours.send, name)) for name in INPUTS
}
_FAILOVERS: dict[str, Fault] = {
    f"failover by {how}{', with a lagging replica' * lags}": partial(fail_over, how, lags)
    for how in get_args(Failover)
    for lags in (True, False)
}
FAULTS = _USUAL | _NEIGHBOURS | _FAILOVERS


def schedule(rng: random.Random, num_faults: int, num_failovers: int) -> list[str]:
    """Gives shuffled rounds of every fault, with the failovers spread evenly among them.

    The orchestrator holds the most, so gets more.
    """
    hostile = _rounds(rng, list(_NEIGHBOURS))
    usual = _rounds(rng, [*_USUAL, "kill orchestrator", "freeze orchestrator", ""])
    names = [name or next(hostile) for name in islice(usual, num_faults - num_failovers)]
    for number, name in enumerate(islice(_rounds(rng, list(_FAILOVERS)), num_failovers)):
        names.insert((2 * number + 1) * num_faults // (2 * num_failovers), name)
    return names


def _rounds(rng: random.Random, names: list[str]) -> Iterator[str]:
    while True:
        yield from rng.sample(names, len(names))
