"""One request's life with one owner, from its entry or its earlier events to its last event."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import count

import structlog

from specfleet_common.errors import RequestError, first_line
from specfleet_common.protocol.entry import Submission
from specfleet_common.protocol.member import Fingerprint
from specfleet_common.protocol.request import Request
from specfleet_orchestrator import events
from specfleet_orchestrator.events import Event
from specfleet_orchestrator.interrupt import CancelledByUserError, Interrupt
from specfleet_orchestrator.prompt.admission import Admission, Prepared
from specfleet_orchestrator.queue.intake import Ticket
from specfleet_orchestrator.queue.leases import CONDEMNED, Leases
from specfleet_orchestrator.queue.result_log import NotOursError, ResultLog
from specfleet_orchestrator.queue.slots import Slots
from specfleet_orchestrator.queue.takeover import Checkpoints
from specfleet_orchestrator.rounds.context import RoundContext
from specfleet_orchestrator.rounds.runner import RoundRunner
from specfleet_orchestrator.state import RequestState
from specfleet_orchestrator.telemetry.observer import OrchestratorObserver
from specfleet_orchestrator.telemetry.request_trace import RequestTrace

log = structlog.get_logger()
_runs = count(1)


@dataclass(frozen=True)
class Services:
    """What every request of one orchestrator uses."""

    fleet: RoundContext
    admission: Admission
    leases: Leases
    observer: OrchestratorObserver


class Lifecycle:
    def __init__(self, shared: Services, slots: Slots, ticket: Ticket, results: ResultLog) -> None:
        self.ticket, self.results = ticket, results
        self.interrupt = Interrupt()
        self._fleet, self._admission = shared.fleet, shared.admission
        self._leases, self._observer, self._slots = shared.leases, shared.observer, slots
        self._checkpoints = Checkpoints()
        self._until_progress, self._is_on_trial = AsyncExitStack(), False
        results.on_failure = self.interrupt.set

    @property
    def has_begun(self) -> bool:
        return bool(self.results.events)

    async def run(self, submission: Submission) -> None:
        request, results = submission.request, self.results
        taken_over = self.ticket.strikes is not None
        with self._observer.request(
            self.ticket.key, results.id, request, submission.digest, taken_over=taken_over
        ) as watch:
            if taken_over:
                log.info("took over a request", events=len(results.events))
            try:
                last = await self._last_event(request, watch)
                await results.append(last)
            except NotOursError:
                log.info("dropped an entry that is a repeat, or no longer ours")
                return
            finally:
                results.close()
            watch.ended(last)
            log.info("request ended", outcome=last.get("finish_reason") or last["code"])

    async def _last_event(self, request: Request | RequestError, watch: RequestTrace) -> Event:
        if isinstance(request, RequestError):
            return events.error(request)
        try:
            self._check_past()
            async with self._until_progress:
                return events.done(
                    await self._generate(request, watch), self._admission.detokenizer
                )
        except RequestError as error:
            return events.error(error)
        except NotOursError:
            raise
        except Exception as error:
            log.exception("a request failed")
            return events.error(RequestError("internal", first_line(error)))

    def _check_past(self) -> None:
        if (self.ticket.strikes or 0) >= CONDEMNED:
            raise RequestError("internal", f"{CONDEMNED} orchestrators died while they ran it")
        if self.results.is_damaged:
            raise RequestError(
                "unavailable",
                "its orchestrator left, and the events to go on from were changed; "
                "send the request again under a new id",
            )

    async def _generate(self, request: Request, watch: RequestTrace) -> RequestState:
        async with AsyncExitStack() as held:
            state = await self._begin(request, watch, held)
            if state.finish_reason:
                return state
            fingerprint = Fingerprint.parse(self.results.events[0]["fingerprint"]).weights
            jumps = self._admission.jumps(state)
            watch.started(state)
            # We may have served this entry before Redis lost its tail, and the replies of that
            # time may come back too. Rounds count from 1 again, so the jobs need another name.
            key = f"{self.ticket.key}/{next(_runs)}"
            rounds = RoundRunner(self._fleet, key, state, jumps, fingerprint, watch)
            held.callback(rounds.close)
            while not state.finish_reason:
                try:
                    await rounds.run_one(self.interrupt)
                except CancelledByUserError:
                    state.finish_reason = "cancelled"
                await self._send(state, watch)
        return state

    async def _begin(
        self, request: Request, watch: RequestTrace, held: AsyncExitStack
    ) -> RequestState:
        # A bulk request waits first, so that its grammar delays no interactive one's.
        if self.ticket.lane.is_bulk:
            await self._wait_for_slot(held)
        with watch.step("prepare"):
            ready = await self._prepare(request)
        if not self.ticket.lane.is_bulk:
            await self._wait_for_slot(held)
        if not (isinstance(ready, RequestState) and ready.finish_reason):
            await self._wait_for_target()
        with suppress(CancelledByUserError):
            trial = self._leases.trial(self.ticket, self.interrupt)
            self._is_on_trial = await self._until_progress.enter_async_context(trial)
        return ready if isinstance(ready, RequestState) else await self._start(ready, watch)

    async def _prepare(self, request: Request) -> Prepared | RequestState:
        """Gives the state of a request that has begun. A cancel waits: `done` needs the prompt."""

        async def prepare() -> Prepared | RequestState:
            async with self._leases.trial(self.ticket):
                prepared = await asyncio.wrap_future(self._admission.prepare_in_background(request))
                if self.has_begun:
                    return await asyncio.to_thread(self._restore, prepared)
                return prepared

        task = asyncio.create_task(prepare())
        try:
            async with self.interrupt.allowed():
                return await asyncio.shield(task)
        except CancelledByUserError:
            return await task
        finally:
            task.cancel()

    def _restore(self, prepared: Prepared) -> RequestState:
        admission = self._admission
        state = admission.admit(prepared, self.ticket.key, admission.card.max_context)
        self._checkpoints.replay(state, self.results.events)
        return state

    async def _start(self, prepared: Prepared, watch: RequestTrace) -> RequestState:
        admission, fingerprint = self._admission, ""
        max_context = admission.card.max_context
        await self._wait_for_target()  # again, since it may have left while a suspect queued
        if target := self._fleet.router.longest_target():
            fingerprint = str(Fingerprint(target.fingerprint, target.numerics))
            max_context = min(max_context, target.max_context)
        state = admission.admit(prepared, self.ticket.key, max_context)
        if not target:
            state.finish_reason = "cancelled"
        start = events.start(state, admission.model_name, fingerprint, watch.trace_id)
        await self.results.append(self._checkpoints.add(start, state))
        return state

    async def _send(self, state: RequestState, watch: RequestTrace) -> None:
        if piece := state.take():
            event = events.tokens(piece, self._admission.detokenizer)
            await self.results.append(self._checkpoints.add(event, state))
            watch.sent()
            if self._is_on_trial:
                self._is_on_trial = False
                await self.results.flush()
                await self._until_progress.aclose()

    async def _wait_for_slot(self, held: AsyncExitStack) -> None:
        with suppress(CancelledByUserError):  # it still gets its `start`, and then ends
            async with self.interrupt.allowed():
                await held.enter_async_context(self._slots.take(at_once=self.has_begun))

    async def _wait_for_target(self) -> None:
        with suppress(CancelledByUserError):
            while self._fleet.router.longest_target() is None:
                async with self.interrupt.allowed():
                    await self._fleet.router.next_update()
