"""The orchestrator's process: the loops that feed its requests, and its orderly end."""

import asyncio
import json
from contextlib import suppress

import structlog
from opentelemetry.trace import Tracer
from redis.exceptions import RedisError

from common.entry import MAX_ENTRY_BYTES, MAX_NESTING, read_entry
from common.errors import RequestError
from common.grammar.constraint import MAX_GRAMMAR_BYTES
from common.model_card import ModelCard
from common.registry import Member, Registry, check_fit, new_name
from common.request import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from common.settings import Settings
from common.streams import Entry, Streams, persist
from orchestrator.admission import Admission
from orchestrator.cancels import Cancels
from orchestrator.exchange import Exchange
from orchestrator.fleet import Fleet
from orchestrator.intake import Intake
from orchestrator.interrupt import CancelledByUserError
from orchestrator.lifecycle import Lifecycle
from orchestrator.result_log import NotOursError, ResultLog
from orchestrator.routing import Router

PROTOCOL = 1
# Entries beyond this many wait in Redis, which bounds our memory.
MAX_WAITING = 1024
_TICK_S = 0.5
_SHUTDOWN_S = 3.0

log = structlog.get_logger()


class Orchestrator:
    def __init__(
        self, settings: Settings, card: ModelCard, streams: Streams, tracer: Tracer
    ) -> None:
        self.name = new_name("orchestrator")
        self._settings, self._streams = settings, streams
        self._admission = Admission(card, settings)
        self._registry = Registry(streams)
        self._intake = Intake(streams, self.name)
        self._cancels = Cancels(streams, self._cancel)
        self._fleet = Fleet(
            Router(card.identity), Exchange(streams, self.name), tracer, settings.orchestrator
        )
        self._slots = asyncio.Semaphore(settings.orchestrator.max_running)
        self._held: dict[str, tuple[Lifecycle, asyncio.Task[None]]] = {}  # by entry id

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        check_fit(self._describe(), await self._registry.members())
        await self._streams.warn_of_eviction()
        await self._streams.create_group(self._streams.keys.requests)
        log.info("ready", name=self.name, model=self._admission.model_name)
        try:
            async with asyncio.TaskGroup() as loops:
                loops.create_task(self._take_forever())
                loops.create_task(self._tick_forever())
                loops.create_task(self._cancels.follow_forever())
                loops.create_task(self._fleet.exchange.send_forever())
                loops.create_task(self._fleet.exchange.receive_forever())
        except* RedisError as refusals:  # such as a key of the wrong type, or an ACL
            raise refusals.exceptions[0] from None
        finally:
            with suppress(TimeoutError, RedisError):
                async with asyncio.timeout(_SHUTDOWN_S):
                    await self._shut_down()

    async def _take_forever(self) -> None:
        while True:
            while len(self._held) >= self._settings.orchestrator.max_running + MAX_WAITING:
                await asyncio.sleep(_TICK_S / 10)
            if entries := await self._intake.read():
                # A request sees every cancel and worker that came before it.
                await asyncio.gather(self._cancels.catch_up(), persist(self._find_workers))
                for entry in entries:
                    await self._take(entry)

    async def _take(self, entry: Entry) -> None:
        if entry.id in self._held:
            return
        submission = read_entry(entry.fields)
        ttl_s = self._settings.result_ttl_s
        results = ResultLog(self._streams, self.name, entry.id, submission, ttl_s)
        try:
            await results.claim()
        except NotOursError:
            return
        lifecycle = Lifecycle(self._fleet, self._admission, self._slots, entry.id, results)
        if self._cancels.covers(results.id, entry.id):
            lifecycle.interrupt.set(CancelledByUserError())
        task = asyncio.create_task(lifecycle.run(submission.request))
        self._held[entry.id] = lifecycle, task
        task.add_done_callback(lambda _: self._held.pop(entry.id))

    def _cancel(self, request_id: str) -> None:
        for lifecycle, _ in self._held.values():
            if lifecycle.results.id == request_id and self._cancels.covers(
                request_id, lifecycle.entry_id
            ):
                lifecycle.interrupt.set(CancelledByUserError())

    async def _tick_forever(self) -> None:
        while True:
            await persist(self._tick)
            await asyncio.sleep(_TICK_S)

    async def _tick(self) -> None:
        await self._find_workers()
        await self._registry.announce(self._describe(), self._settings.member_ttl_s)
        await self._publish_fleet()
        await self._cancels.trim()

    async def _find_workers(self) -> None:
        self._fleet.router.update(await self._registry.members())

    async def _publish_fleet(self) -> None:
        redis, keys = self._streams.redis, self._streams.keys
        target, max_context = self._fleet.router.longest_target(), self._admission.card.max_context
        fleet = {
            "protocol": PROTOCOL,
            "ready": target is not None,
            "model": self._admission.model_name,
            "max_context": min(max_context, target.max_context) if target else max_context,
            "backlog": await redis.xlen(keys.requests),
            "limits": {
                "entry_bytes": MAX_ENTRY_BYTES,
                "nesting": MAX_NESTING,
                "grammar_bytes": MAX_GRAMMAR_BYTES,
                "stop_strings": MAX_STOP_STRINGS,
                "stop_length": MAX_STOP_LENGTH,
            },
        }
        await redis.set(keys.fleet, json.dumps(fleet), px=round(1000 * self._settings.member_ttl_s))

    def _describe(self) -> Member:
        model = self._admission.card.identity
        return Member(name=self.name, role="orchestrator", model=model, load=len(self._held))

    async def _shut_down(self) -> None:
        """Every request that we took gets its last event, so that no reader waits for ever."""
        await self._registry.leave(self.name)
        async for entries in self._intake.pending():
            for entry in entries:
                await self._take(entry)
        for lifecycle, _ in self._held.values():
            stopped = "the orchestrator stopped; send the request again under a new id"
            lifecycle.interrupt.set(RequestError("unavailable", stopped))
        await asyncio.gather(*(task for _, task in self._held.values()), return_exceptions=True)
        await self._fleet.exchange.flush()
        await self._intake.leave()
        if all(member.role != "orchestrator" for member in await self._registry.members()):
            await self._streams.redis.delete(self._streams.keys.fleet)
