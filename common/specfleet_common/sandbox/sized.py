"""Runs work whose cost grows with its input's size, so that no input waits behind larger ones."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from specfleet_common.sandbox.lines import Line, Lines
from specfleet_common.sandbox.owner import ChildEndedError, Queue, Sandbox

# An input up to this size takes some milliseconds at worst, and is not worth a child.
SMALL_BYTES = 2**15
_CPU_S = 30.0

T = TypeVar("T")


class LargeInputs:
    """A sandbox for one event loop's large inputs. It starts when it is first needed.

    `make_sandbox` runs in a thread, since it waits for a new process.
    """

    def __init__(self, make_sandbox: Callable[[], Sandbox]) -> None:
        self._make_sandbox = make_sandbox
        self._starting: Future[Queue] | None = None
        self._lines = Lines(2)

    def _start(self) -> Future[Queue]:
        """Starts the sandbox in the background, unless that is done."""
        if not self._starting or (self._starting.done() and self._starting.exception()):
            thread = ThreadPoolExecutor(1)
            self._starting = thread.submit(self._open)
            thread.shutdown(wait=False)
        return self._starting

    async def run(self, line: Line, field: str | None, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` in a child, and blames `field` if that passes a limit.

        Cancelling this ends the child, or the wait for one.
        """
        queue = await asyncio.shield(asyncio.wrap_future(self._start()))
        async with self._lines.turn(line):
            try:
                return await queue.run(function, *args, cpu_s=_CPU_S, line=line)
            except ChildEndedError as error:
                raise error.refusal("to read", field) from None

    def _open(self) -> Queue:
        sandbox = self._make_sandbox()
        sandbox.wait_until_ready()  # or the loop would block as it sent the first input
        return Queue(sandbox)
