"""transformers as a contender. All its modes share one process, and one copy of the weights."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from specfleet.bench.contender import AnswerError
from specfleet.bench.record import Sample
from specfleet.bench.workload import Body
from specfleet_common.errors import FatalError

_MAX_LINE_BYTES = 2**26


@dataclass(frozen=True)
class Stock:
    process: Process
    mode: str

    async def answer(self, body: Body) -> Sample:
        return Sample.model_validate(await _ask(self.process, {"mode": self.mode, "body": body}))


@asynccontextmanager
async def start_stock(setup: dict[str, Any]) -> AsyncIterator[tuple[Process, dict[str, Any]]]:
    """The process with its models loaded, and what it says of itself."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "specfleet.bench.stock_process"),
        stdin=PIPE,
        stdout=PIPE,
        limit=_MAX_LINE_BYTES,
        start_new_session=True,  # Ctrl-C reaches us alone
    )
    try:
        try:
            description = await _ask(process, setup)
        except AnswerError as error:
            raise FatalError(f"cannot start transformers: {error}") from None
        yield process, description
    finally:
        await _stop(process)


async def _ask(process: Process, message: dict[str, Any]) -> dict[str, Any]:
    assert process.stdin
    assert process.stdout
    if process.returncode is None:
        process.stdin.write(json.dumps(message).encode() + b"\n")
    try:
        line = await process.stdout.readline()
    except asyncio.CancelledError:
        await _stop(process)  # left running, it would slow whoever is next
        raise
    if not line.endswith(b"\n"):
        raise AnswerError(f"its process ended with code {await process.wait()}")
    reply: dict[str, Any] = json.loads(line)
    if reply.get("error"):
        raise AnswerError(reply["error"])
    return reply


async def _stop(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
