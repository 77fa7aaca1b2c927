"""One request's rounds: draft, verify, commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from opentelemetry import trace
from opentelemetry.trace import Span, Tracer

from common.errors import RequestError
from common.messages import Drafted, DraftJob, Failed, Miss, Verified, VerifyJob
from common.settings import OrchestratorSettings
from common.telemetry import traceparent_of
from common.tree import ROOT, TokenTree
from orchestrator.budget import Budget
from orchestrator.exchange import Exchange
from orchestrator.route import Route
from orchestrator.routing import Router, Worker
from orchestrator.state import RequestState

# Redis may have lost a job or its reply. A target ignores the repeat of a job in progress.
RESEND_S = 5.0


@dataclass(frozen=True)
class Fleet:
    """What every request's rounds share."""

    router: Router
    exchange: Exchange
    tracer: Tracer
    settings: OrchestratorSettings


class Rounds:
    def __init__(
        self, fleet: Fleet, key: str, state: RequestState, fingerprint: str, span: Span
    ) -> None:
        self._fleet, self._key, self._state = fleet, key, state
        self._fingerprint, self._span = fingerprint, span
        self._traceparent = traceparent_of(span)
        self._budget = Budget(fleet.settings.max_tree_nodes)
        self._target: Route | None = None
        self._drafter: Route | None = None
        self._number = 0

    async def run_one(self) -> None:
        self._number += 1
        target = await self._find_target()
        tree = await self._draft(target)
        if verdict := await self._verify(target, tree):
            self._commit(tree, verdict)

    def close(self) -> None:
        for route in (self._target, self._drafter):
            if route:
                route.close(self._traceparent)

    async def _draft(self, target: Route) -> TokenTree:
        """Whatever goes wrong here costs a round its tree, and no more."""
        state, worker = self._state, target.worker
        max_nodes = self._budget.nodes(worker.member.tree_rows, worker.load)
        max_depth = state.num_remaining - 1  # the bonus takes the last place
        wanted = state.request.speculation == "auto" and max_nodes and max_depth
        if not wanted or self._budget.resting or not (drafter := self._idle_drafter()):
            return TokenTree()
        with self._step("draft") as (span, traceparent):
            limits = {"max_nodes": max_nodes, "max_depth": max_depth}
            drafter.ask(partial(DraftJob, round=self._number, traceparent=traceparent, **limits))
            reply = await drafter.answer(self._fleet.settings.draft_timeout_s)
            tree = reply.tree if isinstance(reply, Drafted) else TokenTree()
            tree = tree.subtree(
                node
                for node in range(min(len(tree), max_nodes))
                if tree.tokens[node] < state.sampling.vocab_size and tree.depth(node) <= max_depth
            )
            span.set_attribute("specfleet.nodes", len(tree))
            return tree

    async def _verify(self, target: Route, tree: TokenTree) -> Verified | None:
        """None if the target left or lost the context. The next round then starts afresh."""
        worker = target.worker
        await worker.lockstep.arrive(self._key)
        with self._step("verify") as (span, traceparent):
            job = partial(VerifyJob, round=self._number, traceparent=traceparent, tree=tree)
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
            span.set_attributes(
                {"specfleet.nodes": len(tree), "specfleet.accepted": len(reply.path)}
            )
            return reply

    def _commit(self, tree: TokenTree, verdict: Verified) -> None:
        state = self._state
        state.stats.target_passes += 1
        state.stats.drafted_tokens += len(tree)
        self._budget.record(len(tree), len(verdict.path))
        state.commit((tree.tokens[node] for node in verdict.path), "drafted")
        state.commit([verdict.bonus], "bonus")

    async def _find_target(self) -> Route:
        router, state = self._fleet.router, self._state
        if self._target and self._target.worker.alive:
            return self._target
        if self._target:
            self._target.close(self._traceparent)
            self._target = None
        context = state.num_prompt_tokens + state.max_tokens
        # Other weights would give another answer, so only the same fingerprint will do.
        while not (worker := router.choose("target", context, self._fingerprint)):
            await router.next_update()
        self._target = self._route(worker)
        return self._target

    def _idle_drafter(self) -> Route | None:
        """A drafter that has missed its deadline gets no more jobs until it answers."""
        num_tokens = len(self._state.tokens)
        if drafter := self._drafter:
            if drafter.worker.alive and num_tokens <= drafter.worker.member.max_context:
                return None if drafter.unanswered else drafter
            drafter.close(self._traceparent)
        worker = self._fleet.router.choose("draft", num_tokens)
        self._drafter = self._route(worker) if worker else None
        return self._drafter

    def _route(self, worker: Worker) -> Route:
        return Route(self._fleet.exchange, worker, self._key, self._state)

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


def _is_path(tree: TokenTree, path: list[int]) -> bool:
    end = path[-1] if path else ROOT
    return end < len(tree) and tree.path(end) == path
