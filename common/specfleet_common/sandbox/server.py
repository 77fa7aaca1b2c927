"""The fork server: a process that sets up once, forks children, and shares the CPU among them.

It has no threads, so it is safe to fork. It ends with its owner, and takes its children along.
"""

import gc
import os
import selectors
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

import psutil

from specfleet_common.sandbox import child, notices

# Slow calls take turns until each has had this many ticks, and then run to their end in order.
# So a large input overtakes an endless one, and few endless ones have time to fill their memory.
_SHARED_TICKS = 20
# All children together may grow by this many times what one may.
_TOTAL_SHARES = 3
_ENDINGS = {
    signal.SIGVTALRM.value: notices.OUT_OF_TIME,
    signal.SIGABRT.value: notices.OUT_OF_MEMORY,
    signal.SIGKILL.value: None,  # by someone else, so it is not the call's fault
}


@dataclass(eq=False)
class _Forked:
    """A child, as the server knows it."""

    process: psutil.Process
    owner: socket.socket  # takes notices; the owner closes it to end the child
    notices: int  # a pipe from the child
    ticks: int = 0  # of the running call
    growth: int = 0  # in bytes, at its last tick
    is_stopped: bool = False


class _Server:
    """Forks a child for each pair of sockets that the owner sends."""

    def __init__(self, control: socket.socket, served: object, max_bytes: int) -> None:
        self._control = control
        self._served = served
        self._max_bytes = max_bytes
        self._size = psutil.Process().memory_info().rss
        self._children: set[_Forked] = set()
        self._slow: list[_Forked] = []  # in the order of their first ticks
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
        self._max_running = max(1, len(cores) // 4)
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ, self._fork)

    def run(self) -> None:
        try:
            while True:
                for key, _ in self._selector.select():
                    if self._selector.get_map().get(key.fd) is key:  # its child may have ended
                        key.data()
                self._take_turns()
        finally:
            for forked in self._children:
                os.kill(forked.process.pid, signal.SIGKILL)

    def _fork(self) -> None:
        message, fds, _, _ = socket.recv_fds(self._control, 1, 2)
        if not message:
            raise EOFError
        calls, owner = fds
        reader, writer = os.pipe()
        try:
            pid = os.fork()
        except OSError:  # the owner sees a child that is lost
            for fd in (calls, owner, reader, writer):
                os.close(fd)
            return
        if not pid:
            try:
                others = [key.fd for key in self._selector.get_map().values()]
                for fd in (owner, reader, *others):
                    os.close(fd)
                child.serve(self._served, Connection(calls), writer, self._max_bytes)
            finally:
                os._exit(1)
        os.close(calls)
        os.close(writer)
        forked = _Forked(psutil.Process(pid), socket.socket(fileno=owner), reader)
        forked.owner.setblocking(False)
        self._children.add(forked)
        self._selector.register(owner, selectors.EVENT_READ, partial(self._end, forked))
        self._selector.register(reader, selectors.EVENT_READ, partial(self._hear, forked))

    def _hear(self, forked: _Forked) -> None:
        if not (heard := os.read(forked.notices, 4096)):
            self._end(forked, has_died=True)
            return
        with suppress(OSError):
            forked.owner.send(heard)
        for notice in heard:
            if notice == notices.TICK:
                self._slow += [] if forked.ticks else [forked]
                forked.ticks += 1
            elif forked.ticks:
                self._slow.remove(forked)
                forked.ticks = 0
                _set_stopped(forked, False)
        with suppress(psutil.Error):
            forked.growth = max(0, forked.process.memory_info().rss - self._size)
        largest = max(self._children, key=lambda other: other.growth)
        total = sum(other.growth for other in self._children)
        if largest.growth > self._max_bytes or total > _TOTAL_SHARES * self._max_bytes:
            self._end(largest, notices.OUT_OF_MEMORY)

    def _take_turns(self) -> None:
        """Lets only a few slow calls run, so that they leave most cores to the fleet."""
        in_order = sorted(self._slow, key=lambda forked: min(forked.ticks, _SHARED_TICKS))
        for place, forked in enumerate(in_order):
            _set_stopped(forked, place >= self._max_running)

    def _end(self, forked: _Forked, why: int | None = None, *, has_died: bool = False) -> None:
        if not has_died:
            os.kill(forked.process.pid, signal.SIGKILL)
        _, status = os.waitpid(forked.process.pid, 0)
        if has_died:
            why = _ENDINGS.get(os.WTERMSIG(status), notices.CRASHED)
        if why:
            with suppress(OSError):
                forked.owner.send(bytes([why]))
        self._children.remove(forked)
        if forked.ticks:
            self._slow.remove(forked)
        self._selector.unregister(forked.owner.fileno())
        self._selector.unregister(forked.notices)
        forked.owner.close()
        os.close(forked.notices)


def _set_stopped(forked: _Forked, is_stopped: bool) -> None:
    if forked.is_stopped != is_stopped:
        forked.is_stopped = is_stopped
        os.kill(forked.process.pid, signal.SIGSTOP if is_stopped else signal.SIGCONT)


def main() -> None:
    """Serves the owner whose socket is its standard input."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the owner needs it while it drains
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        with Connection(os.dup(0)) as owner:
            setup, args, max_bytes = owner.recv()
            served = setup(*args)
            del args
            gc.freeze()  # or each child's collector would copy all the pages that it shares
            owner.send_bytes(b"")
        _Server(socket.socket(fileno=0), served, max_bytes).run()
    os._exit(0)


if __name__ == "__main__":
    main()
