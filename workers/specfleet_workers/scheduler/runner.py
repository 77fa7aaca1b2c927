"""Runs a planned pass, samples it, and confines a failure to the job that caused it."""

import time
from dataclasses import dataclass

import structlog

from specfleet_common.drafting.shape import mean_step
from specfleet_common.errors import FatalError, RequestError, first_line
from specfleet_common.protocol.messages import Failed, Reply, Verified, VerifyJob
from specfleet_common.telemetry.tracing import trace_id_in
from specfleet_workers.context import Context
from specfleet_workers.cost_model import CostModel
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.engine import Engine, is_out_of_memory, raise_if_fatal
from specfleet_workers.head_drafter import HeadDrafter
from specfleet_workers.role import Role, Task, reply_to
from specfleet_workers.scheduler.plan import Decision
from specfleet_workers.scheduler.records import Pass, PassPart
from specfleet_workers.scheduler.sampler import sample
from specfleet_workers.scheduler.table import HeldRequest, JobTable

# A broken device would look like an idle worker, and so attract every new request.
_MAX_FAILED_PASSES = 5

Chunks = dict[HeldRequest, Chunk]

log = structlog.get_logger()


@dataclass
class PassRunner:
    """The part of the scheduler that calls the role and the engine.

    What they raise fails one job, or shrinks the next pass. Only a `FatalError` gets out.
    """

    table: JobTable
    engine: Engine
    role: Role
    cost_model: CostModel
    max_rows: int  # of the next pass: halved by a failure, and slowly regained
    head: HeadDrafter | None = None
    num_failed_passes: int = 0  # in a row

    def begin(self, request: HeldRequest) -> None:
        """Turns the request's latest job into a task, which may reply at once."""
        job = request.latest
        try:
            if job.base + len(job.tokens) == 0:
                raise ValueError("the context is empty")
            request.task = self.role.begin(job, request.context, request.task)
            request.has_begun = True
            self.table.answer(request, request.task.start())
        except Exception as error:
            self._fail(request, error)

    def apply(
        self, decisions: list[Decision], requests: list[HeldRequest]
    ) -> tuple[Chunks, list[PassPart]]:
        """Evicts and reserves KV as planned, and lays out the pass."""
        chunks: Chunks = {}
        parts: list[PassPart] = []
        for place, num_rows, is_prefill, evicted, has_room in decisions:
            request = requests[place]
            sequence = request.sequence
            for victim, num_kept in evicted.items():
                requests[victim].sequence.evict(num_kept)
                self._go_without_room(requests[victim])
            if not (has_room and sequence.reserve(len(sequence.tree))):
                self._go_without_room(request)
            elif num_rows:
                chunks[request] = Chunk(sequence, min(num_rows, sequence.num_uncached))
                parts.append(PassPart(request.latest, num_rows, is_prefill))
        return chunks, parts

    def draft_ahead(self, requests: list[HeldRequest]) -> Chunks:
        """Lays out a pass for answered jobs that go on. Nobody waits, so nobody is evicted."""
        chunks: Chunks = {}
        for request in requests:
            if request.latest.ahead and request.task and not request.is_waiting:
                sequence = request.sequence
                try:
                    has_asked = not sequence.num_uncached and request.task.draft_ahead()
                    if has_asked and sequence.reserve(len(sequence.tree)):
                        chunks[request] = Chunk(sequence, 0)
                except Exception as error:
                    self._fail(request, error)
        return chunks

    def run(self, chunks: Chunks, parts: list[PassPart], started: float) -> Pass | None:
        """Runs one pass and answers the jobs that it ends. Its cost counts from `started`.

        Returns nothing if it failed, or only drafted ahead and so has no `parts`.
        """
        num_rows = sum(chunk.num_rows for chunk in chunks.values())
        started_ns = time.time_ns()
        try:
            outputs = self.engine.run(list(chunks.values()))
        except Exception as error:
            self._shrink(chunks, num_rows, error)
            return None
        self.num_failed_passes = 0
        self.max_rows = min(self.engine.max_rows, self.max_rows + 1 + self.max_rows // 16)
        pairs = zip(chunks, outputs, strict=True)
        rows = {request: logits for request, logits in pairs if request.task and len(logits)}
        sampled = sample(self.role, rows, self.engine.device)
        done = Pass(parts, num_rows, started_ns, time.time_ns())
        replies: dict[HeldRequest, Reply | None] = {}
        for request, finish in sampled.items():
            try:
                replies[request] = finish()
            except Exception as error:
                if is_out_of_memory(error) and request.open_task and request.sequence.tree:
                    self._drop_tree(request, request.open_task)
                else:
                    self._fail(request, error)
        seconds = time.perf_counter() - started
        if not (parts and all(part.is_prefill for part in parts)):  # whose rows need no logits
            # The levels that the device has drafted behind it were passes too.
            shapes = [request.task.levels for request in rows if request.task]
            self.cost_model.record(
                *mean_step(num_rows, shapes, seconds), has_prompt=any(p.is_prefill for p in parts)
            )
        left_jobs = self.table.count_missed(chunks)
        for request in chunks:
            request.busy_s += seconds
        with_trees = self._add_trees(replies)
        for request, reply in replies.items():
            self.table.answer(request, with_trees.get(request.context, reply), left_jobs=left_jobs)
        return done if parts else None

    def _add_trees(self, replies: dict[HeldRequest, Reply | None]) -> dict[Context, Verified]:
        """Has the head draft for the verdicts whose jobs ask for that."""
        asking = {
            request.context: (reply, job.head_limits)
            for request, reply in replies.items()
            if isinstance(job := request.latest, VerifyJob)
            and isinstance(reply, Verified)
            and job.head_limits
        }
        return self.head.add_trees(asking) if self.head and asking else {}

    def _shrink(self, chunks: Chunks, num_rows: int, error: Exception) -> None:
        """Halves the next pass, until it fits the memory or holds only the job at fault."""
        raise_if_fatal(error)
        first = next(iter(chunks))
        if not (task := first.open_task):
            for request in chunks:  # they were drafting ahead, and nobody waits for that
                request.task = None
            return
        if len(chunks) > 1 or (is_out_of_memory(error) and num_rows > 1):
            log.warning("a pass failed; trying fewer rows", rows=num_rows, cause=first_line(error))
            self.max_rows = max(1, num_rows // 2)
            if len(chunks) == 1 and chunks[first].nodes:
                self._drop_tree(first, task)
            return
        self.num_failed_passes += 1
        if self.num_failed_passes == _MAX_FAILED_PASSES:
            raise FatalError(f"every pass fails: {first_line(error)}") from error
        log.error("a pass failed", exc_info=error)
        self._fail(first, error)

    def _drop_tree(self, request: HeldRequest, task: Task) -> None:
        """Drops a tree that is too large. A target runs the root; a drafter gives what it has."""
        request.sequence.commit(len(request.sequence.tokens), [])
        if reply := task.without_room():
            self.table.answer(request, reply)
            request.task = None

    def _go_without_room(self, request: HeldRequest) -> None:
        if task := request.open_task:
            self.table.answer(request, task.without_room())

    def _fail(self, request: HeldRequest, error: Exception) -> None:
        """Answers with `Failed` and frees the request's KV, unless the fault is the worker's."""
        raise_if_fatal(error)
        request.sequence.evict()
        request.task = None
        job = request.latest
        reason = first_line(error)
        log.warning(
            "a job failed", request=job.request, trace=trace_id_in(job.traceparent), cause=reason
        )
        code = error.code if isinstance(error, RequestError) else "internal"
        failed = Failed(**reply_to(job, self.table.worker), reason=reason, code=code)
        self.table.answer(request, failed)
