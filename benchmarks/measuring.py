"""What the benchmarks share: a workload, a local fleet, and the timing of one request."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.errors import FatalError
from common.logs import configure_logging
from common.settings import load_settings
from common.streams import Streams, connect
from specfleet import protocol
from specfleet.inputs import read_text
from specfleet.launcher import LocalFleet, local_fleet
from specfleet.private_redis import find_server

Request = dict[str, Any]


@dataclass
class Run:
    started_at: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each token arrived
    num_passes: int = 0
    done: dict[str, Any] = field(default_factory=dict)

    def add(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.times += [time.perf_counter()] * len(tokens)


@dataclass(frozen=True)
class Fleet:
    local: LocalFleet
    streams: Streams

    async def run(self, request: Request) -> Run:
        return await self.local.watch(self._run(request))

    async def _run(self, request: Request) -> Run:
        run, request_id = Run(), await protocol.submit(self.streams, request)
        async for event in protocol.read_events(self.streams, request_id):
            if event["type"] == "tokens":
                run.add(event["token_ids"])
            elif event["type"] == "done":
                run.done, run.num_passes = event, event["stats"]["target_passes"]
            elif event["type"] == "error":
                raise FatalError(event["message"])
        return run


@asynccontextmanager
async def start_fleet(*, num_drafts: int = 1, lookup: bool = True) -> AsyncIterator[Fleet]:
    """With a Redis of its own. Its other settings come from the environment."""
    settings = load_settings({"orchestrator.lookup": lookup}).model_copy(update={"redis_url": None})
    configure_logging(settings)
    if not find_server():
        raise FatalError("install redis-server: the embedded fallback would be measured instead")
    async with (
        local_fleet(settings, num_drafts=num_drafts) as local,
        connect(local.settings) as own,
    ):
        yield Fleet(local, own)


def read_workload(file: Path, first: int | None) -> list[Request]:
    return [json.loads(line) for line in read_text(file).split("\n") if line.strip()][:first]


def tokens_a_pass(runs: list[Run]) -> float:
    return sum(len(run.tokens) for run in runs) / max(1, sum(run.num_passes for run in runs))


def request_seconds(runs: list[Run]) -> float:
    return sum(run.times[-1] - run.started_at for run in runs) / len(runs)


def num_equal(runs: list[Run], references: list[Run]) -> int:
    return sum(run.tokens == other.tokens for run, other in zip(runs, references, strict=True))
