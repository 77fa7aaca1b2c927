"""`python -m chaos.recovery`: how long each failure pauses a stream, with the default settings."""

import json
import signal
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from random import Random

from chaos.stage import KEYS, Stage, staged
from specfleet_common.protocol.member import RoleName

_STREAM = {"prompt": "red", "ignore_eos": True}
# Enough that some were generated after the fault, whatever was on its way then.
_NUM_EVENTS = 50


def main() -> None:
    with staged({"orchestrator": 2, "target": 2, "draft": 2}, {}) as stage:
        faults: dict[str, Callable[[], None]] = {"none": lambda: None}
        for role in ("orchestrator", "target", "draft"):
            for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
                faults[f"{role}, {number.name}"] = partial(_signal_the_busy, stage, role, number)
        faults["connections cut"] = partial(stage.proxy.cut, Random(0), 1, 0)
        faults["Redis killed and restarted"] = partial(stage.restart_redis, 0)
        for name, fault in faults.items():
            print(f"{name:30}{_longest_pause_s(stage, fault):6.1f} s", flush=True)


def _longest_pause_s(stage: Stage, fault: Callable[[], None]) -> float:
    redis = stage.redis
    request_id = redis.xadd(KEYS.requests, {"json": json.dumps(_STREAM)})
    lengths: dict[int, float] = {}  # when each was first seen

    def has_reached(length: int) -> bool:
        lengths.setdefault(redis.xlen(KEYS.results(request_id)), time.monotonic())
        return max(lengths) >= length

    stage.wait_until(partial(has_reached, _NUM_EVENTS), "the stream to begin")
    stage.wait_until(lambda: sum(m["load"] for m in stage.members()) == 3, "three roles to have it")
    lengths.clear()
    has_reached(0)
    fault()
    stage.wait_until(partial(has_reached, max(lengths) + _NUM_EVENTS), "the stream to go on")
    redis.xadd(KEYS.cancel, {"id": request_id})
    for actor in [actor for actor in stage.actors if actor.is_doomed]:
        actor.signal(signal.SIGKILL)
    stage.settle()
    stage.wait_until(lambda: not any(m["load"] for m in stage.members()), "members to be idle")
    return max(later - earlier for earlier, later in pairwise(lengths.values()))


def _signal_the_busy(stage: Stage, role: RoleName, number: signal.Signals) -> None:
    (pid,) = (m["pid"] for m in stage.members() if m["role"] == role and m["load"])
    (victim,) = (actor for actor in stage.actors if actor.process.pid == pid)
    victim.is_doomed = True
    victim.signal(number)
    stage.spawn(role)


if __name__ == "__main__":
    main()
