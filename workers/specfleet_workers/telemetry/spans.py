"""Spans for a worker's jobs and passes, under the spans of the requests that they serve."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from opentelemetry import trace
from opentelemetry.trace import Link, SpanKind, StatusCode, Tracer

from specfleet_common.protocol.messages import Failed, Header, Job, Release, Reply
from specfleet_common.telemetry.tracing import context_of, is_sampled

Part = tuple[Job, int, bool]  # a job in a pass, its rows, and whether they are a prefill's

# A long prompt takes hundreds of passes. Its `prefill` span covers them all.
_MAX_PASS_SPANS = 16


@dataclass(frozen=True)
class _Pass:
    started_ns: int
    ended_ns: int
    num_rows: int
    served: list[str]  # traceparents


@dataclass
class _Work:
    job: Job
    received_ns: int
    passes: list[_Pass] = field(default_factory=list)
    hosted: list[_Pass] = field(default_factory=list)  # those whose span goes under this job's
    prefill: list[_Pass] = field(default_factory=list)
    num_prefill_rows: int = 0


class JobSpans:
    """Spans are made when a job ends, the parent first, so a killed worker leaves no orphan."""

    def __init__(self, tracer: Tracer, role: str, worker: str) -> None:
        self._tracer, self._name, self._worker = tracer, f"{role} job", worker
        self._open: dict[tuple[str, str], _Work] = {}

    def received(self, message: Header) -> None:
        key = (message.owner, message.request)
        if isinstance(message, Job | Release) and (work := self._open.get(key)):
            if type(message) is type(work.job) and message.round == work.job.round:
                return  # sent again, while the work goes on
            self._record(self._open.pop(key), None)
        if isinstance(message, Job) and is_sampled(message.traceparent):
            self._open[key] = _Work(message, time.time_ns())

    def passed(self, parts: Sequence[Part], started_ns: int, ended_ns: int) -> None:
        if not self._open:
            return
        served = [job.traceparent for job, _, _ in parts]
        this = _Pass(started_ns, ended_ns, sum(rows for _, rows, _ in parts), served)
        is_hosted = False
        for job, num_rows, is_prefill in parts:
            if not (work := self._open.get((job.owner, job.request))):
                continue
            if is_prefill or not (job.base or work.passes):
                work.prefill.append(this)
                work.num_prefill_rows += num_rows
            work.passes.append(this)
            if not is_hosted and len(work.hosted) < _MAX_PASS_SPANS:
                work.hosted.append(this)
                is_hosted = True

    def replied(self, reply: Reply) -> None:
        key = (reply.owner, reply.request)
        if (work := self._open.get(key)) and work.job.round == reply.round:
            self._record(self._open.pop(key), reply)

    def _record(self, work: _Work, reply: Reply | None) -> None:
        job, passes, now_ns = work.job, work.passes, time.time_ns()
        attributes: dict[str, str | float] = {
            "specfleet.round": job.round,
            "specfleet.worker": self._worker,
            "specfleet.tokens": len(job.tokens),
            "specfleet.outcome": type(reply).__name__.lower() if reply else "superseded",
            "specfleet.wait_ms": ((passes[0].started_ns if passes else now_ns) - work.received_ns)
            / 1e6,
            "specfleet.passes": len(passes),
            "specfleet.pass_ms": sum(one.ended_ns - one.started_ns for one in passes) / 1e6,
            "specfleet.batch_size": max((len(one.served) for one in passes), default=0),
        }
        start, request = self._tracer.start_span, context_of(job.traceparent)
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
            sizes = {"specfleet.rows": one.num_rows, "specfleet.batch_size": len(one.served)}
            links = [
                Link(trace.get_current_span(context_of(traceparent)).get_span_context())
                for traceparent in one.served
            ]
            start("pass", parent, SpanKind.INTERNAL, sizes, links, one.started_ns).end(one.ended_ns)
