"""Spans for a worker's jobs and passes, under the spans of the requests that they serve."""

import time
from dataclasses import dataclass, field

from opentelemetry import trace
from opentelemetry.trace import Link, SpanKind, StatusCode, Tracer

from specfleet_common.protocol.messages import Failed, Header, Job, Release, Reply
from specfleet_common.telemetry.tracing import context_of, is_sampled
from specfleet_workers.scheduler.records import Pass, RequestKey, key_of

# A long prompt takes hundreds of passes. Its `prefill` span covers them all.
_MAX_PASS_SPANS = 16


@dataclass
class _Work:
    """A traced job that has not ended, and its passes so far."""

    job: Job
    received_ns: int
    passes: list[Pass] = field(default_factory=list)
    hosted: list[Pass] = field(default_factory=list)  # those whose span goes under this job's
    prefill: list[Pass] = field(default_factory=list)
    num_prefill_rows: int = 0


class JobSpans:
    """The spans of a worker's jobs.

    They are made when a job ends, the parent first, so a killed worker leaves no orphan.
    """

    def __init__(self, tracer: Tracer, role: str, worker: str) -> None:
        self._tracer = tracer
        self._name = f"{role} job"
        self._worker = worker
        self._open: dict[RequestKey, _Work] = {}

    def received(self, message: Header) -> None:
        key = key_of(message)
        if isinstance(message, Job | Release) and (work := self._open.get(key)):
            if type(message) is type(work.job) and message.round == work.job.round:
                return  # sent again, while the work goes on
            self._record(self._open.pop(key), None)
        if isinstance(message, Job) and is_sampled(message.traceparent):
            self._open[key] = _Work(message, time.time_ns())

    def passed(self, done: Pass) -> None:
        """Notes a pass for each traced job in it. The first that has room hosts its span."""
        if not self._open:
            return
        is_hosted = False
        for job, num_rows, is_prefill in done.parts:
            if not (work := self._open.get(key_of(job))):
                continue
            if is_prefill or not (job.base or work.passes):
                work.prefill.append(done)
                work.num_prefill_rows += num_rows
            work.passes.append(done)
            if not is_hosted and len(work.hosted) < _MAX_PASS_SPANS:
                work.hosted.append(done)
                is_hosted = True

    def replied(self, reply: Reply) -> None:
        key = key_of(reply)
        if (work := self._open.get(key)) and work.job.round == reply.round:
            self._record(self._open.pop(key), reply)

    def _record(self, work: _Work, reply: Reply | None) -> None:
        job, passes = work.job, work.passes
        now_ns = time.time_ns()
        attributes: dict[str, str | float] = {
            "specfleet.round": job.round,
            "specfleet.worker": self._worker,
            "specfleet.tokens": len(job.tokens),
            "specfleet.outcome": type(reply).__name__.lower() if reply else "superseded",
            "specfleet.wait_ms": ((passes[0].started_ns if passes else now_ns) - work.received_ns)
            / 1e6,
            "specfleet.passes": len(passes),
            "specfleet.pass_ms": sum(one.ended_ns - one.started_ns for one in passes) / 1e6,
            "specfleet.batch_size": max((len(one.parts) for one in passes), default=0),
        }
        start = self._tracer.start_span
        request = context_of(job.traceparent)
        span = start(self._name, request, SpanKind.CONSUMER, attributes, None, work.received_ns)
        if isinstance(reply, Failed):
            span.set_status(StatusCode.ERROR, "the job failed")  # its reason may quote a grammar
        span.end(now_ns)
        parent = trace.set_span_in_context(span)
        if chunks := work.prefill:
            sizes = {"specfleet.rows": work.num_prefill_rows, "specfleet.passes": len(chunks)}
            prefill = start("prefill", parent, attributes=sizes, start_time=chunks[0].started_ns)
            prefill.end(chunks[-1].ended_ns)
        for one in work.hosted:
            sizes = {"specfleet.rows": one.num_rows, "specfleet.batch_size": len(one.parts)}
            served = (trace.get_current_span(context_of(p.job.traceparent)) for p in one.parts)
            links = [Link(other.get_span_context()) for other in served]
            start("pass", parent, SpanKind.INTERNAL, sizes, links, one.started_ns).end(one.ended_ns)
