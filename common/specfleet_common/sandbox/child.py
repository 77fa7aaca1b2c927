"""What runs in a child: it takes on its limits, and answers calls until its owner hangs up."""

import ctypes
import os
import pickle
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from specfleet_common.sandbox.notices import FINISHED, TICK_S

_PR_SET_PDEATHSIG = 1


def allow(cpu_s: float) -> None:
    """Gives the running call this much CPU time from now. For a call that has several steps.

    The timer's signal has no handler, so it ends the process even within native code.
    """
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_s)


def serve(served: object, calls: Connection, notices: int, max_bytes: int) -> None:
    """Answers each `function, args` with what `function(served, *args)` returns or raises."""
    _confine(max_bytes)
    has_ticked = False

    def note_tick(*_: object) -> None:
        nonlocal has_ticked
        has_ticked = True

    # Python's handler waits for native code to return, but the byte is written at once.
    os.set_blocking(notices, False)
    signal.set_wakeup_fd(notices, warn_on_full_buffer=False)
    signal.signal(signal.SIGPROF, note_tick)
    while True:
        function, args, cpu_s = calls.recv()
        allow(cpu_s)
        signal.setitimer(signal.ITIMER_PROF, TICK_S, TICK_S)
        try:
            reply = pickle.dumps((function(served, *args), None))
        except MemoryError:
            os.abort()  # as native code does
        except Exception as error:
            reply = pickle.dumps((None, error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        allow(0)
        if has_ticked:
            has_ticked = False
            os.write(notices, bytes([FINISHED]))
        calls.send_bytes(reply)


def _confine(max_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash's report may quote a user's text
    if sys.platform == "linux":  # elsewhere the fork server's look at each tick is the limit
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        size = psutil.Process().memory_info().vms + max_bytes
        with suppress(ValueError):  # it has inherited a lower limit
            resource.setrlimit(resource.RLIMIT_AS, (size, size))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
