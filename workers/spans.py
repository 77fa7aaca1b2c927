"""A span for each job on a worker, under the orchestrator's span that sent it."""

from opentelemetry.trace import Span, StatusCode, Tracer

from common.messages import Failed, Header, Job, Release, Reply
from common.telemetry import context_of


class JobSpans:
    def __init__(self, tracer: Tracer, role: str, worker: str) -> None:
        self._tracer, self._name, self._worker = tracer, f"{role} job", worker
        self._open: dict[tuple[str, str], Span] = {}

    def received(self, message: Header) -> None:
        key = (message.owner, message.request)
        if isinstance(message, Job | Release) and (superseded := self._open.pop(key, None)):
            superseded.end()
        if isinstance(message, Job) and _is_sampled(message.traceparent):
            self._open[key] = self._tracer.start_span(
                self._name,
                context_of(message.traceparent),
                attributes={
                    "specfleet.round": message.round,
                    "specfleet.worker": self._worker,
                    "specfleet.tokens": len(message.tokens),
                },
            )

    def replied(self, reply: Reply) -> None:
        if span := self._open.pop((reply.owner, reply.request), None):
            if isinstance(reply, Failed):
                span.set_status(StatusCode.ERROR, reply.reason)
            span.end()


def _is_sampled(traceparent: str) -> bool:
    """Reads the lowest flag bit, which is cheaper than making a span that is then dropped."""
    return traceparent.endswith(tuple("13579bdf"))
