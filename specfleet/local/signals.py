"""Makes Ctrl-C, SIGTERM and a launcher's death all end a process in the same orderly way."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

# Set for a launcher's children, whose standard input is a pipe that only the launcher holds.
CHILD_VARIABLE = "_SPECFLEET_CHILD"
_ORPHAN_GRACE_S = 5.0
_CLEAN_UP_S = 3.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

T = TypeVar("T")


class Stopped(BaseException):
    """Raised when a signal ends the process. It passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def stop_on_signals() -> None:
    """Makes the signals raise `Stopped`. In a launcher's child, the launcher's death does too."""

    def stop(number: int, _: object) -> None:
        raise Stopped(number)

    for number in _handled():
        signal.signal(number, stop)
    if os.environ.pop(CHILD_VARIABLE, None):
        threading.Thread(target=_stop_with_launcher, daemon=True).start()


def run(main: Coroutine[Any, Any, T]) -> T:
    """Runs `main` like `asyncio.run`. A signal cancels it; a quick second one lets it clean up."""
    received: list[int] = []

    async def guarded() -> T:
        task = asyncio.ensure_future(main)
        patient_until = 0.0

        def stop(number: int, _: object) -> None:
            nonlocal patient_until
            if time.monotonic() > patient_until:
                patient_until = time.monotonic() + _CLEAN_UP_S
                task.get_loop().call_soon_threadsafe(task.cancel)
            received.append(number)

        previous = {number: signal.signal(number, stop) for number in _handled()}
        try:
            return await task
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_IGN if received else handler)

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise Stopped(received[0]) from None


def _handled() -> list[signal.Signals]:
    """Lists the signals to handle. Under nohup, a hang-up stays ignored."""
    ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in _SIGNALS if not (ignored and number == signal.SIGHUP)]


def _stop_with_launcher() -> None:
    with suppress(OSError):
        while os.read(sys.stdin.fileno(), 1):
            pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_GRACE_S)
    os.killpg(0, signal.SIGKILL)  # the launcher gave each child a process group of its own
