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

from specfleet.local.children import Child, ChildFailedError, stop_children
from specfleet.local.drafter_choice import NOTHING_TO_RUN, recall_roles
from specfleet.local.private_redis import find_server, why_no_server
from specfleet_common.errors import DrafterRefusedError, FatalError, ending_of
from specfleet_common.model.drafters import AUTO, NONE
from specfleet_common.protocol.member import Member
from specfleet_common.redis.connection import OldRedisError, connect
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.settings import ENV_PREFIX, Settings

_POLL_S = 0.1

log = structlog.get_logger()
T = TypeVar("T")


class LocalFleet:
    """The processes of a fleet on this machine.

    As a service it also has a gateway, logs its requests, and restarts a child that dies.
    """

    def __init__(self, settings: Settings, *, is_service: bool) -> None:
        # A fleet that served one command has nobody to finish requests for.
        self.settings = settings if is_service else settings.model_copy(update={"drain_s": 0})
        is_private = not is_service and settings.redis_url is None
        if is_private and "memory_shared" not in settings.orchestrator.model_fields_set:
            # All of its requests are one user's.
            orchestrator = settings.orchestrator.model_copy(update={"memory_shared": True})
            self.settings = self.settings.model_copy(update={"orchestrator": orchestrator})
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
        if not num_drafts and "model_name" not in self.settings.draft.model_fields_set:
            draft = self.settings.draft.model_copy(update={"model_name": NONE})  # nor a head
            self.settings = self.settings.model_copy(update={"draft": draft})
        if self.settings.redis_url is None:
            await self._start_redis(redis_port, redis_folder)
        async with connect(self.settings) as streams:
            if self._is_service:
                await self._start_gateway()
            registry = Registry(streams)
            if roles := recall_roles(self.settings, wants_drafter=num_drafts > 0):
                counts = {"target": num_targets, "draft": num_drafts, "orchestrator": 1}
                await self._start_roles({r: counts[r] for r in (*roles, "orchestrator")}, registry)
            else:
                await self._start_in_turn(num_targets, num_drafts, registry)
            log.info(_what_drafts(await with_retries(registry.members), self.settings))
        self._is_up = True

    def stop(self) -> None:
        # Requests end, or are handed over, before the workers and Redis go.
        for roles in (("gateway", "orchestrator"), ("choice", "draft", "target"), ("redis",)):
            children = [child for child in self.children if child.role in roles]
            stop_children(children, self.settings.drain_s)

    async def _start_in_turn(self, num_targets: int, num_drafts: int, registry: Registry) -> None:
        """Starts one role after another, so that each worker times its passes on an idle machine.

        A wrong model is then reported once and early, and downloads and progress bars do not mix.
        """
        choice = None
        if num_drafts and self.settings.draft.model_name != NONE:
            choice = self._spawn("choice", ["specfleet.local.drafter_choice"])
        await self._start_roles({"orchestrator": 1}, registry)
        while choice in self.children:
            await asyncio.sleep(_POLL_S)
        if choice and choice.process.returncode != NOTHING_TO_RUN:
            await self._start_roles({"draft": num_drafts}, registry)
        await self._start_roles({"target": num_targets}, registry)

    async def _start_roles(self, counts: dict[str, int], registry: Registry) -> None:
        """Waits until each of their processes has joined the fleet, or has ended."""
        roles = [role for role, count in counts.items() for _ in range(count)]
        pids = {self._spawn(role, ["specfleet", role]).process.pid for role in roles}
        while pids & {child.process.pid for child in self.children}:
            await asyncio.sleep(_POLL_S)
            members = await with_retries(registry.members)
            pids -= {m.pid for m in members if m.host == socket.gethostname()}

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
                f"{why_no_server()}, so the embedded fallback (fakeredis) serves; "
                "it is slower, and keeps nothing on disk",
                port=port,
            )
        while True:
            try:
                async with connect(self.settings):
                    return
            except OldRedisError:
                raise
            except FatalError:
                await asyncio.sleep(_POLL_S / 4)

    def _spawn(self, role: str, arguments: list[str]) -> Child:
        # Settings go by environment: a command line would show a password to every user.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(ENV_PREFIX)}
        settings = self.settings
        if role == "orchestrator" and not self._is_service and settings.log_level == "info":
            settings = settings.model_copy(update={"log_level": "warning"})
        if role == "draft":  # which may be up before anyone can tell it the fleet's model
            target = settings.target.model_copy(update={"model_name": settings.target.model_name})
            settings = settings.model_copy(update={"target": target})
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
            if child.role == "choice" or (child.role == "draft" and not (code or self._is_up)):
                continue  # it has answered, or has said why it has nothing to run
            ending = ending_of(code)
            is_optional = child.role == "draft" and self.settings.draft.model_name == AUTO
            has_peer = any(other.role == child.role for other in self.children)
            if code == DrafterRefusedError.exit_code:
                log.warning("serving without that drafter")
            elif self._is_up and self._is_service:
                self._restarts[child] = time.monotonic() + (pause_s := child.next_pause_s())
                log.warning(f"the {child.role} process {ending}; restarting it in {pause_s:g} s")
            elif is_optional or (self._is_up and (child.role == "draft" or has_peer)):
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


def _what_drafts(members: list[Member], settings: Settings) -> str:
    sources = sorted({member.model.name for member in members if member.role == "draft"})
    sources += sorted({f"the head {member.head}" for member in members if member.head})
    if sources:
        return f"drafting with {' and '.join(sources)}"
    return "no model drafts" + ("; lookup does" if settings.orchestrator.lookup else "")


def _free_port(preferred: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        port: int = probe.getsockname()[1]
        return port
