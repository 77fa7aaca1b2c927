"""Ties the job table, the plan and the runner together."""

import time
from concurrent.futures import FIRST_COMPLETED, wait

from specfleet_common.drafting.costs import UNMEASURED
from specfleet_common.protocol.messages import Header, Job, Release, Reply
from specfleet_workers.scheduler.plan import Decision, PassLimits, plan
from specfleet_workers.scheduler.records import Pass, key_of
from specfleet_workers.scheduler.runner import PassRunner
from specfleet_workers.scheduler.table import RUNNING_S, HeldRequest, JobTable

_GRAMMAR_POLL_S = 0.005


class Scheduler:
    """A worker's loop without its I/O: receive messages, step, and take the replies."""

    def __init__(self, table: JobTable, runner: PassRunner, prefill_chunk: int) -> None:
        self.table = table
        self.last_pass: Pass | None = None  # that of the latest step
        self._runner = runner
        self._prefill_chunk = prefill_chunk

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
        chunks, parts = self._runner.apply(self._plan(requests, allowed), requests)
        if chunks := chunks or self._runner.draft_ahead(allowed):
            self.last_pass = self._runner.run(chunks, parts, started)
            return bool(quarantine.waiting) or any(r.is_waiting or r.latest.ahead for r in requests)
        # Nothing in the inbox would tell us that a grammar is compiled.
        contexts = [r.context for r in allowed if r.is_waiting and not r.has_begun]
        if compiling := [context.start for context in contexts if context.start]:
            wait(compiling, _GRAMMAR_POLL_S, FIRST_COMPLETED)
        return bool(compiling or (quarantine.current and not allowed[0].is_waiting))

    def _plan(self, requests: list[HeldRequest], allowed: list[HeldRequest]) -> list[Decision]:
        """Borrows what the prefix cache has for the jobs that can run, and plans the rest."""
        runnable = dict.fromkeys(request for request in allowed if request.open_task)
        for request in runnable:
            request.sequence.borrow()
        now = self.table.clock()
        demands = [request.demand(now, is_runnable=request in runnable) for request in requests]
        has_prefill = any(demand.is_prefill(self._prefill_chunk) for demand in demands)
        limits = PassLimits(
            max_rows=self._runner.max_rows,
            prefill_chunk=self._prefill_chunk,
            num_free_pages=self.table.cache.pages.num_free,
            costs=self._runner.cost_model.costs if has_prefill else UNMEASURED,  # slow to fit
            jobs_wait=self._runner.role.jobs_wait,
            expects_rounds=any(not r.is_waiting and r.idle_s(now) < RUNNING_S for r in allowed),
        )
        return plan(demands, limits)
