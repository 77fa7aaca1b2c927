"""A sandbox and its children, as the process that owns them sees them."""

import asyncio
import math
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal, TypeVar

from specfleet_common.errors import FatalError, RequestError
from specfleet_common.sandbox import notices
from specfleet_common.sandbox.lines import Line, Lines

MAX_BYTES = 768 * 2**20
# A call is given up once something else has killed this many children before they answered it.
MAX_LOSSES = 5

# Of the calls in `Queue.run`: how many may be in their first moments, and how many past them.
_MAX_NEW, _MAX_LONG = 4, 12
_NEW_S = 0.2
_MAX_OF_A_LINE = 2  # among each of them
_ANY_LINE = Line()
_MAX_RETURNED = 4
_NO_THREADS = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

Cause = Literal["time", "memory", "crash", "lost"]
_CAUSES: dict[int, Cause] = {
    notices.OUT_OF_TIME: "time",
    notices.OUT_OF_MEMORY: "memory",
    notices.CRASHED: "crash",
}

T = TypeVar("T")


class ChildEndedError(Exception):
    """A child ended before it answered. Only one that was `lost` did so by no fault of the call."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause

    def refusal(self, doing: str, field: str | None = None) -> RequestError:
        """Words it for the user. `doing` completes "takes too much memory", as "to compile"."""
        if self.cause == "lost":
            return RequestError("unavailable", f"lost the process that was {doing} it", field)
        what = {"time": "too long", "memory": "too much memory", "crash": "too deep a recursion"}
        return RequestError("too_large", f"takes {what[self.cause]} {doing}", field)


class Child:
    """A forked process that answers one call at a time. Closing or dropping it kills it."""

    def __init__(self, calls: socket.socket, told: socket.socket) -> None:
        self._calls = Connection(calls.detach())
        self._told = Connection(told.detach(), writable=False)
        self._poller = select.poll()
        for connection in (self._calls, self._told):
            self._poller.register(connection, select.POLLIN)
        self._ticks = 0
        self._reply: bytes | None = None
        self._cause: Cause | None = None
        self._has_hung_up = False
        self._is_called = False
        self._has_been_slow = False
        self._waiter: asyncio.Future[None] | None = None

    @property
    def busy_s(self) -> float:
        """The CPU time of the running call, in whole ticks, as of the last look."""
        return self._ticks * notices.TICK_S

    @property
    def is_reusable(self) -> bool:
        """Whether it is alive and idle, and has had no slow call, which may have left it large."""
        return not (self._is_called or self.poll() or self._has_been_slow)

    def call(self, function: Callable[..., T], *args: Any, cpu_s: float) -> T:
        self.send(function, *args, cpu_s=cpu_s)
        result: T = self.result()
        return result

    def send(self, function: Callable[..., Any], *args: Any, cpu_s: float) -> None:
        """Starts `function(served, *args)`, which may use this much CPU time."""
        self._is_called = True
        with suppress(OSError):  # `result` says how it ended
            self._calls.send_bytes(pickle.dumps((function, args, cpu_s)))

    def poll(self, timeout_s: float = 0.0, busy_s: float = math.inf) -> bool:
        """Whether the call has ended. Waits for that, but not once the call has used `busy_s`."""
        deadline = time.monotonic() + timeout_s
        while self._reply is None and not self._cause:
            left_s = 0.0 if self.busy_s >= busy_s else max(0.0, deadline - time.monotonic())
            if not (ready := self._poller.poll(None if left_s == math.inf else 1e3 * left_s)):
                return False
            self._wake()
            for fd, _ in ready:
                self._read_notices() if fd == self._told.fileno() else self._read_reply()
        return True

    async def wait(self, busy_s: float = math.inf) -> bool:
        """As `poll`, on the event loop."""
        while not self.poll() and self.busy_s < busy_s:
            await self.changed()
        return self.poll()

    async def changed(self) -> None:
        """Returns once there may be news of the call, which another task may have read already."""
        if self.poll():
            return
        if self._waiter is None:
            self._waiter = asyncio.get_running_loop().create_future()
            for connection in [self._told] if self._has_hung_up else [self._told, self._calls]:
                self._waiter.get_loop().add_reader(connection.fileno(), self._wake)
        await asyncio.shield(self._waiter)

    def result(self) -> Any:
        """Waits for the call, and returns or raises what it did. Or raises `ChildEndedError`."""
        self.poll(math.inf)
        reply, self._reply = self._reply, None
        if reply is None:
            raise ChildEndedError(self._cause or "lost")
        self._ticks = 0
        self._is_called = False
        value, error = pickle.loads(reply)
        if error:
            raise error
        return value

    def close(self) -> None:
        self._wake()
        self._cause = self._cause or "lost"
        self._calls.close()
        self._told.close()

    def _read_reply(self) -> None:
        try:
            self._reply = self._calls.recv_bytes()
        except (EOFError, OSError):  # the server will say why
            self._has_hung_up = True
            self._poller.unregister(self._calls)

    def _read_notices(self) -> None:
        heard = os.read(self._told.fileno(), 4096)
        for notice in heard:
            self._ticks = self._ticks + 1 if notice == notices.TICK else 0
        self._has_been_slow |= notices.TICK in heard
        self._cause = _CAUSES.get(heard[-1]) if heard else "lost"

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.get_loop().is_closed():
            for connection in (self._calls, self._told):
                waiter.get_loop().remove_reader(connection.fileno())
            waiter.set_result(None)


class Sandbox:
    """A fork server, whose children each start with what `setup(*args)` returned there.

    Functions and values cross as pickles. A child imports what it lacks at its own cost, so
    `setup` should import what calls will need. Threads may share a sandbox, but not a child.
    """

    _spare: Child

    def __init__(self, setup: Callable[..., object], *args: Any, max_bytes: int = MAX_BYTES):
        self._setup = pickle.dumps((setup, args, max_bytes))
        self._lock = threading.Lock()
        self._returned: list[Child] = []
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # a child takes two, and macOS starts with 256
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, 8192)), most))
        self._start()

    def wait_until_ready(self) -> None:
        """Waits for `setup`. Without this, the first call does."""
        with suppress(OSError):
            if self._control.recv(1, socket.MSG_PEEK):
                return
        raise FatalError("the sandbox's process ended as it started")

    def spawn(self) -> Child:
        """Gives a child at once: one that was given back, or a new one that was forked ahead.

        A server that has died is replaced.
        """
        with self._lock:
            if self._server.poll() is not None:
                self.close()
                self._start()
            while self._returned:
                if (child := self._returned.pop()).is_reusable:
                    return child
                child.close()
            child, self._spare = self._spare, self._fork()
            return child

    def give_back(self, child: Child) -> None:
        """Ends a child, or keeps it for a later `spawn`, with whatever its calls have left in it.

        Forking a child and ending it take several times as long as most calls.
        """
        with self._lock:
            if len(self._returned) < _MAX_RETURNED and child.is_reusable:
                self._returned.append(child)
            else:
                child.close()

    def close(self) -> None:
        """Ends the server and all its children."""
        self._spare.close()
        while self._returned:
            self._returned.pop().close()
        self._stop()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", "specfleet_common.sandbox.server"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _NO_THREADS | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
            )
        self._stop = weakref.finalize(self, _stop, self._server, self._control)
        with suppress(OSError), Connection(os.dup(self._control.fileno())) as connection:
            connection.send_bytes(self._setup)
        self._spare = self._fork()

    def _fork(self) -> Child:
        calls, their_calls = socket.socketpair()
        told, their_told = socket.socketpair()
        with their_calls, their_told, suppress(OSError):  # then the child is lost
            socket.send_fds(self._control, [b"f"], [their_calls.fileno(), their_told.fileno()])
        return Child(calls, told)


class Queue:
    """Runs one event loop's calls, each in a child of its own, with few children at a time.

    Every call gets a short try soon, so those that run long hold up only each other. A line has
    only a few of the places, so it holds up no other for long.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._new = asyncio.Semaphore(_MAX_NEW)
        self._long = asyncio.Semaphore(_MAX_LONG)
        self._new_lines = Lines(_MAX_OF_A_LINE)
        self._long_lines = Lines(_MAX_OF_A_LINE)

    async def run(
        self, function: Callable[..., T], *args: Any, cpu_s: float, line: Line = _ANY_LINE
    ) -> T:
        """Gives what `function(served, *args)` does. Cancelling this kills the child."""
        result, child = await self.run_and_keep(function, *args, cpu_s=cpu_s, line=line)
        child.close()
        return result

    async def run_and_keep(
        self, function: Callable[..., T], *args: Any, cpu_s: float, line: Line = _ANY_LINE
    ) -> tuple[T, Child]:
        """As `run`, but also gives the child, for more calls."""
        for _ in range(MAX_LOSSES - 1):
            try:
                return await self._try(function, args, cpu_s, line)
            except ChildEndedError as error:
                if error.cause != "lost":
                    raise
        return await self._try(function, args, cpu_s, line)

    async def _try(
        self, function: Callable[..., T], args: tuple[Any, ...], cpu_s: float, line: Line
    ) -> tuple[T, Child]:
        def start() -> Child:
            started = self._sandbox.spawn()
            started.send(function, *args, cpu_s=cpu_s)
            return started

        child = None
        try:
            async with self._new_lines.turn(line), self._new:
                has_ended = await (child := start()).wait(_NEW_S)
            if not has_ended:
                turn = self._long_lines.turn(line)
                if must_wait := turn.locked() or self._long.locked():
                    child.close()
                async with turn, self._long:
                    child = start() if must_wait else child
                    await child.wait()
            return child.result(), child
        except BaseException:
            if child:
                child.close()
            raise


def _stop(server: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    if server.poll() is None:
        with suppress(OSError):
            os.killpg(server.pid, signal.SIGKILL)
    server.wait()
