"""The verify step of a round, and all else that a request asks of its target."""

import time
from collections.abc import Callable
from functools import partial

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.errors import RequestError
from specfleet_common.protocol.messages import (
    Failed,
    Job,
    Miss,
    Reply,
    Scored,
    ScoreJob,
    Verified,
    VerifyJob,
)
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.rounds.merging import Draft
from specfleet_orchestrator.rounds.policy import Policy
from specfleet_orchestrator.rounds.traffic import LatestJob, SharedPass, Traffic
from specfleet_orchestrator.routing.quarantine import MAX_WORKER_DEATHS, Quarantine
from specfleet_orchestrator.routing.route import Route, Run
from specfleet_orchestrator.routing.worker import RemoteWorker

# Redis may have lost a job or its reply. A target ignores the repeat of a job in progress.
RESEND_S = 5.0
_SPEED_CHECK_S = 1.0
_MISFIT = "the target's reply does not fit its job"


class VerifyStep:
    """Gets one request its scores and verdicts, from whichever target is alive and well."""

    def __init__(self, fleet: FleetView, run: Run, policy: Policy) -> None:
        self.shared = SharedPass()  # that of the latest verdict
        self._fleet = fleet
        self._run = run
        self._policy = policy
        self._quarantine = Quarantine(fleet.exchange.streams, run.entry)
        self._route: Route | None = None
        self._traffic = Traffic()  # of the route's target
        self._num_with_kv = 0
        self._checked_at = time.monotonic()

    @property
    def num_pending(self) -> int | None:
        """The tokens before the root that have no KV; None while that is the whole context."""
        if not (self._route and self._route.num_sent):
            return None
        return max(0, len(self._run.state.tokens) - 1 - self._num_with_kv)

    def is_short_of_kv(self) -> bool:
        route = self._route
        return bool(route and self._traffic.outgrows(route.worker, len(self._run.state.tokens)))

    def target(self) -> RemoteWorker | None:
        """Gives the target in use, unless it has left or has become much slower than another."""
        if self._route and time.monotonic() - self._checked_at > _SPEED_CHECK_S:
            self._checked_at = time.monotonic()
            target = self._route.worker
            if self._policy.should_leave(target, self._able(target.member.max_context)):
                self.close()
        return self._route.worker if self._route and self._route.worker.alive else None

    async def find_target(self) -> RemoteWorker:
        router, state = self._fleet.router, self._run.state
        self.close()
        # Unless it insists on its `max_tokens`, a request ends with its target's context.
        least = min(state.max_tokens, state.num_output_tokens + 1)
        context = state.num_prompt_tokens + max(state.request.promised_tokens, least)
        # A target that has lost its connection may be back before its record expires.
        while not router.longest_target() or (
            router.lost_targets and not any(map(self._can_read, router.able("target", context)))
        ):
            await router.next_update()
        # Another fingerprint could give another answer. A namespace has one at a time, so
        # after a change the old one is not worth waiting for.
        if not router.able("target", 0, self._run.fingerprint):
            raise RequestError(
                "unavailable",
                "the target's weights have changed since it began, or the way in which they are "
                "run; send it again under a new id",
            )
        if not self._able(0):
            problem = "the targets are of a release that cannot score a prompt"
            raise RequestError("unavailable", problem, "prompt_logprobs")
        if not (worker := self._policy.choose(self._able(context))):
            raise RequestError("unavailable", f"no target that is left holds {context} tokens")
        state.max_tokens = min(
            state.max_tokens, worker.member.max_context - state.num_prompt_tokens
        )
        self._route = Route(self._fleet.exchange, worker, self._run)
        self._traffic = self._fleet.traffic.setdefault(worker, Traffic())
        return worker

    async def verify(
        self,
        draft: Draft,
        head_limits: TreeLimits | None,
        number: int,
        traceparent: str,
        *,
        had_drafter: bool,
    ) -> Verified | None:
        """Gets a verdict. None if the target left or lost the context, and the round is lost."""
        route = self._route
        assert route
        worker, tree = route.worker, draft.tree
        jobs, num_pending = self._traffic.jobs, self.num_pending
        num_rows = 0 if num_pending is None else num_pending + 1 + len(tree)
        jobs[self._run.name] = LatestJob(num_rows, len(self._run.state.tokens), had_drafter)
        arrived = time.perf_counter()
        await worker.lockstep.arrive(self._run.name, worker.as_load().pass_s())
        self.shared = self._traffic.shared_pass(time.perf_counter() - arrived)
        if not worker.alive:
            return None
        options = {"tree": tree, "draws": draft.draws, "head_limits": head_limits}
        job = partial(VerifyJob, round=number, traceparent=traceparent, **options)
        if (reply := await self._ask(route, job, len(self._run.state.tokens))) is None:
            return None
        if not isinstance(reply, Verified) or not _is_path(tree, reply.path):
            raise RequestError("internal", _MISFIT)
        worker.lockstep.join(self._run.name, left_jobs=reply.left_jobs)
        self._num_with_kv = route.num_sent + len(reply.path)
        return reply

    async def score(self, start: int, number: int, traceparent: str) -> Scored | None:
        """Gets the scores of some of the prompt's tokens from `start` on, or None as `verify`.

        Like any prefill, it keeps out of the lockstep.
        """
        route, state = self._route, self._run.state
        assert route
        self._traffic.jobs[self._run.name] = LatestJob(0, len(state.tokens))
        options = {"start": start, "num_top": state.prompt_logprobs}
        job = partial(ScoreJob, round=number, traceparent=traceparent, **options)
        if (reply := await self._ask(route, job, start)) is None:
            return None
        if not (isinstance(reply, Scored) and 0 < len(reply.scores) <= route.num_sent - start):
            raise RequestError("internal", _MISFIT)
        self._num_with_kv = start + len(reply.scores) - 1
        return reply

    def step_aside(self) -> None:
        """Lets the target's next pass go without this request."""
        if self._route:
            self._route.worker.lockstep.leave(self._run.name)

    def close(self) -> None:
        if self._route:
            self._traffic.jobs.pop(self._run.name, None)
            self._route.close()
            self._route = None

    def _able(self, context: int) -> list[RemoteWorker]:
        targets = self._fleet.router.able("target", context, self._run.fingerprint)
        return list(filter(self._can_read, targets))

    def _can_read(self, target: RemoteWorker) -> bool:
        """Whether its release knows the request's next job."""
        return target.member.scores_prompts or not self._run.state.num_unscored

    async def _ask(self, route: Route, make_job: Callable[..., Job], position: int) -> Reply | None:
        """Sends a job until it is answered. A death is counted at `position` in the text."""
        job = partial(make_job, quarantined=self._quarantine.deaths > 0)
        route.ask(job)
        while (reply := await route.answer(RESEND_S)) is None and route.worker.alive:
            route.ask(job, again=True)
        if isinstance(reply, Failed) and reply.code != "internal":
            raise RequestError(reply.code, reply.reason, self._run.state.request.constraint_field)
        if isinstance(reply, Failed):
            raise RequestError("internal", f"the target failed: {reply.reason}")
        if reply is None or isinstance(reply, Miss):
            route.worker.lockstep.leave(self._run.name)
            if reply is None:
                await self._count_death(route, position)
            return None
        self._quarantine.deaths = 0
        return reply

    async def _count_death(self, route: Route, position: int) -> None:
        await self._quarantine.record_death(route, position)
        if self._quarantine.deaths >= MAX_WORKER_DEATHS:
            cause = f"{MAX_WORKER_DEATHS} targets died while they worked on this request"
            raise RequestError("internal", cause)


def _is_path(tree: TokenTree, path: list[int]) -> bool:
    end = path[-1] if path else ROOT
    return end < len(tree) and tree.path(end) == path
