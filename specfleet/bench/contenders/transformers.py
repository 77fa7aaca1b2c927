"""transformers as a contender. All its modes share one process, and one copy of the weights."""

import asyncio
import json
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from specfleet.bench.contenders.base import AnswerError
from specfleet.bench.record import Sample
from specfleet.bench.workload import Body
from specfleet_common.errors import FatalError
from specfleet_common.settings import DraftSettings, TargetSettings

_MAX_LINE_BYTES = 2**26


class Setup(BaseModel):
    """The models that the process loads. It is the first line that the process is sent."""

    dtype: str
    target: TargetSettings
    draft: DraftSettings | None = None


@dataclass(frozen=True)
class TransformersContender:
    """One of transformers' modes, asked through the shared process."""

    process: Process
    mode: str

    async def answer(self, body: Body) -> Sample:
        return Sample.model_validate(await _ask(self.process, {"mode": self.mode, "body": body}))


@asynccontextmanager
async def start(setup: Setup) -> AsyncIterator[tuple[Process, dict[str, Any]]]:
    """Yields the process with its models loaded, and what it says of itself."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "specfleet.bench.contenders.transformers_process"),
        stdin=PIPE,
        stdout=PIPE,
        limit=_MAX_LINE_BYTES,
        start_new_session=True,  # Ctrl-C reaches us alone
    )
    try:
        try:
            description = await _ask(process, setup.model_dump(mode="json"))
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
