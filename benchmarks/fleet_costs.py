"""What the fleet itself costs and gains, with stand-ins for the models.

python -m benchmarks.fleet_costs [rounds] [ahead] [scaling]
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from benchmarks.slow_link import slow_link
from benchmarks.stand_ins import ACCEPTED, CONTEXT, VOCABULARY
from specfleet.client.session import Session
from specfleet.local import signals
from specfleet.local.children import Child, stop_children
from specfleet.local.launcher import local_fleet
from specfleet.local.private_redis import find_server
from specfleet_common.errors import FatalError
from specfleet_common.protocol.events import DoneEvent, ErrorEvent
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.settings import Settings, load_settings
from specfleet_common.telemetry.logs import configure_logging

# Seconds for a pass, and the rows that it may have at that cost.
Delay = tuple[float, int]
NONE: Delay = (0, 0)
# A draft step and a target pass: roughly a small pair on GPUs, and the default pair on CPUs.
PAIRS = {"5 and 25 ms": ((0.005, 16), (0.025, 32)), "8 and 150 ms": ((0.008, 4), (0.15, 6))}
LINK_S = 0.01


@dataclass(frozen=True)
class Fleet:
    """A running fleet of stand-ins, and a session with it."""

    session: Session
    orchestrator: psutil.Process
    settings: Settings

    async def generate(self, context: int, length: int, **more: Any) -> DoneEvent:
        body = {"prompt_token_ids": [7] * context, "max_tokens": length, "temperature": 0}
        done = await self.session.run(body | {"ignore_eos": True} | more)
        if isinstance(done, ErrorEvent):
            raise FatalError(done.message)
        return done

    async def rate(self, num_requests: int, length: int, **more: Any) -> float:
        """Tokens a second, of requests that are all sent at once."""
        started = time.perf_counter()
        await asyncio.gather(*(self.generate(8, length, **more) for _ in range(num_requests)))
        return num_requests * length / (time.perf_counter() - started)


@asynccontextmanager
async def fleet_of(
    base: Settings, targets: list[Delay], drafts: list[Delay], link_s: float = 0, **changes: Any
) -> AsyncIterator[Fleet]:
    """The drafters are `link_s` away from Redis. `own` are the orchestrator's settings."""
    changes = {"lookup": False, "memory_tokens": 0} | changes
    orchestrator = base.orchestrator.model_copy(update=changes)
    base = base.model_copy(update={"orchestrator": orchestrator, "namespace": uuid.uuid4().hex})
    async with AsyncExitStack() as stack:
        local = await stack.enter_async_context(local_fleet(base, num_targets=0, num_drafts=0))
        url, children = str(local.settings.redis_url), list[Child]()
        far_url = await stack.enter_async_context(slow_link(url, link_s)) if link_s else url
        stack.push_async_callback(asyncio.to_thread, stop_children, children)
        for role, delays, role_url in (("target", targets, url), ("draft", drafts, far_url)):
            settings = local.settings.model_copy(update={"redis_url": role_url})
            path = {"PYTHONPATH": str(Path(__file__).parents[1])}
            for delay in delays:
                command = ["benchmarks.stand_ins", role, *map(str, delay)]
                children.append(Child(role, command, os.environ | settings.to_environment() | path))
        streams = await stack.enter_async_context(connect(local.settings))
        while len(members := await Registry(streams).members()) <= len(children):
            if any(child.process.poll() is not None for child in children):
                raise FatalError("a stand-in did not start")
            await asyncio.sleep(0.1)
        pid = next(member.pid for member in members if member.role == "orchestrator")
        # A reader that woke for every event would take a core from the fleet.
        session = await stack.enter_async_context(Session(streams, pause_s=0.02))
        yield Fleet(session, psutil.Process(pid), local.settings)


