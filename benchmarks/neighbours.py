"""What each input of chaos/hostile.py costs a short request beside it, and the fleet's memory.

python -m benchmarks.neighbours [INPUT ...] [--prompt-tokens 84] [--tenants] [--drafts 0]
"""

import argparse
import asyncio
import json
import socket
import statistics
import sys
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import psutil

from chaos.hostile import INPUTS, Body, Hostile, Model
from specfleet.client.session import Session
from specfleet.local import signals
from specfleet.local.launcher import LocalFleet, local_fleet
from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.protocol.events import ErrorEvent, TokensEvent
from specfleet_common.protocol.keys import Lane
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from specfleet_common.telemetry.logs import configure_logging

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_RATIO = 4.0
MAX_GROWTH_MB = 1000
# The first short request follows the input by this long, and each later one the one before.
_FIRST_AFTER_S, _NEXT_AFTER_S = 0.05, 0.2
_NUM_ALONE = 5
# More calls than this go straight to Redis, or their connections would cost this process a core.
_MAX_HTTP_CALLS = 128
_PATIENCE_S = 120.0
_SAMPLE_S = 0.2


@dataclass(frozen=True)
class Bench:
    """A running fleet, and the two callers that share it."""

    fleet: LocalFleet
    session: Session
    http: httpx.AsyncClient
    prompt_tokens: int
    has_tenants: bool

    async def first_token_s(self) -> float:
        """Times a short request, with a prompt that no cache holds, to its first token."""
        request: Body = {"prompt": " word" * self.prompt_tokens, "cache_salt": uuid.uuid4().hex}
        request |= {"max_tokens": 4, "ignore_eos": True, "timeout_s": _PATIENCE_S}
        request |= {"tenant": "short"} if self.has_tenants else {}
        started = time.perf_counter()
        seconds = float("inf")
        async for event in await self.session.send(request):
            if isinstance(event, TokensEvent):
                seconds = min(seconds, time.perf_counter() - started)
            elif isinstance(event, ErrorEvent) and event.code != "overloaded":
                print(f"a short request failed: {event.message}", file=sys.stderr)
        return seconds

    @asynccontextmanager
    async def beside(self, hostile: Hostile) -> AsyncIterator[None]:
        """Sends an input. On the way out it cancels what is left, and waits for an empty fleet."""
        streams = self.session.streams
        calls: list[asyncio.Task[None]] = []
        ids: list[str] = []
        if hostile.is_bulk or len(hostile.calls) > _MAX_HTTP_CALLS:
            lane = streams.keys.lane(Lane.BULK if hostile.is_bulk else Lane.INTERACTIVE)
            async with streams.redis.pipeline(transaction=False) as pipeline:
                for request in hostile.requests():
                    ids.append(request["id"])
                    pipeline.xadd(lane, {"json": json.dumps(request)})
                await pipeline.execute()
        else:
            calls = [asyncio.create_task(self._call(*_over_http(one))) for one in hostile.calls]
        try:
            yield
        finally:
            for call in calls:
                call.cancel()
            async with streams.redis.pipeline(transaction=False) as pipeline:
                for request_id in ids:
                    pipeline.xadd(streams.keys.cancel, {"id": request_id})
                await pipeline.execute()
            await asyncio.gather(*calls, return_exceptions=True)
        async with asyncio.timeout(_PATIENCE_S):
            await asyncio.sleep(1.0)  # for a call that the gateway is still reading
            while sum([await streams.redis.xlen(streams.keys.lane(one)) for one in Lane]):
                await asyncio.sleep(_SAMPLE_S)

    async def _call(self, path: str, body: bytes) -> None:
        headers = {"content-type": "application/json"}
        async with self.http.stream("POST", path, content=body, headers=headers) as response:
            async for _ in response.aiter_raw():
                pass


