"""Tells the fleet and its clients that we are here, and finds who else is."""

import json
import time

import structlog

from specfleet_common.grammar.constraint import MAX_GRAMMAR_BYTES
from specfleet_common.protocol.entry import MAX_ENTRY_BYTES, MAX_NESTING
from specfleet_common.protocol.member import Member, check_fit
from specfleet_common.protocol.request import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings
from specfleet_orchestrator.lifecycle import Services

PROTOCOL = 1
_MAX_FLEET_TTL_S = 9.0
# Once Redis is back, every member that is alive has said so within this time.
_RECONNECT_S = 2.0

log = structlog.get_logger()


class Presence:
    """This orchestrator's heartbeat and public fleet record, and its list of the other members."""

    def __init__(self, name: str, settings: Settings, streams: Streams, services: Services) -> None:
        self._name = name
        self._settings = settings
        self._streams = streams
        self._admission = services.admission
        self._router = services.fleet.router
        self._monitor = services.observer.monitor
        self._registry = Registry(streams)
        self._members: dict[str, Member] = {}
        self._lost: set[str] = set()
        self._announced_at: float | None = None
        self._doubt_until = 0.0

    @property
    def is_in_doubt(self) -> bool:
        """Redis was away or lost its data, so another member's silence may be no death."""
        return self._has_been_away or time.monotonic() < self._doubt_until

    @property
    def has_peer(self) -> bool:
        others = self._members.keys() - self._lost - {self._name}
        return any(self._members[name].role == "orchestrator" for name in others)

    async def check_fit(self) -> None:
        check_fit(self._describe(0), await self._registry.members())

    async def find_workers(self) -> None:
        members = {member.name: member for member in await self._registry.members()}
        if self._announced_at is not None and self._name not in members:
            self._doubt_until = time.monotonic() + _RECONNECT_S
        self._members = self._members | members if self.is_in_doubt else members
        self._router.update(list(self._members.values()), self._lost)

    async def find_lost(self) -> bool:
        """Drops the members that have lost their lifelines. Returns whether there are new ones."""
        before = self._lost
        self._lost = await self._registry.lost(self._name)
        if self._lost != before:
            for name in self._lost - before:
                log.info("a member has lost its connection", member=name)
            # Redis forgets that a member was lost when its record expires.
            self._members = {name: m for name, m in self._members.items() if name not in before}
            await self.find_workers()
        return bool(self._lost - before)

    async def announce(self, load: int, *, takes_requests: bool) -> None:
        await self._registry.announce(self._describe(load), self._settings.member_ttl_s)
        if self._has_been_away:
            self._doubt_until = time.monotonic() + _RECONNECT_S
        self._announced_at = time.monotonic()
        if takes_requests or not self.has_peer:
            await self._publish_fleet(takes_requests)

    async def leave(self) -> None:
        await self._registry.leave(self._name)
        if all(member.role != "orchestrator" for member in await self._registry.members()):
            await self._streams.redis.delete(self._streams.keys.fleet)

    @property
    def _has_been_away(self) -> bool:
        patience_s = min(self._settings.orchestrator.lease_s, self._settings.member_ttl_s)
        since = self._announced_at
        return since is not None and time.monotonic() - since > 0.6 * patience_s

    async def _publish_fleet(self, takes_requests: bool) -> None:
        redis, keys = self._streams.redis, self._streams.keys
        target = self._router.longest_target()
        max_context = self._admission.card.max_context
        fleet = {
            "protocol": PROTOCOL,
            "ready": takes_requests and target is not None,
            "model": self._admission.model_name,
            "max_context": min(max_context, target.max_context) if target else max_context,
            "backlog": await redis.xlen(keys.requests),
            "batch_backlog": await redis.xlen(keys.batch),
            "limits": {
                "backlog": self._settings.orchestrator.max_backlog,
                "entry_bytes": MAX_ENTRY_BYTES,
                "nesting": MAX_NESTING,
                "grammar_bytes": MAX_GRAMMAR_BYTES,
                "stop_strings": MAX_STOP_STRINGS,
                "stop_length": MAX_STOP_LENGTH,
            },
        }
        ttl_s = min(self._settings.member_ttl_s, _MAX_FLEET_TTL_S)
        await self._streams.write(("SET", keys.fleet, json.dumps(fleet), "PX", round(1000 * ttl_s)))

    def _describe(self, load: int) -> Member:
        model = self._admission.card.identity
        return Member(
            name=self._name,
            role="orchestrator",
            model=model,
            load=load,
            knows_tenants=True,
            knows_prediction=True,
            knows_store=True,
            knows_origins=True,
            metrics_url=self._monitor.url,
        )
