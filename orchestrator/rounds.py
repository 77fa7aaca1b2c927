"""One request's rounds: draft, graft, verify, commit."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from opentelemetry import trace
from opentelemetry.trace import Span

from common.drafting.limits import TreeLimits
from common.errors import RequestError
from common.messages import Failed, Miss, Verified, VerifyJob
from common.telemetry import traceparent_of
from common.tree import ROOT, TokenTree
from orchestrator.budget import tree_limits
from orchestrator.drafting import Draft, Drafting
from orchestrator.fleet import Fleet
from orchestrator.interrupt import Interrupt
from orchestrator.jump_forward import JumpForward
from orchestrator.route import Route
from orchestrator.state import RequestState

# Redis may have lost a job or its reply. A target ignores the repeat of a job in progress.
RESEND_S = 5.0
# Indexing more tokens than this for lookup takes over a millisecond.
_FEW_TOKENS = 500

T = TypeVar("T")


class Rounds:
    def __init__(
        self,
        fleet: Fleet,
        key: str,
        state: RequestState,
        jumps: JumpForward | None,
        fingerprint: str,
        span: Span,
    ) -> None:
        self._fleet, self._key, self._state, self._jumps = fleet, key, state, jumps
        self._fingerprint, self._span = fingerprint, span
        self._traceparent = traceparent_of(span)
        self._drafting = Drafting(fleet, key, state, self._traceparent)
        self._target: Route | None = None
        self._number = 0

    async def run_one(self, interrupt: Interrupt) -> None:
        """Only waiting can be interrupted, so the state is never left half changed."""
        interrupt.check()
        if self._jumps is not None and await self._compute(self._jumps.jump):
            return
        self._number += 1
        async with interrupt.allowed():
            target = await self._find_target()
        limits = self._limits(target)
        draft = await self._draft(limits, interrupt)
        draft = await self._graft(draft, limits)
        async with interrupt.allowed():
            verdict = await self._verify(target, draft)
        if verdict:
            await self._compute(partial(self._commit, draft.tree, verdict))

    def close(self) -> None:
        self._drafting.close()
        if self._target:
            self._target.close(self._traceparent)

    def _limits(self, target: Route) -> TreeLimits:
        state, worker = self._state, target.worker
        wanted = self._fleet.settings.max_tree_nodes if state.request.speculation == "auto" else 0
        return tree_limits(worker.member.tree_rows, worker.load, wanted, state.num_remaining)

    async def _draft(self, limits: TreeLimits, interrupt: Interrupt) -> Draft:
        if not limits.max_nodes:
            return Draft()
        drafting = self._drafting
        with self._step("draft") as (span, traceparent):
            async with interrupt.allowed():
                draft = await drafting.ask_drafter(limits, self._number, traceparent)
            if draft is None:
                is_long = drafting.num_unindexed > _FEW_TOKENS
                draft = await self._compute(partial(drafting.look_up, limits), slow=is_long)
            span.set_attribute("specfleet.nodes", len(draft.tree))
            return draft

    async def _graft(self, draft: Draft, limits: TreeLimits) -> Draft:
        if not (self._jumps and draft.tree):
            return draft
        with self._step("graft") as (span, _):
            tree = await self._compute(partial(self._jumps.graft, draft.tree, limits))
            span.set_attributes(
                {"specfleet.nodes": len(tree), "specfleet.forced": sum(tree.forced)}
            )
            return Draft(tree, draft.draws)

    async def _verify(self, target: Route, draft: Draft) -> Verified | None:
        """None if the target left or lost the context. The next round then starts afresh."""
        worker, tree = target.worker, draft.tree
        await worker.lockstep.arrive(self._key)
        with self._step("verify") as (span, traceparent):
            job = partial(
                VerifyJob, round=self._number, traceparent=traceparent, tree=tree, draws=draft.draws
            )
            target.ask(job)
            while (reply := await target.answer(RESEND_S)) is None and worker.alive:
                target.ask(job, again=True)
            if isinstance(reply, Failed):
                raise RequestError("internal", f"the target failed: {reply.reason}")
            if reply is None or isinstance(reply, Miss):
                worker.lockstep.leave(self._key)
                return None
            if not isinstance(reply, Verified) or not _is_path(tree, reply.path):
                raise RequestError("internal", "the target's reply does not fit its job")
            worker.lockstep.join(self._key)
            if span.is_recording():
                span.set_attributes(_describe(tree, reply.path))
            return reply

    def _commit(self, tree: TokenTree, verdict: Verified) -> None:
        state, num_before = self._state, len(self._state.tokens)
        state.stats.target_passes += 1
        state.stats.drafted_tokens += tree.forced.count(False)
        state.stats.grafting_rounds += any(tree.forced)
        for step, node in enumerate(verdict.path):
            logprobs = verdict.logprobs[step : step + 1]
            state.commit(
                [tree.tokens[node]], "forced" if tree.forced[node] else "drafted", logprobs
            )
        if not (self._jumps and self._jumps.respell(verdict.bonus)):
            state.commit([verdict.bonus], "bonus", verdict.logprobs[-1:])
        self._drafting.learn(state.tokens[num_before:], hit=bool(verdict.path))

    async def _compute(self, work: Callable[[], T], *, slow: bool = False) -> T:
        """One step of a grammar can take a second, which other requests must not wait for."""
        return await asyncio.to_thread(work) if slow or self._jumps else work()

    async def _find_target(self) -> Route:
        router, state = self._fleet.router, self._state
        if self._target and self._target.worker.alive:
            return self._target
        if self._target:
            self._target.close(self._traceparent)
            self._target = None
        # Other weights would give another answer, so only the same fingerprint will do.
        while not router.choose("target", 0, self._fingerprint):
            await router.next_update()
        # Without a `max_tokens` of its own, a request takes the rest of its target's context.
        length = state.request.max_tokens or max(
            state.num_output_tokens + 1, state.request.min_tokens
        )
        context = state.num_prompt_tokens + length
        if not (worker := router.choose("target", context, self._fingerprint)):
            raise RequestError("unavailable", f"no target that is left holds {context} tokens")
        state.max_tokens = min(
            state.max_tokens, worker.member.max_context - state.num_prompt_tokens
        )
        self._target = Route(self._fleet.exchange, worker, self._key, state)
        return self._target

    @contextmanager
    def _step(self, name: str) -> Iterator[tuple[Span, str]]:
        """A span and its traceparent. An unsampled request pays for no spans."""
        if not self._span.is_recording():
            yield trace.INVALID_SPAN, self._traceparent
            return
        parent = trace.set_span_in_context(self._span)
        attributes = {"specfleet.round": self._number}
        with self._fleet.tracer.start_span(name, parent, attributes=attributes) as span:
            yield span, traceparent_of(span)


def _describe(tree: TokenTree, path: list[int]) -> dict[str, int]:
    return {
        "specfleet.nodes": len(tree),
        "specfleet.depth": max(map(tree.depth, range(len(tree))), default=0),
        "specfleet.accepted": len(path),
    }


def _is_path(tree: TokenTree, path: list[int]) -> bool:
    end = path[-1] if path else ROOT
    return end < len(tree) and tree.path(end) == path