class Memory:
    """The most that any process of each role, or any child of one, has grown."""

    def __init__(self, fleet: LocalFleet) -> None:
        self.growth_mb: Counter[str] = Counter()
        self._fleet = fleet
        self._before = self._resident_mb()

    async def watch_forever(self) -> None:
        while True:
            for (role, pid), size in self._resident_mb().items():
                growth = size - self._before.get((role, pid), 0)
                self.growth_mb[role] = max(self.growth_mb[role], growth)
            await asyncio.sleep(_SAMPLE_S)

    def _resident_mb(self) -> dict[tuple[str, int], int]:
        sizes = {}
        for child in self._fleet.children:
            with suppress(psutil.Error):
                parent = psutil.Process(child.process.pid)
                for process in (parent, *parent.children(recursive=True)):
                    sizes[child.role, process.pid] = process.memory_info().rss // 10**6
        return sizes


def _over_http(call: Body) -> tuple[str, bytes]:
    body = {"prompt" if name == "prompt_token_ids" else name: one for name, one in call.items()}
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return path, json.dumps(body).encode()


async def measure(bench: Bench, name: str, hostile: Hostile, seconds: float) -> bool:
    """Prints an input's row of the table, and returns whether it is within the limits."""
    alone_s = statistics.median([await bench.first_token_s() for _ in range(_NUM_ALONE)])
    memory = Memory(bench.fleet)
    watching = asyncio.create_task(memory.watch_forever())
    times: list[float] = []
    try:
        async with bench.beside(hostile):
            end = time.monotonic() + seconds
            while not times or time.monotonic() < end:
                await asyncio.sleep(_NEXT_AFTER_S if times else _FIRST_AFTER_S)
                times.append(await bench.first_token_s())
    finally:
        watching.cancel()
    served = [one / alone_s for one in times if one < float("inf")] or [float("inf")]
    ratios = served[0], statistics.median(served), max(served)
    cells = [name, f"{1e3 * alone_s:.0f}", *(f"{ratio:.1f}" for ratio in ratios)]
    cells += [f"{times.count(float('inf'))} of {len(times)}"]
    cells += [", ".join(f"{role} {size}" for role, size in memory.growth_mb.most_common())]
    print("|", " | ".join(cells), "|", flush=True)
    return max(served) <= MAX_RATIO and max(memory.growth_mb.values()) <= MAX_GROWTH_MB


async def main(options: argparse.Namespace) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags: dict[str, Any] = {f"{role}.model_name": options.model for role in ("target", "draft")}
    settings = load_settings(flags | {"gateway.port": port, "log_level": "error", "drain_s": 0})
    settings = settings.model_copy(update={"redis_url": None, "api_key": None})
    configure_logging(settings)
    card = load_card(settings.target)
    limits = httpx.Limits(max_connections=None)
    base_url = f"http://{settings.gateway.host}:{port}"
    async with (
        local_fleet(settings, num_drafts=options.drafts, is_service=True) as fleet,
        connect(fleet.settings) as streams,
        Session(streams) as session,
        httpx.AsyncClient(base_url=base_url, timeout=None, limits=limits, trust_env=False) as http,
    ):
        bench = Bench(fleet, session, http, options.prompt_tokens, options.tenants)
        await bench.first_token_s()
        while not (record := await session.fleet()) or not record["ready"]:
            await asyncio.sleep(_SAMPLE_S)
        model = Model(record["max_context"], card.vocab_size)
        print("| input | alone, ms | first, times alone | median | worst | refused | growth, MB |")
        print("|---|---|---|---|---|---|---|")
        past = [
            name
            for name in options.inputs or INPUTS
            if not await measure(bench, name, INPUTS[name](model), options.seconds)
        ]
    if past:
        raise FatalError(f"past {MAX_RATIO:g} times or {MAX_GROWTH_MB} MB: {', '.join(past)}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=f"of {', '.join(INPUTS)}")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--drafts", type=int, default=0, help="drafters, of the same model")
    parser.add_argument("--prompt-tokens", type=int, default=84, help="of the short request")
    parser.add_argument("--seconds", type=float, default=6.0, help="beside each input")
    parser.add_argument("--tenants", action="store_true", help="the two callers are two tenants")
    options = parser.parse_args()
    if unknown := set(options.inputs) - INPUTS.keys():
        parser.error(f"no input {unknown.pop()!r}; there are {', '.join(INPUTS)}")
    return options


if __name__ == "__main__":
    try:
        signals.run(main(parse_options()))
    except FatalError as error:
        sys.exit(f"error: {error}")
