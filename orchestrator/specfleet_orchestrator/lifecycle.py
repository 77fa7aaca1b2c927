"""One request's life with one owner, from its entry or its earlier events to its last event."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import structlog

from specfleet_common.errors import RequestError, first_line
from specfleet_common.protocol.entry import Submission
from specfleet_common.protocol.events import ErrorEvent, LastEvent, StartEvent
from specfleet_common.protocol.keys import Lane
from specfleet_common.protocol.member import Fingerprint
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.events import done_event, tokens_event
from specfleet_orchestrator.interrupt import CancelledByUserError, Interrupt
from specfleet_orchestrator.prompt.admission import Admission, Prepared
from specfleet_orchestrator.queue.leases import MAX_OWNER_DEATHS, Lease, Leases
from specfleet_orchestrator.queue.result_log import NotOursError, ResultLog
from specfleet_orchestrator.queue.slots import Slots
from specfleet_orchestrator.queue.takeover import Checkpoints, cannot_go_on
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.rounds.runner import RoundRunner
from specfleet_orchestrator.routing.route import Run
from specfleet_orchestrator.state import RequestState
from specfleet_orchestrator.telemetry.observer import OrchestratorObserver
from specfleet_orchestrator.telemetry.request_trace import RequestTrace, outcome_of

log = structlog.get_logger()


@dataclass(frozen=True)
class Services:
    """What every request of one orchestrator uses."""

    fleet: FleetView
    admission: Admission
    leases: Leases
    observer: OrchestratorObserver


class Lifecycle:
    """Takes one request from its entry, or from an earlier owner's events, to its last event."""

    def __init__(self, services: Services, slots: Slots, lease: Lease, results: ResultLog) -> None:
        self.lease = lease
        self.results = results
        self.interrupt = Interrupt()
        self._services = services
        self._slots = slots
        self._checkpoints = Checkpoints()
        self._quarantine = AsyncExitStack()  # which the next token ends
        self._is_quarantined = False
        results.on_failure = self.interrupt.set

    @property
    def has_begun(self) -> bool:
        return bool(self.results.events)

    async def run(self, submission: Submission) -> None:
        results = self.results
        with self._services.observer.request(self.lease, results.id, submission) as trace:
            if self.lease.is_takeover:
                log.info("took over a request", events=len(results.events))
            try:
                last = await self._last_event(submission.request, trace)
                await results.append(last)
            except NotOursError:
                log.info("dropped an entry that is a repeat, or no longer ours")
                return
            finally:
                results.close()
            trace.ended(last)
            log.info("request ended", outcome=outcome_of(last))

    async def _last_event(self, request: Request | RequestError, trace: RequestTrace) -> LastEvent:
        if isinstance(request, RequestError):
            return ErrorEvent.of(request)
        try:
            self._check_past()
            async with self._quarantine:
                state = await self._generate(request, trace)
                return done_event(state, self._services.admission.detokenizer)
        except RequestError as error:
            return ErrorEvent.of(error)
        except NotOursError:
            raise
        except Exception as error:
            log.exception("a request failed")
            return ErrorEvent.of(RequestError("internal", first_line(error)))

    def _check_past(self) -> None:
        if self.lease.deaths >= MAX_OWNER_DEATHS:
            cause = f"{MAX_OWNER_DEATHS} orchestrators died while they ran it"
            raise RequestError("internal", cause)
        if self.results.is_damaged:
            raise cannot_go_on("the events to go on from were changed")

    async def _generate(self, request: Request, trace: RequestTrace) -> RequestState:
        async with AsyncExitStack() as stack:
            state = await self._begin(request, trace, stack)
            if state.finish_reason:
                return state
            trace.started(state)
            weights = Fingerprint.parse(self.results.events[0]["fingerprint"]).weights
            run = Run(self.lease.key, state, weights, trace.traceparent)
            rounds = RoundRunner(self._services.fleet, self._services.admission, run, trace)
            stack.callback(rounds.close)
            while not state.finish_reason:
                try:
                    await rounds.run_one(self.interrupt)
                except CancelledByUserError:
                    state.finish_reason = "cancelled"
                await self._send(state, trace)
        return state

    async def _begin(
        self, request: Request, trace: RequestTrace, stack: AsyncExitStack
    ) -> RequestState:
        # A bulk request waits first, so that its grammar delays no interactive one's.
        if is_bulk := self.lease.key.lane is Lane.BULK:
            await self._wait_for_slot(stack)
        with trace.step("prepare"):
            ready = await self._prepare(request)
        if not is_bulk:
            await self._wait_for_slot(stack)
        if not (isinstance(ready, RequestState) and ready.finish_reason):
            await self._wait_for_target()
        with suppress(CancelledByUserError):
            step = self._services.leases.risky_step(self.lease, self.interrupt)
            self._is_quarantined = await self._quarantine.enter_async_context(step)
        return ready if isinstance(ready, RequestState) else await self._start(ready, trace)

    async def _prepare(self, request: Request) -> Prepared | RequestState:
        """Prepares the request, and restores its state if it has begun.

        A cancel waits for this, since `done` needs the prompt.
        """

        async def prepare() -> Prepared | RequestState:
            async with self._services.leases.risky_step(self.lease):
                prepared = await asyncio.wrap_future(
                    self._services.admission.prepare_in_background(request)
                )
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
        admission = self._services.admission
        state = admission.admit(prepared, str(self.lease.key), admission.card.max_context)
        self._checkpoints.replay(state, self.results.history())
        return state

    async def _start(self, prepared: Prepared, trace: RequestTrace) -> RequestState:
        admission = self._services.admission
        await self._wait_for_target()  # again, since it may have left during a quarantine
        target = self._services.fleet.router.longest_target()
        max_context = min(admission.card.max_context, (target or admission.card).max_context)
        state = admission.admit(prepared, str(self.lease.key), max_context)
        if not target:
            state.finish_reason = "cancelled"
        start = StartEvent(
            seed=state.sampling.seed,
            prompt_tokens=state.num_prompt_tokens,
            trace_id=trace.trace_id,
            model=admission.model_name,
            fingerprint=str(Fingerprint(target.fingerprint, target.numerics)) if target else "",
            checkpoint=self._checkpoints.record(state),
        )
        await self.results.append(start)
        return state

    async def _send(self, state: RequestState, trace: RequestTrace) -> None:
        if delta := state.take():
            checkpoint = self._checkpoints.record(state)
            detokenizer = self._services.admission.detokenizer
            await self.results.append(tokens_event(delta, detokenizer, checkpoint))
            trace.sent()
            if self._is_quarantined:
                self._is_quarantined = False
                await self.results.flush()
                await self._quarantine.aclose()

    async def _wait_for_slot(self, stack: AsyncExitStack) -> None:
        with suppress(CancelledByUserError):  # it still gets its `start`, and then ends
            async with self.interrupt.allowed():
                await stack.enter_async_context(self._slots.take(at_once=self.has_begun))

    async def _wait_for_target(self) -> None:
        with suppress(CancelledByUserError):
            while self._services.fleet.router.longest_target() is None:
                async with self.interrupt.allowed():
                    await self._services.fleet.router.next_update()
