"""What memory costs: a look-up at each size, the event loop's waits, and a memory that never helps.

python -m benchmarks.memory [lookups] [loop] [useless]
"""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable

import psutil

from benchmarks.fleet_costs import PAIRS, fleet_of, run_named
from specfleet.local.launcher import local_fleet
from specfleet_common.protocol.request import validate_request
from specfleet_common.redis.connection import connect
from specfleet_common.settings import Settings
from specfleet_orchestrator.memory.answers import Memory
from specfleet_orchestrator.memory.index import LONGEST, NgramIndex
from specfleet_orchestrator.memory.recall import Recall

_SIZES = (10_000, 100_000, 1_000_000)
_VOCABULARY = 50_000
_NUM_PAIRS = 12


def made_up_text(length: int) -> list[int]:
    """Tokens by Zipf's law. No long n-gram recurs, which makes the largest index."""
    weights = [1 / rank for rank in range(1, _VOCABULARY + 1)]
    return random.Random(length).choices(range(_VOCABULARY), weights, k=length)


async def lookups(_: Settings) -> None:
    """Times are the process's own, and the sizes take turns, so a busy machine matters little."""
    process = psutil.Process()
    recalls = {}
    for size in _SIZES:
        text = made_up_text(size)
        index = NgramIndex()
        num_bytes = process.memory_info().rss
        started = time.process_time()
        index.add(text, 0, size)
        add_us = 1e6 * (time.process_time() - started) / size
        num_bytes = process.memory_info().rss - num_bytes
        print(f"{size:9,} tokens: {add_us:.1f} us and {num_bytes / size:.0f} bytes to add one")
        recalls[size] = Recall(index), text
    times: dict[int, list[float]] = {size: [] for size in _SIZES}
    for size in _SIZES * 20:
        recall, text = recalls[size]
        recall.is_open = True
        paths = [text[end - LONGEST : end] for end in random.sample(range(LONGEST, size), 500)]
        started = time.process_time()
        for path in paths:
            recall.hints(path, bool)
        times[size].append(1e6 * (time.process_time() - started) / len(paths))
    for size in _SIZES:
        print(f"{size:9,} tokens: {statistics.median(times[size]):.1f} us for a look-up that hits")


async def _longest_wait(label: str, work: Awaitable[None]) -> None:
    task = asyncio.ensure_future(work)
    waits = []
    while not task.done():
        started = time.thread_time()
        await asyncio.sleep(0)
        waits.append(1000 * (time.thread_time() - started))
    await task
    print(f"{label}: the loop waited {max(waits):.1f} ms at most")


async def loop(base: Settings) -> None:
    """Fills a memory of the default size with the longest answers, and deletes their results."""
    request = validate_request({"prompt": "", "tenant": "a"})
    length = base.orchestrator.memory_tokens // 4 - 100
    async with (
        local_fleet(base, num_targets=0, num_drafts=0) as fleet,
        connect(fleet.settings) as streams,
    ):
        memory = Memory(base.orchestrator, streams)
        keys = [streams.keys.results(str(number)) for number in range(4)]
        for number, key in enumerate(keys):
            await streams.redis.set(key, "", ex=1000)
            expiry = await streams.redis.pexpiretime(key)
            memory.remember(request, made_up_text(length + number), 1, str(number), expiry)
        await _longest_wait(f"adding four answers of {length:,} tokens", memory.settle())
        await streams.redis.delete(*keys)
        recall = memory.recall(request)
        await _longest_wait("removing them", memory.settle())
        assert recall
        assert not recall.can_guess


async def useless(base: Settings) -> None:
    """The stand-ins' text depends on its position, so memory holds only text that never comes.

    With their 256 tokens it still has a wrong guess at every node.
    """
    name, (draft, target) = next(iter(PAIRS.items()))
    changes = {"memory_tokens": base.orchestrator.memory_tokens, "memory_shared": False}
    async with fleet_of(base, [target], [draft], 0, **changes) as fleet:
        await fleet.generate(400, 1500, tenant="a")
        ratios = []
        passes = {"a": 0, "": 0}
        cpu_s = {"a": 0.0, "": 0.0}
        for pair in range(_NUM_PAIRS):
            seconds = {}
            for tenant in sorted(passes, reverse=bool(pair % 2)):
                cpu_s[tenant] -= sum(fleet.orchestrator.cpu_times()[:2])
                started = time.perf_counter()
                done = await fleet.generate(8, 300, tenant=tenant, store=False)
                seconds[tenant] = time.perf_counter() - started
                cpu_s[tenant] += sum(fleet.orchestrator.cpu_times()[:2])
                passes[tenant] += done.stats["target_passes"]
            ratios.append(seconds["a"] / seconds[""])
    low, median, high = statistics.quantiles(ratios, n=4)
    print(f"with steps and passes of {name}, a useless memory against none:")
    print(f"{median:.3f}x the time (quartiles {low:.3f} and {high:.3f}),", end=" ")
    print(f"{passes['a'] / passes['']:.3f}x the passes")
    with_ms, without_ms = (1000 * cpu_s[tenant] / passes[tenant] for tenant in passes)
    print(f"the orchestrator works {with_ms:.2f} ms a round against {without_ms:.2f}")


if __name__ == "__main__":
    run_named(lookups, loop, useless)
