"""Starts, or connects to, every contender of a plan."""

import socket
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from redis.exceptions import ResponseError

from specfleet.bench.contender import Contender
from specfleet.bench.fleet import FleetContender
from specfleet.bench.machine import listener_of, resident_bytes
from specfleet.bench.peer import local_port, open_peer
from specfleet.bench.plan import FleetMode, Plan
from specfleet.bench.stock import Stock, start_stock
from specfleet.client.session import Session
from specfleet.local.launcher import LocalFleet, local_fleet
from specfleet.local.private_redis import find_server
from specfleet_common.errors import FatalError
from specfleet_common.protocol.member import Member, is_ready
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings

_PATIENCE_S = 10
_MEMBER_FIELDS = {
    *("role", "device", "gpu", "dtype", "kernel", "tuning"),
    *("fingerprint", "max_context", "kv_tokens"),
}


class Lineup:
    def __init__(self, settings: Settings, plan: Plan, stack: AsyncExitStack) -> None:
        self._settings, self._plan, self._stack = settings, plan, stack
        self.contenders: dict[str, Contender] = {}
        self.settings_of: dict[str, dict[str, Any]] = {}
        self.notes: list[str] = []
        self._pids: dict[str, int | None] = {}
        self._local_fleets: list[LocalFleet] = []
        self._members: list[tuple[Registry, list[Member]]] = []

    async def start(self) -> None:
        # Peers first: a wrong URL shows at once, and not after the models have loaded.
        for name, spec in self._plan.peers.items():
            peer = await self._stack.enter_async_context(open_peer(name, spec))
            self._enter(name, peer, peer.settings)
            self._pids[name] = listener_of(local_port(spec.url))
        fleets: dict[tuple[bool, bool], tuple[Session, dict[str, Any]]] = {}
        for name, mode in self._plan.fleet_modes.items():
            if (variant := (mode.drafter, mode.lookup)) not in fleets:
                fleets[variant] = await self._open_fleet(mode, "" if all(variant) else f" ({name})")
            session, described = fleets[variant]
            self._enter(name, FleetContender(session, mode.fields), described)
        if self._plan.stock_modes:
            await self._open_stock()

    async def watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Does `work`, unless a private fleet breaks down."""
        for fleet in self._local_fleets:
            work = fleet.watch(work)
        await work

    def resident_bytes(self) -> dict[str, int]:
        return {name: resident_bytes(pid) for name, pid in self._pids.items() if pid}

    async def departed(self) -> list[Member]:
        """Members that have left. A fleet goes on without its drafter, only slower."""
        gone = []
        for registry, members in self._members:
            present = {member.name for member in await registry.members()}
            gone += [member for member in members if member.name not in present]
        return gone

    def _enter(self, name: str, contender: Contender, described: dict[str, Any]) -> None:
        self.contenders[name], self.settings_of[name] = contender, described

    async def _open_fleet(self, mode: FleetMode, suffix: str) -> tuple[Session, dict[str, Any]]:
        settings, described = self._settings, {}
        if not settings.redis_url:
            settings = await self._start_fleet(mode)
            described = settings.model_dump(
                mode="json", include={"orchestrator", "draft", "target"}
            )
        streams = await self._stack.enter_async_context(connect(settings))
        described["redis_version"] = await _redis_version(streams)
        if not described["redis_version"]:
            self.notes.append("Redis would not give its version: it may be the slow fallback")
        members = await Registry(streams).members()
        if not is_ready(members):
            raise FatalError(
                f"the namespace {settings.namespace} has no orchestrator and target to measure; "
                "start them, or give no Redis URL to measure a private fleet"
            )
        self._members.append((Registry(streams), members))
        described["members"] = [
            {"model": member.model.name} | member.model_dump(mode="json", include=_MEMBER_FIELDS)
            for member in members
        ]
        self.notes += [line for member in members for line in member.tuning.warnings(member.name)]
        local = [member for member in members if member.host == socket.gethostname()]
        for member in local:
            is_alone = sum(other.role == member.role for other in local) == 1
            self._pids[(member.role if is_alone else member.name) + suffix] = member.pid
        self._pids["redis" + suffix] = listener_of(local_port(settings.redis_url or ""))
        session = Session(streams, patience_s=_PATIENCE_S)
        return await self._stack.enter_async_context(session), described

    async def _start_fleet(self, mode: FleetMode) -> Settings:
        settings = self._settings
        if not mode.lookup:
            orchestrator = settings.orchestrator.model_copy(update={"lookup": False})
            settings = settings.model_copy(update={"orchestrator": orchestrator})
        starting = local_fleet(settings, num_drafts=self._plan.num_drafts if mode.drafter else 0)
        self._local_fleets.append(await self._stack.enter_async_context(starting))
        return self._local_fleets[-1].settings

    async def _open_stock(self) -> None:
        setup: dict[str, Any] = {"dtype": self._plan.stock_dtype}
        served = {m.role: m.model.name for _, members in self._members for m in members}
        for role, own in (("target", self._settings.target), ("draft", self._settings.draft)):
            setup[role] = own.model_dump(mode="json")
            if role in served and "model_name" not in own.model_fields_set:
                setup[role]["model_name"] = served[role]
        if "transformers-assisted" not in self._plan.stock_modes:
            setup["draft"] = None
        process, described = await self._stack.enter_async_context(start_stock(setup))
        described |= {
            role: setup[role]["model_name"] for role in ("target", "draft") if setup[role]
        }
        self._pids["transformers"] = process.pid
        for name in self._plan.stock_modes:
            self._enter(name, Stock(process, name), described)


@asynccontextmanager
async def open_lineup(settings: Settings, plan: Plan) -> AsyncIterator[Lineup]:
    for name, mode in plan.fleet_modes.items():
        if settings.redis_url and not (mode.drafter and mode.lookup):
            raise FatalError(f"the mode {name} starts a fleet of its own, so give no Redis URL")
        if not (settings.redis_url or find_server()):
            raise FatalError("install redis-server: the embedded fallback would be timed instead")
    async with AsyncExitStack() as stack:
        lineup = Lineup(settings, plan, stack)
        await lineup.start()
        yield lineup


async def _redis_version(streams: Streams) -> str | None:
    try:
        server = await streams.redis.info("server")
    except ResponseError:
        return None  # an ACL may forbid INFO, and the fallback lacks it
    return str(server.get("valkey_version") or server.get("redis_version"))
