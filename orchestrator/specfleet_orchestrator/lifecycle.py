"""One request's life with one owner, from its entry or its earlier events to its last event."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import structlog

from specfleet_common.errors import RequestError, first_line
from specfleet_common.protocol.entry import Submission
from specfleet_common.protocol.events import ErrorEvent, LastEvent, StartEvent
from specfleet_common.protocol.keys import Lane
from specfleet_common.protocol.request import Request
from specfleet_common.redis.streams import entry_time
from specfleet_orchestrator.events import done_event, tokens_event
from specfleet_orchestrator.interrupt import CancelledByUserError, Interrupt
from specfleet_orchestrator.memory.answers import Memory
from specfleet_orchestrator.memory.recall import Recall
from specfleet_orchestrator.prompt.admission import Admission, Prepared
from specfleet_orchestrator.prompt.preparer import Prompt
from specfleet_orchestrator.queue.held_scores import HeldScores
from specfleet_orchestrator.queue.leases import MAX_OWNER_DEATHS, Lease, Leases
from specfleet_orchestrator.queue.result_log import NotOursError, ResultLog
from specfleet_orchestrator.queue.slots import SlotClaim
from specfleet_orchestrator.queue.takeover import Checkpoints, cannot_go_on
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.rounds.runner import RoundRunner
from specfleet_orchestrator.routing.route import Run
from specfleet_orchestrator.state import RequestState
from specfleet_orchestrator.telemetry.observer import OrchestratorObserver
from specfleet_orchestrator.telemetry.request_trace import RequestTrace, outcome_of

# Joining this many log-probabilities takes about a millisecond.
_FEW_SCORES = 10_000

log = structlog.get_logger()

T = TypeVar("T")


@dataclass(frozen=True)
class Services:
    """What every request of one orchestrator uses."""

    fleet: FleetView
    admission: Admission
    leases: Leases
    scores: HeldScores
    memory: Memory
    observer: OrchestratorObserver


class Lifecycle:
    """Takes one request from its entry, or from an earlier owner's events, to its last event."""

    def __init__(
        self, services: Services, slot: SlotClaim, lease: Lease, results: ResultLog
    ) -> None:
        self.lease = lease
        self.results = results
        self.interrupt = Interrupt()
        self._services = services
        self._slot = slot
        self._checkpoints = Checkpoints()
        self._quarantine = AsyncExitStack()  # which the next token ends
        self._is_quarantined = False
        self._answered: RequestState | None = None  # once it has run to its end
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
                last = await self._last_event(submission, trace)
                await results.append(last)
            except NotOursError:
                log.info("dropped an entry that is a repeat, or no longer ours")
                return
            finally:
                results.close()
            if state := self._answered:
                self._services.memory.remember(
                    state.request,
                    state.tokens,
                    state.num_prompt_tokens,
                    results.id,
                    results.expires_at_ms,
                )
            trace.ended(last)
            log.info("request ended", outcome=outcome_of(last))

    async def _last_event(self, submission: Submission, trace: RequestTrace) -> LastEvent:
        if isinstance(submission.request, RequestError):
            return ErrorEvent.of(submission.request)
        try:
            self._check_past()
            async with self._quarantine:
                state = await self._generate(submission, trace)
                if state.finish_reason != "cancelled":  # a delete begins with a cancel
                    self._answered = state
                finish = partial(done_event, state, self.results.events)
                is_slow = state.num_logprobs > _FEW_SCORES
                return await asyncio.to_thread(finish) if is_slow else finish()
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

    async def _generate(self, submission: Submission, trace: RequestTrace) -> RequestState:
        assert isinstance(submission.request, Request)
        recall = self._services.memory.recall(submission.request)  # it opens during admission
        async with AsyncExitStack() as stack:
            state = await self._begin(submission, trace, stack)
            if state.finish_reason:
                return state
            trace.started(state)
            fingerprint = self.results.events[0]["fingerprint"]
            run = Run(self.lease.key, state, fingerprint, trace.traceparent)
            rounds = RoundRunner(self._services.fleet, self._services.admission, run, trace)
            stack.callback(rounds.close)
            hold = stack.enter_context(self._services.scores.account(state.request.tenant))
            while not state.finish_reason:
                hold(self.results.num_score_bytes)
                run.hinters[:] = _hinters(recall, state)
                try:
                    await rounds.run_one(self.interrupt)
                except CancelledByUserError:
                    state.finish_reason = "cancelled"
                await self._send(state, trace)
        return state

    async def _begin(
        self, submission: Submission, trace: RequestTrace, stack: AsyncExitStack
    ) -> RequestState:
        assert isinstance(submission.request, Request)
        will_run = not submission.request.tokenize_only
        # A bulk request waits first, so that its grammar delays no interactive one's.
        if is_bulk := self.lease.key.lane is Lane.BULK:
            await self._wait_for_slot(stack)
        with trace.step("prepare"):
            ready = await self._prepare(submission)
        if will_run and not is_bulk:
            await self._wait_for_slot(stack)
        if will_run and not (isinstance(ready, RequestState) and ready.finish_reason):
            trace.profiler.enter("no_target_s")
            await self._wait_for_target()
            trace.profiler.enter("prepare_s")
        with suppress(CancelledByUserError):
            step = self._services.leases.risky_step(self.lease, self.interrupt)
            self._is_quarantined = await self._quarantine.enter_async_context(step)
        return ready if isinstance(ready, RequestState) else await self._start(ready, trace)

    async def _prepare(self, submission: Submission) -> Prepared | RequestState:
        """Prepares the request, and restores its state if it has begun.

        A cancel ends the work, unless `done` needs it: to repeat what an earlier owner wrote, or
        to count a small prompt's tokens, which is quick.
        """
        request, admission = submission.request, self._services.admission
        assert isinstance(request, Request)
        sent_at = entry_time(self.lease.key.id) / 1000
        prepared = Prepared(request, Prompt())

        async def add_prompt() -> Prepared:
            return Prepared(request, await admission.prompt(submission, sent_at))

        async def add_grammar(to: Prepared) -> Prepared:
            return replace(to, grammar=await admission.grammar(request, to.prompt))

        async def restore() -> RequestState:
            is_prompted = self.results.events[0].get("prompt_tokens") != "0"
            whole = await add_grammar(await add_prompt()) if is_prompted else prepared
            return await asyncio.to_thread(self._restore, whole)

        async def in_step(step: Callable[[], Awaitable[T]]) -> T:
            async with self._services.leases.risky_step(self.lease):
                return await step()

        if self.has_begun:
            return await self._despite_cancel(in_step(restore))
        if not submission.fields:
            prepared = await self._despite_cancel(in_step(add_prompt))
        with suppress(CancelledByUserError):
            async with self.interrupt.allowed():
                if submission.fields:
                    prepared = await in_step(add_prompt)
                if request.constraint_field:
                    prepared = await in_step(partial(add_grammar, prepared))
        return prepared

    async def _despite_cancel(self, step: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(step)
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
        request, prompt = prepared.request, prepared.prompt
        if not request.tokenize_only:
            await self._wait_for_target()  # again, since it may have left during a quarantine
        target = self._services.fleet.router.longest_target()
        max_context = min(admission.card.max_context, (target or admission.card).max_context)
        state = admission.admit(prepared, str(self.lease.key), max_context)
        if request.tokenize_only and not self.interrupt.is_cancel:
            state.finish_reason = "length"
        elif not target or self.interrupt.is_cancel:
            state.finish_reason = "cancelled"
        start = StartEvent(
            seed=state.sampling.seed,
            prompt_tokens=state.num_prompt_tokens,
            trace_id=trace.trace_id,
            model=admission.model_name,
            fingerprint=str(target.whole_fingerprint) if target else "",
            prompt_token_ids=prompt.tokens.tolist() if request.return_prompt else None,
            prompt_text=prompt.text,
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
                await stack.enter_async_context(self._slot.take(at_once=self.has_begun))

    async def _wait_for_target(self) -> None:
        with suppress(CancelledByUserError):
            while self._services.fleet.router.longest_target() is None:
                async with self.interrupt.allowed():
                    await self._services.fleet.router.next_update()


def _hinters(recall: Recall | None, state: RequestState) -> list[Recall]:
    """Gives this round's. Even one with nothing to say costs a merge of the drafter's tree."""
    record = state.stats.target_passes, state.stats.accepted_by["memory"]
    return [recall] if recall and recall.is_worth_asking(state.tokens, *record) else []
