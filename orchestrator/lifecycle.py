"""One request's life, from its entry to its last event."""

import asyncio
from contextlib import AsyncExitStack

import structlog
from opentelemetry.trace import Span, SpanKind, StatusCode

from common.errors import RequestError, first_line
from common.request import Request
from common.telemetry import context_of, trace_id_of
from orchestrator import events
from orchestrator.admission import Admission
from orchestrator.events import Event
from orchestrator.fleet import Fleet
from orchestrator.interrupt import CancelledByUserError, Interrupt
from orchestrator.result_log import NotOursError, ResultLog
from orchestrator.rounds import Rounds
from orchestrator.state import RequestState

log = structlog.get_logger()


class Lifecycle:
    def __init__(
        self,
        fleet: Fleet,
        admission: Admission,
        slots: asyncio.Semaphore,
        entry_id: str,
        results: ResultLog,
    ) -> None:
        self.entry_id, self.results = entry_id, results
        self.interrupt = Interrupt()
        self._fleet, self._admission, self._slots = fleet, admission, slots

    async def run(self, request: Request | RequestError) -> None:
        parent = context_of(request.traceparent if isinstance(request, Request) else None)
        attributes = {"specfleet.request": self.results.id}
        with (
            self._fleet.tracer.start_span("request", parent, SpanKind.SERVER, attributes) as span,
            structlog.contextvars.bound_contextvars(id=self.results.id, trace=trace_id_of(span)),
        ):
            try:
                last = await self._last_event(request, span)
                await self.results.append(last)
            except NotOursError:
                log.info("dropped an entry that is a repeat, or no longer ours")
                return
            if last["type"] == "error":
                span.set_status(StatusCode.ERROR, last["code"])
            log.info("request ended", outcome=last.get("finish_reason") or last["code"])

    async def _last_event(self, request: Request | RequestError, span: Span) -> Event:
        if isinstance(request, RequestError):
            return events.error(request)
        try:
            return events.done(await self._generate(request, span), self._admission.spelling)
        except RequestError as error:
            return events.error(error)
        except NotOursError:
            raise
        except Exception as error:
            log.exception("a request failed")
            return events.error(RequestError("internal", first_line(error)))

    async def _generate(self, request: Request, span: Span) -> RequestState:
        admission = self._admission
        prepared = await asyncio.wrap_future(admission.prepare_in_background(request))
        async with AsyncExitStack() as held:
            fingerprint, max_context = await self._wait_for_turn(held)
            state = admission.admit(prepared, self.entry_id, max_context)
            start = events.start(state, admission.model_name, fingerprint, trace_id_of(span))
            await self.results.append(start)
            rounds = Rounds(
                self._fleet, self.entry_id, state, admission.jumps(state), fingerprint, span
            )
            held.callback(rounds.close)
            while not state.finish_reason:
                try:
                    await rounds.run_one(self.interrupt)
                except CancelledByUserError:
                    state.finish_reason = "cancelled"
                piece = state.take()
                if piece.text or piece.tokens:
                    await self.results.append(events.tokens(piece, admission.spelling))
        return state

    async def _wait_for_turn(self, held: AsyncExitStack) -> tuple[str, int]:
        """Waits for a slot and a target. Returns the fingerprint and the context to serve with."""
        router, max_context = self._fleet.router, self._admission.card.max_context
        try:
            async with self.interrupt.allowed():
                await held.enter_async_context(self._slots)
                while router.longest_target() is None:
                    await router.next_update()
        except CancelledByUserError:
            pass  # it still gets its `start`, and the first round then ends it
        if target := router.longest_target():
            return target.fingerprint, min(max_context, target.max_context)
        return "", max_context
