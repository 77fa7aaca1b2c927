"""Child processes that cannot outlive their launcher."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from specfleet.local.signals import CHILD_VARIABLE
from specfleet_common.errors import FatalError

_STOP_S = 5.0
_MIN_PAUSE_S, _MAX_PAUSE_S = 0.25, 30.0


class ChildFailedError(FatalError):
    """A child's failure. The child has printed why it ended, so there is nothing to add."""


class Child:
    """A Python module run as a child process, which can be started again after it ends."""

    def __init__(self, role: str, arguments: list[str], environment: Mapping[str, str]) -> None:
        self.role = role
        self._arguments = arguments
        self._environment = environment
        self._pause_s = 0.0
        self.start()

    def start(self) -> None:
        self._started_at = time.monotonic()
        self.process = subprocess.Popen(
            # -P keeps the working directory off the path, where a user's file could hide a library.
            [sys.executable, "-P", "-m", *self._arguments],
            env={**self._environment, CHILD_VARIABLE: "1"},
            stdin=subprocess.PIPE,  # its end tells the child that we are gone, even by SIGKILL
            stdout=sys.stderr.fileno(),
            # Ctrl-C reaches us alone, and we stop the children in order.
            start_new_session=True,
        )

    def next_pause_s(self) -> float:
        """Returns the wait before a restart. It grows while the child keeps giving up at once."""
        is_stuck = (
            self.process.returncode >= 0 and time.monotonic() - self._started_at < _MAX_PAUSE_S
        )
        self._pause_s = min(max(_MIN_PAUSE_S, 2 * self._pause_s * is_stuck), _MAX_PAUSE_S)
        return self._pause_s


def stop_children(children: list[Child], drain_s: float = 0.0) -> None:
    """Asks the children to end, and kills those that have not by a little after `drain_s`."""
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + drain_s + _STOP_S
    for child in children:
        process = child.process
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))
        # Its group, since a child that was killed leaves its own children behind.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if process.stdin:
            process.stdin.close()