async def rounds(base: Settings) -> None:
    """Rounds are timed by their events' arrival, at a reader that does nothing else."""
    per_round = len(ACCEPTED) + 1
    async with fleet_of(base, [NONE], [NONE]) as fleet:
        await fleet.generate(8, 100)
        gaps: dict[int, list[float]] = {400: [], 4000: []}
        streams = fleet.session.streams
        for context in [*gaps] * 10:
            name = uuid.uuid4().hex
            done = asyncio.create_task(fleet.generate(context, 100 * per_round, id=name))
            cursor = "0"
            times = list[float]()
            while len(times) < 100:
                for entry in await streams.read(streams.keys.results(name), cursor, block=True):
                    cursor = entry.id
                    times.append(time.perf_counter())
                if done.done():
                    break
            assert (await done).stats["accepted_tokens"] == 100 * len(ACCEPTED)
            gaps[context] += [b - a for a, b in pairwise(times[2:])]
        for context, seconds in gaps.items():
            median, p99 = (1e3 * statistics.quantiles(seconds, n=100)[i] for i in (49, 98))
            print(f"round at {context} tokens: median {median:.2f} ms, p99 {p99:.2f} ms")

        await fleet.rate(64, 10 * per_round)
        before_s = sum(fleet.orchestrator.cpu_times()[:2])
        rate = await fleet.rate(64, 200 * per_round) / per_round
        cpu_ms = 1e3 * (sum(fleet.orchestrator.cpu_times()[:2]) - before_s) / (64 * 200)
        print(
            f"64 requests: {rate:.0f} rounds/s, at {cpu_ms:.2f} ms of the orchestrator's CPU each"
        )


async def ahead(base: Settings) -> None:
    for name, (step, verify) in PAIRS.items():
        async with (
            fleet_of(base, [verify], [step], LINK_S, draft_ahead="never") as turns,
            fleet_of(base, [verify], [step], LINK_S, draft_ahead="always") as overlap,
        ):
            for fleet in (turns, overlap):  # they sleep, so they can run side by side
                assert len((await fleet.generate(8, 8)).token_ids) == 8
            length = round(20 / verify[0])
            await asyncio.gather(turns.rate(1, length // 4), overlap.rate(1, length // 4))
            slow, fast = await asyncio.gather(turns.rate(1, length), overlap.rate(1, length))
            print(f"{name}: {slow:.1f} tokens/s in turns, {fast:.1f} ahead, {fast / slow:.2f}x")


async def scaling(base: Settings) -> None:
    """A pass takes 50 ms for each four rows, so 32 requests saturate even four targets."""
    rates = []
    for count in (1, 4):
        async with fleet_of(base, [(0.05, 4)] * count, []) as fleet:
            await fleet.rate(32, 4)
            rates.append(await fleet.rate(32, 50))
    print(f"one target {rates[0]:.0f} tokens/s, four {rates[1]:.0f}, {rates[1] / rates[0]:.2f}x")


def write_model(folder: str) -> None:
    """A configuration and a tokenizer are all that the stand-ins and the orchestrator read."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {"<end>": 0} | {letter: n for n, letter in enumerate(alphabet[1:], 1)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    config = LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, eos_token_id=0)
    config.save_pretrained(folder)


Benchmark = Callable[[Settings], Awaitable[None]]


async def main(names: list[str], benchmarks: dict[str, Benchmark]) -> None:
    if unknown := set(names) - benchmarks.keys():
        raise FatalError(f"no benchmark {unknown.pop()!r}; there are {', '.join(benchmarks)}")
    if not find_server():
        raise FatalError("install redis-server: the embedded fallback would be measured instead")
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder)
        base = load_settings({"target.model_name": folder, "log_level": "warning"})
        configure_logging(base)
        for name in names or benchmarks:
            await benchmarks[name](base.model_copy(update={"redis_url": None}))


def run_named(*benchmarks: Benchmark) -> None:
    """Runs those that the command line names, or else all."""
    try:
        signals.run(main(sys.argv[1:], {run.__name__: run for run in benchmarks}))
    except FatalError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run_named(rounds, ahead, scaling)
