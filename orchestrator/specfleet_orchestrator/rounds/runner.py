"""One request's rounds: draft, graft, verify, commit."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.messages import Verified
from specfleet_orchestrator.interrupt import Interrupt
from specfleet_orchestrator.prompt.admission import Admission
from specfleet_orchestrator.rounds.drafting import Draft, DraftStep
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.rounds.jump_forward import JumpForward
from specfleet_orchestrator.rounds.planner import JumpPlanner
from specfleet_orchestrator.rounds.policy import choose_policy
from specfleet_orchestrator.rounds.verifying import VerifyStep
from specfleet_orchestrator.routing.route import Run
from specfleet_orchestrator.routing.worker import RemoteWorker
from specfleet_orchestrator.telemetry.request_trace import RequestTrace

# Indexing more tokens than this for lookup takes over a millisecond.
_FEW_TOKENS = 500

T = TypeVar("T")


class RoundRunner:
    """Runs one request's rounds. Start at `run_one`."""

    def __init__(
        self, fleet: FleetView, admission: Admission, run: Run, trace: RequestTrace
    ) -> None:
        self._state = run.state
        self._trace = trace
        self._policy = choose_policy(fleet, run.state)
        self._drafting = DraftStep(fleet, run, self._policy)
        self._verifying = VerifyStep(fleet, run, self._policy)
        self._jumps = None
        if run.state.grammar:
            tokenizer = admission.compiler.tokenizer
            planner = JumpPlanner(tokenizer, admission.detokenizer, fleet.settings.max_jump_tokens)
            self._jumps = JumpForward(run.state, planner)
        self._number = 0

    async def run_one(self, interrupt: Interrupt) -> None:
        """Runs a round. Only its waits can be interrupted, so no state is left half changed."""
        interrupt.check()
        if self._jumps is not None and await self._compute(self._jumps.jump):
            return
        self._number += 1
        target = await self._find_target(interrupt)
        num_pending = self._verifying.num_pending
        started = time.perf_counter()
        draft, limits = await self._draft(target, interrupt)
        drafted = time.perf_counter()
        draft = await self._graft(draft, limits)
        grafted = time.perf_counter()
        if verdict := await self._verify(draft, interrupt):
            if num_pending is not None:
                times = drafted - started, time.perf_counter() - grafted
                self._account(target, num_pending, draft.tree, verdict, *times)
            with self._trace.step("commit", self._number):
                await self._compute(partial(self._commit, draft.tree, verdict))
                self._trace.committed(draft.tree, verdict.path)

    def close(self) -> None:
        self._drafting.close()
        self._verifying.close()

    async def _find_target(self, interrupt: Interrupt) -> RemoteWorker:
        if target := self._verifying.target():
            return target
        with self._trace.step("route", self._number):
            async with interrupt.allowed():
                return await self._verifying.find_target()

    async def _draft(self, target: RemoteWorker, interrupt: Interrupt) -> tuple[Draft, TreeLimits]:
        drafting, policy = self._drafting, self._policy
        drafter = await drafting.choose_drafter(target) if policy.max_nodes else None
        if (num_pending := self._verifying.num_pending) is None:
            num_pending = len(self._state.tokens) - 1
        limits = policy.limits(target, drafter, num_pending)
        # With no room for a tree, a drafter may still prefill for the rounds to come.
        may_prefill = policy.prefills_drafter_early and self._number == 1 and limits.max_depth
        if not (limits.max_nodes or (drafter and may_prefill)):
            return Draft(), limits
        with self._trace.step("draft", self._number) as (span, traceparent):
            draft = None
            if drafter:
                async with interrupt.allowed():
                    draft = await drafting.ask(drafter, target, limits, self._number, traceparent)
            span.set_attribute("specfleet.source", "model" if draft else "lookup")
            if draft is None:
                is_long = drafting.num_unindexed > _FEW_TOKENS
                draft = await self._compute(partial(drafting.look_up, limits), slow=is_long)
            span.set_attribute("specfleet.nodes", len(draft.tree))
            return draft, limits

    async def _graft(self, draft: Draft, limits: TreeLimits) -> Draft:
        if not (self._jumps and draft.tree):
            return draft
        with self._trace.step("graft", self._number) as (span, _):
            tree = await self._compute(partial(self._jumps.graft, draft.tree, limits))
            span.set_attributes(
                {"specfleet.nodes": len(tree), "specfleet.forced": sum(tree.forced)}
            )
            return Draft(tree, draft.draws)

    async def _verify(self, draft: Draft, interrupt: Interrupt) -> Verified | None:
        with self._trace.step("verify", self._number) as (span, traceparent):
            async with interrupt.allowed():
                verdict = await self._verifying.verify(draft, self._number, traceparent)
            if verdict and span.is_recording():
                span.set_attributes(_describe(draft.tree, verdict))
            return verdict

    def _commit(self, tree: TokenTree, verdict: Verified) -> None:
        state = self._state
        num_before = len(self._state.tokens)
        if not state.stats.target_passes:
            state.stats.cached_tokens = min(verdict.cached_tokens, state.num_prompt_tokens)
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
        self._drafting.learn(state.tokens[num_before:])

    def _account(
        self,
        target: RemoteWorker,
        num_pending: int,
        tree: TokenTree,
        verdict: Verified,
        draft_s: float,
        verify_s: float,
    ) -> None:
        """Records the times of a round that had no prefill."""
        num_tokens, num_rows = num_pending + len(verdict.path) + 1, num_pending + len(tree) + 1
        self._policy.budget.record(target.as_load(), num_tokens, num_rows, draft_s)
        stats = self._state.stats
        stats.timed_rounds += 1
        stats.draft_ms = round(stats.draft_ms + 1e3 * draft_s, 2)
        stats.verify_ms = round(stats.verify_ms + 1e3 * verify_s, 2)
        stats.pass_ms = round(stats.pass_ms + 1e3 * verdict.busy_s, 2)

    async def _compute(self, work: Callable[[], T], *, slow: bool = False) -> T:
        """Runs `work`, in a thread if it may be slow: one step of a grammar can take a second."""
        return await asyncio.to_thread(work) if slow or self._jumps else work()


def _describe(tree: TokenTree, verdict: Verified) -> dict[str, int | str]:
    return {
        "specfleet.worker": verdict.worker,
        "specfleet.nodes": len(tree),
        "specfleet.depth": max(map(tree.depth, range(len(tree))), default=0),
        "specfleet.accepted": sum(not tree.forced[node] for node in verdict.path),
    }
