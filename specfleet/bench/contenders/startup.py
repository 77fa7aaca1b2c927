"""Starts, or connects to, every contender of a plan."""

import socket
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any

from redis.exceptions import ResponseError

from specfleet.bench.contenders import transformers
from specfleet.bench.contenders.base import Contender
from specfleet.bench.contenders.fleet import FleetContender
from specfleet.bench.contenders.peer import local_port, open_peer
from specfleet.bench.machine import listener_of, resident_bytes
from specfleet.bench.plan import FleetMode, RunPlan
from specfleet.bench.record import Record
from specfleet.client.session import Session
from specfleet.local.drafter_choice import NothingToRunError, choose_model
from specfleet.local.launcher import LocalFleet, local_fleet
from specfleet.local.private_redis import find_server
from specfleet_common.errors import FatalError
from specfleet_common.model.drafters import AUTO, NONE
from specfleet_common.model.gguf.names import is_gguf
from specfleet_common.protocol.member import Member, is_ready
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings, WorkerSettings

_PATIENCE_S = 10
_MEMBER_FIELDS = {
    *("role", "device", "gpu", "dtype", "kernel", "tuning"),
    *("fingerprint", "max_context", "kv_tokens"),
}


class Contenders:
    """A run's contenders. It writes their settings and memory into the run's record.

    `stack` closes whatever it opens.
    """

    def __init__(
        self, settings: Settings, plan: RunPlan, record: Record, stack: AsyncExitStack
    ) -> None:
        self.by_name: dict[str, Contender] = {}
        self._settings = settings
        self._plan = plan
        self._record = record
        self._stack = stack
        self._pids: dict[str, int | None] = {}
        self._local_fleets: list[LocalFleet] = []
        self._members: list[tuple[Registry, list[Member]]] = []

    async def start(self) -> None:
        if self._plan.transformers_modes:
            self._transformers_models()  # to refuse them before anything has loaded
        _check_redis(self._settings.redis_url, self._plan)
        # Peers first: a wrong URL shows at once, and not after the models have loaded.
        for name, spec in self._plan.peers.items():
            peer = await self._stack.enter_async_context(open_peer(name, spec))
            self._add(name, peer, peer.settings)
            self._pids[name] = listener_of(local_port(spec.url))
        fleets: dict[tuple[bool, bool], tuple[Session, dict[str, Any]]] = {}
        for name, mode in self._plan.fleet_modes.items():
            if (variant := (mode.drafter, mode.lookup)) not in fleets:
                fleets[variant] = await self._open_fleet(mode, "" if all(variant) else f" ({name})")
            session, described = fleets[variant]
            self._add(name, FleetContender(session, mode.fields), described)
        if self._plan.transformers_modes:
            await self._open_transformers()

    async def watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Does `work`, unless a private fleet breaks down."""
        for fleet in self._local_fleets:
            work = fleet.watch(work)
        await work

    def note_peak_memory(self) -> None:
        peaks = self._record.peak_memory_bytes
        for name, pid in self._pids.items():
            if pid:
                peaks[name] = max(resident_bytes(pid), peaks.get(name, 0))

    async def note_departures(self) -> None:
        """Notes the members that have left. A fleet goes on without its drafter, only slower."""
        for registry, members in self._members:
            present = {member.name for member in await registry.members()}
            gone = [member.name for member in members if member.name not in present]
            self._record.notes += [f"{name} left during the run" for name in gone]

    def _add(self, name: str, contender: Contender, described: dict[str, Any]) -> None:
        self.by_name[name] = contender
        self._record.contenders[name].settings = described

    async def _open_fleet(self, mode: FleetMode, suffix: str) -> tuple[Session, dict[str, Any]]:
        settings = self._settings
        described = {}
        if not settings.redis_url:
            settings = await self._start_fleet(mode)
            described = settings.model_dump(
                mode="json", include={"orchestrator", "draft", "target"}
            )
        streams = await self._stack.enter_async_context(connect(settings))
        described["redis_version"] = await _redis_version(streams)
        if not described["redis_version"]:
            self._record.notes.append(
                "Redis would not give its version: it may be the slow fallback"
            )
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
        self._record.notes += [line for one in members for line in one.tuning.warnings(one.name)]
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
        if not mode.drafter:  # nor a head
            draft = settings.draft.model_copy(update={"model_name": NONE})
            settings = settings.model_copy(update={"draft": draft})
        starting = local_fleet(settings, num_drafts=self._plan.num_drafts if mode.drafter else 0)
        self._local_fleets.append(await self._stack.enter_async_context(starting))
        return self._local_fleets[-1].settings

    def _transformers_models(self) -> dict[str, WorkerSettings]:
        """Gives the models by role: those that the settings name, or else a running fleet's."""
        models: dict[str, WorkerSettings] = {"target": self._settings.target}
        if "transformers-assisted" in self._plan.transformers_modes:
            models["draft"] = self._settings.draft
        served = {m.role: m.model.name for _, members in self._members for m in members}
        for role, name in served.items():
            if role in models and (
                "model_name" not in models[role].model_fields_set or models[role].model_name == AUTO
            ):
                models[role] = models[role].model_copy(update={"model_name": name})
        if self._settings.target.lora:
            raise FatalError("transformers would run without the adapter; leave its modes out")
        for model in models.values():
            if is_gguf(model.model_name):
                raise FatalError(
                    f"transformers cannot run the GGUF model {model.model_name} as it is; "
                    "leave its modes out, and compare with a llama.cpp server as --peer"
                )
        return models

    async def _open_transformers(self) -> None:
        models = self._transformers_models()
        if "draft" in models:
            models["draft"] = _with_assistant(self._settings.model_copy(update=models))
        setup = transformers.Setup.model_validate(
            {"dtype": self._plan.transformers_dtype, **models}
        )
        process, described = await self._stack.enter_async_context(transformers.start(setup))
        described |= {role: model.model_name for role, model in models.items()}
        self._pids["transformers"] = process.pid
        for name in self._plan.transformers_modes:
            self._add(name, transformers.TransformersContender(process, name), described)


def _with_assistant(settings: Settings) -> WorkerSettings:
    """Gives the drafter's settings with the name of a model, in the place of `auto`."""
    try:
        return settings.draft.model_copy(update={"model_name": choose_model(settings, None).name})
    except NothingToRunError as cause:
        raise FatalError(f"transformers-assisted needs a small model, and {cause}") from None


def _check_redis(redis_url: str | None, plan: RunPlan) -> None:
    for name, mode in plan.fleet_modes.items():
        if redis_url and not (mode.drafter and mode.lookup):
            raise FatalError(f"the mode {name} starts a fleet of its own, so give no Redis URL")
        if not (redis_url or find_server()):
            raise FatalError("install redis-server: the embedded fallback would be timed instead")


async def _redis_version(streams: Streams) -> str | None:
    try:
        server = await streams.redis.info("server")
    except ResponseError:
        return None  # an ACL may forbid INFO, and the fallback lacks it
    return str(server.get("valkey_version") or server.get("redis_version"))
