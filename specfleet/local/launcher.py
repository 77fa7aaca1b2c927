"""A whole fleet on this machine, as child processes."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import structlog

from specfleet.local.children import Child, stop_children
from specfleet.local.private_redis import find_server
from specfleet_common.errors import DrafterRefusedError, FatalError, ending_of
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.settings import ENV_PREFIX, Settings

_POLL_S = 0.1

log = structlog.get_logger()
T = TypeVar("T")


class ChildFailedError(FatalError):
    """A child's failure. The child has printed why it ended, so there is nothing to add."""


class LocalFleet:
    """The processes of a fleet on this machine.

    As a service it also has a gateway, logs its requests, and restarts a child that dies.
    """

    def __init__(self, settings: Settings, *, is_service: bool) -> None:
        # A fleet that served one command has nobody to finish requests for.
        self.settings = settings if is_service else settings.model_copy(update={"drain_s": 0})
        self._is_service = is_service
        self.children: list[Child] = []
        self._is_up = False
        self._restarts: dict[Child, float] = {}  # children that died, and when to start them

    async def watch(self, work: Coroutine[Any, Any, T]) -> T:
        """Does `work`, unless the fleet loses a process that it cannot do without."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
                self._check_children()
            return task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def start(
        self, num_targets: int, num_drafts: int, redis_port: int, redis_folder: Path | None
    ) -> None:
        if self.settings.redis_url is None:
            await self._start_redis(redis_port, redis_folder)
        async with connect(self.settings) as streams:
            if self._is_service:
                await self._start_gateway()
            registry = Registry(streams)
            # One role after another. A wrong model is then reported once and early, downloads
            # and progress bars do not mix, and each kernel probe has the cores to itself.
            counts = {"orchestrator": 1, "draft": num_drafts, "target": num_targets}
            for role, count in counts.items():
                pids = {self._spawn(role, ["specfleet", role]).process.pid for _ in range(count)}
                while pids & {child.process.pid for child in self.children}:
                    await asyncio.sleep(_POLL_S)
                    members = await with_retries(registry.members)
                    pids -= {m.pid for m in members if m.host == socket.gethostname()}
        self._is_up = True

    def stop(self) -> None:
        # Requests end, or are handed over, before the workers and Redis go.
        for roles in (("gateway", "orchestrator"), ("draft", "target"), ("redis",)):
            children = [child for child in self.children if child.role in roles]
            stop_children(children, self.settings.drain_s)

    async def _start_gateway(self) -> None:
        self._spawn("gateway", ["specfleet", "gateway"])
        while True:
            with suppress(OSError):
                gateway = self.settings.gateway
                socket.create_connection((gateway.host, gateway.port), _POLL_S).close()
                return
            await asyncio.sleep(_POLL_S)

    async def _start_redis(self, preferred_port: int, folder: Path | None) -> None:
        port = _free_port(preferred_port)
        if preferred_port not in (0, port):
            log.warning(f"port {preferred_port} is taken, so this fleet's Redis is on {port}")
        self._spawn("redis", ["specfleet.local.private_redis", str(port), str(folder or "")])
        self.settings = self.settings.model_copy(update={"redis_url": f"redis://127.0.0.1:{port}"})
        if server := find_server():
            log.info("starting a private Redis", server=server, port=port)
        else:
            log.warning(
                "no redis-server or valkey-server on PATH, so the embedded fallback (fakeredis) "
                "serves; it is slower, and keeps nothing on disk",
                port=port,
            )
        while True:
            with suppress(FatalError):
                async with connect(self.settings):
                    return
            await asyncio.sleep(_POLL_S / 4)

    def _spawn(self, role: str, arguments: list[str]) -> Child:
        # Settings go by environment: a command line would show a password to every user.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(ENV_PREFIX)}
        settings = self.settings
        if role == "orchestrator" and not self._is_service and settings.log_level == "info":
            settings = settings.model_copy(update={"log_level": "warning"})
        self.children.append(Child(role, arguments, inherited | settings.to_environment()))
        return self.children[-1]

    def _check_children(self) -> None:
        for child, start_at in list(self._restarts.items()):
            if time.monotonic() >= start_at:
                del self._restarts[child]
                child.start()
                self.children.append(child)
        for child in list(self.children):
            if (code := child.process.poll()) is None:
                continue
            stop_children([child])
            self.children.remove(child)
            ending = ending_of(code)
            has_peer = any(other.role == child.role for other in self.children)
            if code == DrafterRefusedError.exit_code:
                log.warning("serving without that drafter")
            elif self._is_up and self._is_service:
                self._restarts[child] = time.monotonic() + (pause_s := child.next_pause_s())
                log.warning(f"the {child.role} process {ending}; restarting it in {pause_s:g} s")
            elif self._is_up and (child.role == "draft" or has_peer):
                log.warning(f"a {child.role} worker {ending}; serving without it")
            elif code == FatalError.exit_code:
                raise ChildFailedError
            else:
                hint = "; the machine may be out of memory" if code == -9 else ""
                raise FatalError(f"the {child.role} process {ending}{hint}")


@asynccontextmanager
async def local_fleet(
    settings: Settings,
    *,
    num_targets: int = 1,
    num_drafts: int = 1,
    redis_port: int = 0,
    redis_folder: Path | None = None,
    is_service: bool = False,
) -> AsyncIterator[LocalFleet]:
    """Runs a fleet, which is ready on entry. Its Redis takes `redis_port` if that is free."""
    fleet = LocalFleet(settings, is_service=is_service)
    try:
        await fleet.watch(fleet.start(num_targets, num_drafts, redis_port, redis_folder))
        yield fleet
    finally:
        fleet.stop()


def _free_port(preferred: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        port: int = probe.getsockname()[1]
        return port
