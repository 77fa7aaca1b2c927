"""One request's rounds: draft, merge, graft, verify, commit."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.sources import Source
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.grammar.state import PATIENCE_S, NotYetError
from specfleet_common.protocol.messages import Verified
from specfleet_orchestrator.interrupt import Interrupt
from specfleet_orchestrator.prompt.admission import Admission
from specfleet_orchestrator.rounds.drafting import DraftStep
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.rounds.head import HeadStep
from specfleet_orchestrator.rounds.jump_forward import JumpForward
from specfleet_orchestrator.rounds.merging import Draft, MergeStep
from specfleet_orchestrator.rounds.planner import JumpPlanner
from specfleet_orchestrator.rounds.policy import choose_policy
from specfleet_orchestrator.rounds.scoring import ScoreStep
from specfleet_orchestrator.rounds.stopwatch import Stopwatch
from specfleet_orchestrator.rounds.verifying import VerifyStep
from specfleet_orchestrator.routing.route import Run
from specfleet_orchestrator.routing.worker import RemoteWorker
from specfleet_orchestrator.telemetry.request_trace import RequestTrace

# Indexing more tokens than this for lookup takes over a millisecond.
_FEW_TOKENS = 500
# A long chain grows by this many nodes between other work. Under a grammar, each waits for a mask.
_FEW_NODES = 24
# Most masks come within this time, for which it does not pay to turn to other work and back.
_BLOCK_S = 0.001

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
        self._head = HeadStep(run.state, self._policy)
        self._merging = MergeStep(fleet, run)
        self._verifying = VerifyStep(fleet, run, self._policy)
        self._scoring = ScoreStep(run.state, self._verifying)
        self._jumps = None
        self._use = run.state.grammar.use if run.state.grammar else None
        if self._use:
            planner = JumpPlanner(admission.detokenizer, fleet.settings.max_jump_tokens)
            self._jumps = JumpForward(run.state, planner)
        steps = self._drafting, self._head, self._verifying
        self._stopwatch = Stopwatch(run.state.stats, self._policy, trace.profiler, *steps)
        self._number = 0
        self._spent_at_pass_s = 0.0  # on masks, up to the last verdict

    async def run_one(self, interrupt: Interrupt) -> None:
        """Runs a round. Only its waits can be interrupted, so no token is left half committed."""
        interrupt.check()
        if self._state.num_unscored:
            await self._score(interrupt)
            return
        if self._jumps is not None and await self._with_masks(self._jumps.jump, interrupt):
            await asyncio.sleep(0)  # a long forced text would otherwise keep the event loop
            return
        self._number += 1
        target = await self._find_target(interrupt)
        self._stopwatch.start(target)
        drafter = None
        if self._policy.max_nodes:
            drafter = await self._drafting.choose_drafter(target, self._head.as_rival())
        draft, limits = await self._draft(target, drafter, interrupt)
        self._stopwatch.drafted(target, drafter)
        draft = await self._graft(draft, limits, interrupt)
        head_limits = self._head_limits(target, drafter)
        self._stopwatch.grafted()
        num_before = len(self._state.tokens)
        if verdict := await self._verify(draft, head_limits, interrupt):
            self._stopwatch.verified(target, draft.tree, verdict)
            with self._trace.step("commit", self._number):
                await self._commit(draft.tree, verdict, interrupt)
                self._trace.committed(draft.tree, verdict.path)
        self._learn(target, self._state.tokens[num_before:])

    def close(self) -> None:
        self._drafting.close()
        self._verifying.close()
        if self._use:
            self._use.close()

    async def _find_target(self, interrupt: Interrupt) -> RemoteWorker:
        if target := self._verifying.target():
            return target
        with self._trace.step("route", self._number):
            async with interrupt.allowed():
                return await self._verifying.find_target()

    async def _score(self, interrupt: Interrupt) -> None:
        """Commits the next scores of the prompt, which all come before any output."""
        while self._scoring.needs_target:
            self._number += 1
            await self._find_target(interrupt)
            with self._trace.step("verify", self._number) as (_, traceparent):
                async with interrupt.allowed():
                    await self._scoring.fetch(self._number, traceparent)
        await self._scoring.commit()

    async def _draft(
        self, target: RemoteWorker, drafter: RemoteWorker | None, interrupt: Interrupt
    ) -> tuple[Draft, TreeLimits]:
        """Gives the round's tree, and the limits that it grew within."""
        drafting, policy = self._drafting, self._policy
        if (num_pending := self._verifying.num_pending) is None:
            num_pending = len(self._state.tokens) - 1
        limits = policy.limits(target, drafter, num_pending)
        head_tree = self._head.take()
        # With no room for a tree, a drafter may still prefill for the rounds to come.
        may_prefill = policy.prefills_drafter_early and self._number == 1 and limits.max_depth
        if not (limits.max_nodes or (drafter and may_prefill)) or self._has_ended_a_child:
            return Draft(), limits
        with self._trace.step("draft", self._number) as (span, traceparent):
            draft = None
            if drafter:
                async with interrupt.allowed():
                    draft = await drafting.ask(drafter, target, limits, self._number, traceparent)
            source = "model" if draft else "head" if head_tree else "lookup"
            if not limits.max_nodes:
                draft = Draft()
            elif not (draft and self._merging.stands_alone(draft, head_tree)):
                stretch = partial(policy.long_limits, target, num_pending)
                draft, limits = await self._merge(draft, head_tree, limits, stretch, interrupt)
            span.set_attributes({"specfleet.source": source, "specfleet.nodes": len(draft.tree)})
            return draft, limits

    async def _merge(
        self,
        draft: Draft | None,
        head_tree: TokenTree | None,
        limits: TreeLimits,
        stretch: Callable[[], TreeLimits],
        interrupt: Interrupt,
    ) -> tuple[Draft, TreeLimits]:
        if self._merging.num_unindexed > _FEW_TOKENS:
            await asyncio.to_thread(self._merging.index)
        merger = self._merging.begin(draft, head_tree, limits, stretch)
        grow = partial(merger.grow, _FEW_NODES)
        while (tree := await self._guess(grow, interrupt)) is not None and not merger.is_grown:
            await asyncio.sleep(0)
        if tree is None:
            return Draft(), limits
        return Draft(tree, draft.draws if draft else []), merger.limits

    def _head_limits(self, target: RemoteWorker, drafter: RemoteWorker | None) -> TreeLimits | None:
        if not target.member.head or self._has_ended_a_child:
            self._head.forget()
            return None
        rival = self._drafting.as_rival(drafter, target) if drafter else None
        return self._head.limits(target, rival)

    async def _graft(self, draft: Draft, limits: TreeLimits, interrupt: Interrupt) -> Draft:
        if not (self._jumps and draft.tree):
            return draft
        with self._trace.step("graft", self._number) as (span, _):
            work = partial(self._jumps.graft, draft.tree, limits)
            if (tree := await self._guess(work, interrupt)) is None:
                return Draft()
            span.set_attributes(
                {"specfleet.nodes": len(tree), "specfleet.forced": sum(tree.forced)}
            )
            return Draft(tree, draft.draws)

    async def _verify(
        self, draft: Draft, head_limits: TreeLimits | None, interrupt: Interrupt
    ) -> Verified | None:
        with self._trace.step("verify", self._number) as (span, traceparent):
            async with interrupt.allowed():
                had_drafter = self._drafting.outcome == "drafter"
                verdict = await self._verifying.verify(
                    draft, head_limits, self._number, traceparent, had_drafter=had_drafter
                )
            self._spent_at_pass_s = self._use.spent_s if self._use else 0.0
            if verdict and span.is_recording():
                span.set_attributes(_describe(draft.tree, verdict))
            return verdict

    async def _commit(self, tree: TokenTree, verdict: Verified, interrupt: Interrupt) -> None:
        state = self._state
        if not state.stats.target_passes:
            state.stats.cached_tokens = min(verdict.cached_tokens, state.num_prompt_tokens)
            self._trace.prefilled()
        state.stats.target_passes += 1
        state.stats.drafted_tokens += tree.forced.count(False)
        state.stats.grafting_rounds += any(tree.forced)
        for step, node in enumerate(verdict.path):
            logprobs = verdict.logprobs[step : step + 1]
            source = cast(Source, tree.sources[node])
            state.commit([tree.tokens[node]], "forced" if tree.forced[node] else source, logprobs)
        is_respelt = False
        if self._jumps:
            respell = partial(self._jumps.respell, verdict.bonus)
            is_respelt = await self._with_masks(respell, interrupt)
        if not is_respelt:
            state.commit([verdict.bonus], "bonus", verdict.logprobs[-1:])
            self._head.keep(verdict)

    def _learn(self, target: RemoteWorker, committed: list[int]) -> None:
        """Scores the round's guesses. A round that was lost has committed nothing."""
        self._merging.learn(committed)
        hits = [step.guesses.score(committed) for step in (self._drafting, self._head)]
        if None not in hits:
            target.joint_hit_rates[self._state.setup.kind].add(any(hits))

    @property
    def _has_ended_a_child(self) -> bool:
        return bool(self._use and self._use.has_ended_a_child)

    async def _guess(self, work: Callable[[], T], interrupt: Interrupt) -> T | None:
        """As `_with_masks`, but gives up once the grammar has passed a limit.

        The answer may never get to that place, so the request goes on, without guesses.
        """
        return await self._with_masks(
            lambda: None if self._has_ended_a_child else work(), interrupt
        )

    async def _with_masks(self, work: Callable[[], T], interrupt: Interrupt) -> T:
        """Runs `work`, and again each time that it had to wait. Its masks are kept meanwhile."""
        if not (use := self._use):
            return work()
        while True:
            try:
                with suppress(NotYetError), use.impatient(_BLOCK_S):
                    return work()
            finally:
                if use.grammar.busy_s or use.spent_s - self._spent_at_pass_s > PATIENCE_S:
                    self._verifying.step_aside()
            async with interrupt.allowed():
                await use.grammar.changed()


def _describe(tree: TokenTree, verdict: Verified) -> dict[str, int | str]:
    return {
        "specfleet.worker": verdict.worker,
        "specfleet.nodes": len(tree),
        "specfleet.depth": max(tree.depths(), default=0),
        "specfleet.accepted": sum(not tree.forced[node] for node in verdict.path),
    }
