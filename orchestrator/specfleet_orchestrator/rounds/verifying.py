"""The verify step of a round."""

import time
from functools import partial

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.errors import RequestError
from specfleet_common.protocol.messages import Failed, Miss, Verified, VerifyJob
from specfleet_orchestrator.rounds.drafting import Draft
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.rounds.policy import Policy
from specfleet_orchestrator.routing.quarantine import MAX_WORKER_DEATHS, Quarantine
from specfleet_orchestrator.routing.route import Route, Run
from specfleet_orchestrator.routing.worker import RemoteWorker

# Redis may have lost a job or its reply. A target ignores the repeat of a job in progress.
RESEND_S = 5.0
_SPEED_CHECK_S = 1.0


class VerifyStep:
    """Gets one request its verdicts, from whichever target is alive and well."""

    def __init__(self, fleet: FleetView, run: Run, policy: Policy) -> None:
        self._fleet = fleet
        self._run = run
        self._policy = policy
        self._quarantine = Quarantine(fleet.exchange.streams, run.entry)
        self._route: Route | None = None
        self._num_with_kv = 0
        self._checked_at = time.monotonic()

    @property
    def num_pending(self) -> int | None:
        """The tokens before the root that have no KV; None while that is the whole context."""
        if not (self._route and self._route.num_sent):
            return None
        return max(0, len(self._run.state.tokens) - 1 - self._num_with_kv)

    def target(self) -> RemoteWorker | None:
        """Gives the target in use, unless it has left or has become much slower than another."""
        if self._route and time.monotonic() - self._checked_at > _SPEED_CHECK_S:
            self._checked_at = time.monotonic()
            target = self._route.worker
            others = self._fleet.router.able("target", target.member.max_context, self._run.weights)
            if self._policy.should_leave(target, others):
                self.close()
        return self._route.worker if self._route and self._route.worker.alive else None

    async def find_target(self) -> RemoteWorker:
        router, state = self._fleet.router, self._run.state
        self.close()
        while not router.longest_target():
            await router.next_update()
        # Other weights would give another answer. A namespace has one set at a time, so
        # after a change the old ones are not worth waiting for.
        if not router.able("target", 0, self._run.weights):
            raise RequestError(
                "unavailable",
                "the target's weights have changed since it began; send it again under a new id",
            )
        # Without a `max_tokens` of its own, a request takes the rest of its target's context.
        length = state.request.max_tokens or max(
            state.num_output_tokens + 1, state.request.min_tokens
        )
        context = state.num_prompt_tokens + length
        if not (worker := self._policy.choose(router.able("target", context, self._run.weights))):
            raise RequestError("unavailable", f"no target that is left holds {context} tokens")
        state.max_tokens = min(
            state.max_tokens, worker.member.max_context - state.num_prompt_tokens
        )
        self._route = Route(self._fleet.exchange, worker, self._run)
        return worker

    async def verify(self, draft: Draft, number: int, traceparent: str) -> Verified | None:
        """Gets a verdict. None if the target left or lost the context, and the round is lost."""
        route = self._route
        assert route
        worker, tree = route.worker, draft.tree
        await worker.lockstep.arrive(self._run.name, worker.as_load().pass_s())
        if not worker.alive:
            return None
        job = partial(
            VerifyJob,
            round=number,
            traceparent=traceparent,
            tree=tree,
            draws=draft.draws,
            quarantined=self._quarantine.deaths > 0,
        )
        route.ask(job)
        while (reply := await route.answer(RESEND_S)) is None and worker.alive:
            route.ask(job, again=True)
        if isinstance(reply, Failed):
            raise RequestError("internal", f"the target failed: {reply.reason}")
        if reply is None or isinstance(reply, Miss):
            worker.lockstep.leave(self._run.name)
            if reply is None:
                await self._count_death(route)
            return None
        if not isinstance(reply, Verified) or not _is_path(tree, reply.path):
            raise RequestError("internal", "the target's reply does not fit its job")
        worker.lockstep.join(self._run.name)
        self._quarantine.deaths = 0
        self._num_with_kv = route.num_sent + len(reply.path)
        return reply

    def close(self) -> None:
        if self._route:
            self._route.close()
            self._route = None

    async def _count_death(self, route: Route) -> None:
        await self._quarantine.record_death(route, route.num_sent)
        if self._quarantine.deaths >= MAX_WORKER_DEATHS:
            cause = f"{MAX_WORKER_DEATHS} targets died while they worked on this request"
            raise RequestError("internal", cause)


def _is_path(tree: TokenTree, path: list[int]) -> bool:
    end = path[-1] if path else ROOT
    return end < len(tree) and tree.path(end) == path
