"""Ties the job table, the plan and the runner together."""

import time
from math import inf

from specfleet_common.drafting.costs import UNMEASURED
from specfleet_common.protocol.messages import Header, Job, Release, Reply
from specfleet_workers.scheduler.demand import MAX_SCORED_ROWS, PassLimits
from specfleet_workers.scheduler.plan import Decision, plan
from specfleet_workers.scheduler.records import Pass, key_of
from specfleet_workers.scheduler.runner import PassRunner
from specfleet_workers.scheduler.table import HeldRequest, JobTable

_GRAMMAR_POLL_S = 0.005
# Nobody waits for a request that takes longer than this, and this many passes, between its jobs.
_MAX_GAP_S, _MAX_GAP_PASSES = 0.05, 4
# A row's attention costs as much as its matrices once the context is this many times the
# model's width. A very narrow model's passes go mostly on neither.
_DEEP_WIDTHS, _MIN_DEEP_TOKENS = 4, 2048
# The scored rows of a pass have at most this many logits, which take 128 MiB.
_MAX_SCORED_LOGITS = 2**25


class Scheduler:
    """A worker's loop without its I/O: receive messages, step, and take the replies."""

    def __init__(
        self, table: JobTable, runner: PassRunner, prefill_chunk: int, hidden_size: int = 0
    ) -> None:
        self.table = table
        self.last_pass: Pass | None = None  # that of the latest step
        self._runner = runner
        self._prefill_chunk = prefill_chunk
        self._deep_tokens = max(_MIN_DEEP_TOKENS, _DEEP_WIDTHS * hidden_size)
        self._max_scored_rows = min(MAX_SCORED_ROWS, _MAX_SCORED_LOGITS // runner.engine.vocab_size)

    def receive(self, message: Header) -> None:
        if isinstance(message, Release):
            self.table.forget(key_of(message))
        elif isinstance(message, Job) and message.quarantined:
            self.table.quarantine.waiting[key_of(message)] = message
        elif isinstance(message, Job):
            self.table.accept(message)

    def take_replies(self) -> list[Reply]:
        replies, self.table.replies = self.table.replies, []
        return replies

    def step(self) -> bool:
        """Runs one pass, if any job can go on. Returns whether another may follow at once."""
        self.last_pass = None
        started = time.perf_counter()
        if self.table.announce_quarantined():
            return True
        quarantine = self.table.quarantine
        requests = self.table.in_order()
        allowed = requests[:1] if quarantine.current else requests
        for request in allowed:
            if request.is_waiting and not request.has_begun and request.context.is_ready:
                self._runner.begin(request)
            if task := request.open_task:
                self.table.answer(request, task.recall())
        ready = [request for request in allowed if request.open_task and request.context.is_ready]
        chunks, parts = self._runner.apply(self._plan(requests, ready), requests)
        if chunks := chunks or self._runner.draft_ahead(allowed):
            self.last_pass = self._runner.run(chunks, parts, started)
            return bool(quarantine.waiting) or any(r.is_waiting or r.latest.ahead for r in requests)
        # Nothing in the inbox would tell us that a grammar's child has answered.
        if held_up := [r.context for r in allowed if r.is_waiting and r not in ready]:
            held_up[0].wait(_GRAMMAR_POLL_S)
        return bool(held_up or (quarantine.current and not allowed[0].is_waiting))

    def _plan(self, requests: list[HeldRequest], ready: list[HeldRequest]) -> list[Decision]:
        """Borrows what the prefix cache has for the jobs that can run, and plans the rest."""
        runnable = dict.fromkeys(ready)
        for request in runnable:
            request.sequence.borrow()
        now = self.table.clock()
        is_one_round = len(requests) == 1 and requests[0].sequence.num_uncached <= 1
        costs = UNMEASURED if is_one_round else self._runner.cost_model.costs  # slow to fit
        max_gap_s = _MAX_GAP_S + _MAX_GAP_PASSES * costs(1)
        if self.table.quarantine.current:
            max_gap_s = -1.0  # no other job could run
        demands = [one.demand(now, max_gap_s, is_runnable=one in runnable) for one in requests]
        states = self.table.cache.states
        limits = PassLimits(
            max_rows=self._runner.max_rows,
            prefill_chunk=self._prefill_chunk,
            num_free_pages=self.table.cache.pages.num_free,
            costs=costs,
            deep_tokens=self._deep_tokens,
            jobs_wait=self._runner.role.jobs_wait,
            max_scored_rows=self._max_scored_rows,
            num_free_states=inf if states is None else states.num_free,
        )
        return plan(demands, limits)
