"""What a gateway shows of itself: metrics, and a span for each call."""

import time

import structlog
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, Tracer
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specfleet_common.telemetry.monitoring import SECONDS
from specfleet_common.telemetry.tracing import context_of, trace_id_of, traceparent_of


class GatewayObserver:
    """An ASGI app around another. Handlers find `request.state.traceparent` on every POST."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry, tracer: Tracer) -> None:
        self._app = app
        self._tracer = tracer
        self._calls = Counter(
            "specfleet_http_requests", "Calls answered.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "specfleet_http_request_seconds",
            "Time of a call, to its last byte.",
            ["route"],
            registry=registry,
            buckets=SECONDS,
        )
        self._open = Gauge("specfleet_http_requests_open", "Calls in progress.", registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status, started_at = 499, time.monotonic()  # as nginx counts a caller that left

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        span: Span = INVALID_SPAN
        ids = {}
        if scope["method"] == "POST":  # polling for health or models makes no traces
            caller = context_of(Headers(scope=scope).get("traceparent"))
            span = self._tracer.start_span("POST", caller, SpanKind.SERVER)
            scope.setdefault("state", {})["traceparent"] = traceparent_of(span) or None
            ids["trace"] = trace_id_of(span)
        try:
            with self._open.track_inprogress(), structlog.contextvars.bound_contextvars(**ids):
                await self._app(scope, receive, note_status)
        except Exception:
            status = 500
            raise
        finally:
            # The route's pattern: a label for each path that callers try would never end.
            route = getattr(scope.get("route"), "path", "other")
            self._calls.labels(route, status).inc()
            self._seconds.labels(route).observe(time.monotonic() - started_at)
            _end(span, route, status)


def _end(span: Span, route: str, status: int) -> None:
    span.update_name(f"POST {route}")
    span.set_attributes(
        {"http.request.method": "POST", "http.route": route, "http.response.status_code": status}
    )
    if status >= 500:
        span.set_status(StatusCode.ERROR)
    span.end()
