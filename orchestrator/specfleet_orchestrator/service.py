"""The orchestrator's process: the loops that feed its requests, and its orderly end."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from opentelemetry.trace import Tracer
from redis.exceptions import RedisError

from specfleet_common.model.card import ModelCard
from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.protocol.member import new_name
from specfleet_common.redis.lifeline.holder import BEAT_S, lifeline
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings
from specfleet_orchestrator.active_requests import ActiveRequest, ActiveRequests
from specfleet_orchestrator.lifecycle import Services
from specfleet_orchestrator.memory.answers import Memory
from specfleet_orchestrator.presence import Presence
from specfleet_orchestrator.prompt.admission import Admission
from specfleet_orchestrator.queue.held_scores import HeldScores
from specfleet_orchestrator.queue.intake import MAX_TAKEN, Intake
from specfleet_orchestrator.queue.leases import Lease, Leases
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.routing.exchange import Exchange
from specfleet_orchestrator.routing.router import Router
from specfleet_orchestrator.telemetry.observer import OrchestratorObserver

_MAX_TICK_S = 0.5
_POLL_S = 0.05
_HAND_OVER_S = 3.0

log = structlog.get_logger()


class Orchestrator:
    """The orchestrator's process. Start at `_serve`, which runs every loop."""

    def __init__(
        self, settings: Settings, card: ModelCard, streams: Streams, tracer: Tracer
    ) -> None:
        self.name = new_name("orchestrator")
        self._settings = settings
        self._streams = streams
        self._admission = admission = Admission(card, settings)
        self._leases = Leases(streams, self.name, settings.orchestrator.lease_s)
        self._fleet = FleetView(
            Router(card.identity), Exchange(streams, self.name), settings.orchestrator
        )
        self.observer = OrchestratorObserver(
            self.name, admission.model_name, settings, streams, tracer
        )
        self._memory = Memory(settings.orchestrator, streams)
        services = Services(
            self._fleet, admission, self._leases, HeldScores(), self._memory, self.observer
        )
        self._presence = Presence(self.name, settings, streams, services)
        self._active = ActiveRequests(settings, streams, services)
        self._tick_s = min(
            _MAX_TICK_S, settings.orchestrator.lease_s / 6, settings.member_ttl_s / 6
        )
        self._takes_requests = True
        self._has_lost_a_member = asyncio.Event()

    async def serve(self) -> None:
        """Runs until it is cancelled, and then drains. A second cancel ends the drain."""
        async with self.observer.running(), lifeline(self._streams, self.name):
            await self._serve()

    async def _serve(self) -> None:
        await with_retries(self._presence.check_fit)
        await with_retries(self._streams.warn_of_eviction)
        for lane in Lane:
            await with_retries(partial(self._streams.create_group, self._streams.keys.lane(lane)))
        log.info("ready", name=self.name, model=self._admission.model_name)
        exchange, lease_s = self._fleet.exchange, self._settings.orchestrator.lease_s
        taking = _start(*map(self._take_forever, Lane), self._take_over_forever())
        serving = _start(
            _every(self._tick_s, self._tick),
            _every(BEAT_S, self._find_lost),
            _every(lease_s / 6, self._renew),
            self._active.cancels.follow_forever(),
            self._memory.sweep_forever(),
            exchange.send_forever(),
            exchange.receive_forever(),
        )
        try:
            ended, _ = await asyncio.wait(taking + serving, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()  # Redis refused something, such as a key's type or by an ACL
        except asyncio.CancelledError:
            self._takes_requests = False
            await _stop(taking)
            await self._drain()
            raise
        finally:
            await _stop(taking + serving)
            with suppress(TimeoutError, RedisError):
                async with asyncio.timeout(_HAND_OVER_S):
                    await self._hand_over(list(self._active))
                    await exchange.flush()
                    await self._presence.leave()

    async def _take_forever(self, lane: Lane) -> None:
        async with Intake.open(self._streams, self.name) as intake:
            while True:
                while not self._active.has_room(lane):
                    await asyncio.sleep(_POLL_S)
                if entries := await intake.read(lane):
                    leases = [(Lease(EntryKey(lane, entry.id)), entry) for entry in entries]
                    await self._active.take(leases, intake, self._find_workers)

    async def _take_over_forever(self) -> None:
        async with Intake.open(self._streams, self.name) as intake:
            while True:
                self._has_lost_a_member.clear()
                for lane in Lane:
                    while await self._take_over(intake, lane) == MAX_TAKEN:
                        pass
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._tick_s):
                        await self._has_lost_a_member.wait()

    async def _take_over(self, intake: Intake, lane: Lane) -> int:
        def claim() -> Awaitable[list[Lease]]:
            held = self._active.entry_ids(lane)
            return self._leases.take_over(lane, held, expired=not self._presence.is_in_doubt)

        if leases := await with_retries(claim):
            entries = [(one, entry) for one in leases if (entry := await intake.fetch(one.key))]
            await self._active.take(entries, intake, self._find_workers)
        return len(leases)

    async def _find_workers(self) -> None:
        await with_retries(self._presence.find_workers)

    async def _find_lost(self) -> None:
        if await self._presence.find_lost():
            self._has_lost_a_member.set()

    async def _tick(self) -> None:
        await self._presence.find_workers()
        await self._presence.announce(len(self._active), takes_requests=self._takes_requests)
        await self._active.cancels.trim()

    async def _renew(self) -> None:
        for lane in Lane:
            for key in await self._leases.renew(lane, self._active.entry_ids(lane)):
                self._active.drop_if_waiting(key)

    async def _drain(self) -> None:
        """Finishes running requests for as long as no other orchestrator could go on with them."""
        deadline = time.monotonic() + self._settings.drain_s
        with suppress(TimeoutError, RedisError):
            async with asyncio.timeout(_HAND_OVER_S):
                await self._hand_over([one for one in self._active if not one.lifecycle.has_begun])
        if self._active:
            log.info("stopping", running=len(self._active))
        while (
            self._active
            and time.monotonic() < deadline
            and self._fleet.router.longest_target()
            and not self._presence.has_peer
        ):
            await asyncio.sleep(_POLL_S)

    async def _hand_over(self, leaving: list[ActiveRequest]) -> None:
        """Frees requests for another owner, who generates again what they had not written."""
        await _stop([active.task for active in leaving])
        for lane in Lane:
            await self._leases.hand_over(lane, self._active.entry_ids(lane))


def _start(*loops: Coroutine[Any, Any, None]) -> list[asyncio.Task[None]]:
    return [asyncio.create_task(loop) for loop in loops]


async def _stop(tasks: list[asyncio.Task[None]]) -> None:
    """Cancels tasks until they end. One may not be enough, since clean-up may wait for Redis."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=_MAX_TICK_S)


async def _every(period_s: float, step: Callable[[], Awaitable[None]]) -> None:
    while True:
        await with_retries(step)
        await asyncio.sleep(period_s)
