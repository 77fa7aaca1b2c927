"""Child processes that cannot outlive their launcher."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

from specfleet.signals import CHILD_VARIABLE

_STOP_S = 5.0


class Child:
    def __init__(self, role: str, arguments: list[str], environment: Mapping[str, str]) -> None:
        self.role = role
        self.process = subprocess.Popen(
            # -P keeps the working directory off the path, where a user's `common` may lie.
            [sys.executable, "-P", "-m", *arguments],
            env={**environment, CHILD_VARIABLE: "1"},
            stdin=subprocess.PIPE,  # its end tells the child that we are gone, even by SIGKILL
            stdout=sys.stderr.fileno(),
            # Ctrl-C reaches us alone, and we stop the children in order.
            start_new_session=True,
        )


def stop_children(children: list[Child]) -> None:
    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + _STOP_S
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
