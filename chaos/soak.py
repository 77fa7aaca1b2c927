"""`make soak`: after many requests and their expiry, the fleet holds what it held after a few."""

import json
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import psutil
import typer

from chaos import workload
from chaos.stage import KEYS, BrokenPromiseError, Stage, staged

_WINDOW = 48
# A cache's pages become resident as they are first used, so it must fill before the first measure.
_FLAGS = {"result_ttl_s": 1, "target.kv_cache_gb": 0.002, "draft.kv_cache_gb": 0.002}
_REPLIES = KEYS.replies("soak")
# Allocators keep some of what is freed. A leak of 1 kB a request would exceed this.
_SLACK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Footprint:
    """What an idle fleet holds."""

    keys: dict[str, int]  # each with its number of items
    free_kv: dict[str, int]
    memory: dict[str, int]


def main(
    requests: Annotated[int, typer.Option(min=10)] = 10_000,
    seed: int = 0,
) -> None:
    rng = random.Random(seed)
    first = requests // 10
    with staged({"orchestrator": 1, "target": 1, "draft": 1}, _FLAGS) as stage:
        outcomes = _serve(stage, rng, range(first))
        before = _measure(stage)
        outcomes += _serve(stage, rng, range(first, requests))
        after = _measure(stage)
        print(f"{'':24}{f'after {first}':>14}{f'after {requests}':>14}")
        print(f"{'Redis keys':24}{len(before.keys):14}{len(after.keys):14}")
        for name, tokens in before.free_kv.items():
            print(f"{f'{name}, free KV':24}{tokens:14}{after.free_kv[name]:14}")
        for name, size in before.memory.items():
            print(f"{f'{name}, MiB':24}{size / 2**20:14.1f}{after.memory[name] / 2**20:14.1f}")
        if (before.keys, before.free_kv) != (after.keys, after.free_kv):
            raise BrokenPromiseError(f"the fleet held {before}, and now holds {after}")
        for name, size in before.memory.items():
            if after.memory[name] > size + _SLACK_BYTES:
                raise BrokenPromiseError(f"the memory of the {name} process has grown")
        print(f"PASSED: {dict(outcomes)}")


def _serve(stage: Stage, rng: random.Random, numbers: range) -> Counter[str]:
    redis = stage.redis
    outcomes = Counter[str]()

    def num_ended() -> int:
        for entry_id, reply in redis.xrange(_REPLIES):
            outcomes[reply.get("finish_reason") or reply["code"]] += 1
            redis.xdel(_REPLIES, entry_id)
        return outcomes.total()

    def has_room(num_sent: int) -> bool:
        return num_sent - num_ended() < _WINDOW

    for num_sent, number in enumerate(numbers):
        if num_sent - outcomes.total() >= _WINDOW:
            stage.wait_until(partial(has_room, num_sent), "any request to end")
        body = workload.request(rng, max_tokens=8) | {"id": f"soak-{number}", "reply_to": "soak"}
        # Every way to end is a way to leave something behind.
        endings: dict[int, workload.Body] = {1: {"max_tokenz": 1}, 2: {"timeout_s": rng.random()}}
        body |= endings.get(number % 20, {})
        redis.xadd(KEYS.batch if number % 20 == 3 else KEYS.requests, {"json": json.dumps(body)})
        if number % 20 == 4:
            redis.xadd(KEYS.cancel, {"id": body["id"]})
        if (number + 1) % 1000 == 0:
            sizes = ", ".join(f"{name} {size / 2**20:.1f}" for name, size in _memory(stage).items())
            print(f"sent {number + 1}; MiB: {sizes}", flush=True)
    stage.wait_until(lambda: num_ended() == len(numbers), "the last requests to end")
    return outcomes


def _measure(stage: Stage) -> Footprint:
    redis = stage.redis
    stage.wait_until(lambda: not redis.keys(KEYS.results("*")), "results to expire")
    stage.wait_until(lambda: not redis.xlen(KEYS.cancel), "cancels to be dropped")
    stage.wait_until(lambda: not any(m["load"] for m in stage.members()), "members to be idle")
    inboxes = redis.keys(KEYS.inbox("*"))
    stage.wait_until(lambda: not any(map(redis.xlen, inboxes)), "read messages to be deleted")
    sizes = {"stream": redis.xlen, "hash": redis.hlen, "set": redis.scard}
    return Footprint(
        {key: sizes.get(redis.type(key), lambda _: 1)(key) for key in redis.keys("*")},
        {m["role"]: m["free_kv_tokens"] for m in stage.members() if m["role"] != "orchestrator"},
        _memory(stage),
    )


def _memory(stage: Stage) -> dict[str, int]:
    resident = {str(a.role): psutil.Process(a.process.pid).memory_info().rss for a in stage.actors}
    return {**resident, "Redis": stage.redis.info("memory")["used_memory"]}


if __name__ == "__main__":
    typer.run(main)
