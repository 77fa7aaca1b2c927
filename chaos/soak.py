"""`make soak`: after many requests and their expiry, the fleet holds what it held after a few."""

import json
import random
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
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
# By half-way they have what they need. Of 100,000 requests, a leak of 50 bytes each would show.
_LATE_SLACK_BYTES = 2 * 2**20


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
    half = requests // 2
    with staged({"orchestrator": 1, "target": 1, "draft": 1}, _FLAGS) as stage:
        outcomes = _serve(stage, rng, range(first))
        before = _measure(stage)
        outcomes += _serve(stage, rng, range(first, half))
        middle = _measure(stage)
        outcomes += _serve(stage, rng, range(half, requests))
        after = _measure(stage)
        _report({first: before, half: middle, requests: after})
        if (before.keys, before.free_kv) != (after.keys, after.free_kv):
            raise BrokenPromiseError(f"the fleet held {before}, and now holds {after}")
        for name, size in before.memory.items():
            most = min(size + _SLACK_BYTES, middle.memory[name] + _LATE_SLACK_BYTES)
            if after.memory[name] > most:
                raise BrokenPromiseError(f"the memory of the {name} process has grown")
        print(f"PASSED: {dict(outcomes)}")


def _report(footprints: dict[int, Footprint]) -> None:
    def row(name: str, cells: Iterable[object]) -> None:
        print(f"{name:32}" + "".join(f"{cell!s:>14}" for cell in cells))

    columns = list(footprints.values())
    row("", (f"after {count}" for count in footprints))
    row("Redis keys", (len(one.keys) for one in columns))
    for name in columns[0].free_kv:
        row(f"{name}, free KV", (one.free_kv[name] for one in columns))
    for name in columns[0].memory:
        row(f"{name}, MiB", (f"{one.memory[name] / 2**20:.1f}" for one in columns))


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
        if body.get("prompt_logprobs"):
            # With 20, events reach a megabyte, and what malloc keeps of those swings by more than
            # the slack: it would hide a leak as easily as feign one.
            body["prompt_logprobs"] = 1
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
    """Gives each role's resident bytes, and those that only the largest of its children holds."""
    sizes = {"Redis": stage.redis.info("memory")["used_memory"]}
    for actor in stage.actors:
        process = psutil.Process(actor.process.pid)
        sizes[str(actor.role)] = process.memory_info().rss
        unshared = [0]
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                unshared.append(child.memory_full_info().uss)
        sizes[f"{actor.role}'s child"] = max(unshared)
    return sizes


if __name__ == "__main__":
    typer.run(main)
