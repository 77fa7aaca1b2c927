"""Times one request's rounds, for its budget, its `stats` and its profile."""

import time

from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.messages import Verified
from specfleet_orchestrator.rounds.drafting import DraftStep
from specfleet_orchestrator.rounds.head import HeadStep
from specfleet_orchestrator.rounds.policy import Policy
from specfleet_orchestrator.rounds.timing import RoundTimes, account
from specfleet_orchestrator.rounds.verifying import VerifyStep
from specfleet_orchestrator.routing.worker import RemoteWorker
from specfleet_orchestrator.state import Stats
from specfleet_orchestrator.telemetry.profiler import RequestProfiler


class Stopwatch:
    """Is told as each step of a round ends. A head's time counts as drafting."""

    def __init__(
        self,
        stats: Stats,
        policy: Policy,
        profiler: RequestProfiler,
        drafting: DraftStep,
        head: HeadStep,
        verifying: VerifyStep,
    ) -> None:
        self._stats = stats
        self._policy = policy
        self._profiler = profiler
        self._drafting = drafting
        self._head = head
        self._verifying = verifying
        self._num_pending: int | None = None
        self._had_head = False
        self._earlier_draft_s = 0.0  # the profile's, before this round
        self._started_at = self._drafted_at = self._grafted_at = 0.0
        profiler.is_short_of_kv = verifying.is_short_of_kv

    def start(self, target: RemoteWorker) -> None:
        profiler = self._profiler
        self._num_pending = self._verifying.num_pending
        self._had_head = self._head.as_rival() is not None
        self._earlier_draft_s = profiler.profile.draft_s
        profiler.is_at_prompt = self._num_pending is None or not profiler.profile.passes
        profiler.uses_target(target.member)
        self._started_at = time.perf_counter()

    def drafted(self, target: RemoteWorker, drafter: RemoteWorker | None) -> None:
        self._drafted_at = time.perf_counter()
        if drafter:
            self._profiler.uses_drafter(
                drafts_ahead=self._policy.drafts_ahead(drafter, target),
                shares_cores=drafter.competes_with(target),
            )

    def grafted(self) -> None:
        self._grafted_at = time.perf_counter()

    def verified(self, target: RemoteWorker, tree: TokenTree, verdict: Verified) -> None:
        verify_s = time.perf_counter() - self._grafted_at
        head_s = self._head.seconds(verdict, verify_s)
        if (num_pending := self._num_pending) is not None:
            draft_s = self._drafted_at - self._started_at + head_s
            num_tokens = num_pending + len(verdict.path) + 1
            num_rows = num_pending + len(tree) + 1
            self._policy.budget.record(target.as_load(), num_tokens, num_rows, draft_s)
            self._add_to_stats(draft_s, verify_s - head_s, verdict.busy_s)
        if self._profiler.is_at_prompt:
            self._profiler.passed({}, target.as_load().plain_s)
        else:
            self._add_to_profile(target, verdict, verify_s, head_s)

    def _add_to_stats(self, draft_s: float, verify_s: float, pass_s: float) -> None:
        stats = self._stats
        stats.timed_rounds += 1
        stats.draft_ms = round(stats.draft_ms + 1e3 * draft_s, 2)
        stats.verify_ms = round(stats.verify_ms + 1e3 * verify_s, 2)
        stats.pass_ms = round(stats.pass_ms + 1e3 * pass_s, 2)

    def _add_to_profile(
        self, target: RemoteWorker, verdict: Verified, verify_s: float, head_s: float
    ) -> None:
        draft_s = self._profiler.profile.draft_s - self._earlier_draft_s
        job_s = max(verdict.busy_s, verdict.held_s - head_s)
        sums, plain_round_s = account(
            RoundTimes(draft_s, verify_s, job_s, verdict.busy_s, head_s),
            self._verifying.shared,
            target.member.costs,
            usual_hop_s=target.hop_s,
            num_others=target.others,
            is_short_of_kv=self._verifying.is_short_of_kv(),
        )
        outcome: str = self._drafting.outcome if self._policy.max_nodes else "off"
        if target.member.head and outcome in ("unaided", "unpaid"):
            outcome = "head" if self._had_head else "unpaid"
        self._profiler.passed(sums | {f"{outcome}_rounds": 1}, plain_round_s)
