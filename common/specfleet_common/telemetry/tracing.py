"""OpenTelemetry spans, and the `traceparent` that carries their context between processes."""

import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

import structlog
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace import Span, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from specfleet_common.errors import FatalError, did_you_mean, first_line, quote
from specfleet_common.settings import Settings
from specfleet_common.telemetry.span_file import FileExporter

# A killed process loses the spans of this long. The SDK would wait five seconds.
_EXPORT_EVERY_MS = 1000
# How long an exit waits for a collector, unless that has failed recently.
_LAST_EXPORT_S = 2.0
_RECENT_S = 10.0
_WARN_EVERY_S = 300.0

log = structlog.get_logger()
_propagator = TraceContextTextMapPropagator()


@contextmanager
def tracing(role: str, settings: Settings) -> Iterator[Tracer]:
    """Gives a role its tracer. With no exporter, traces still have ids, but go nowhere."""
    sdk_log, problems = logging.getLogger("opentelemetry"), _Problems()
    sdk_log.handlers = [problems]
    sdk_log.propagate = False
    resource = Resource.create({SERVICE_NAME: f"specfleet-{role}", "process.pid": os.getpid()})
    to_file = [_batched(FileExporter(settings.trace_file))] if settings.trace_file else []
    processors = [*to_file, *map(_batched, _named_exporters())]
    provider = TracerProvider(
        resource=resource.merge(OTELResourceDetector().detect()),
        sampler=None if processors else ParentBased(ALWAYS_OFF),
        shutdown_on_exit=False,
    )
    for processor in processors:
        provider.add_span_processor(processor)
    try:
        yield provider.get_tracer("specfleet")
    finally:
        for processor in to_file:
            processor.force_flush()
        last_export = threading.Thread(target=provider.shutdown, daemon=True)
        last_export.start()
        deadline = time.monotonic() + _LAST_EXPORT_S
        while last_export.is_alive() and time.monotonic() < deadline and not problems.are_recent:
            last_export.join(0.02)


def traceparent_of(span: Span) -> str:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def context_of(traceparent: str | None) -> Context:
    return _propagator.extract({"traceparent": traceparent or ""}, Context())


def trace_id_of(span: Span) -> str:
    return trace.format_trace_id(span.get_span_context().trace_id)


def trace_id_in(traceparent: str) -> str:
    return traceparent[3:35]


def is_sampled(traceparent: str) -> bool:
    """Reads the lowest flag bit, which is cheaper than making a span that is then dropped."""
    return traceparent[-1:] in ("1", "3", "5", "7", "9", "b", "d", "f")


class _Problems(logging.Handler):
    """A handler for the SDK's log, which reports every try at a collector. We pass on a few."""

    _seen_at = _warned_at = -math.inf

    @property
    def are_recent(self) -> bool:
        return time.monotonic() - self._seen_at < _RECENT_S

    def emit(self, record: logging.LogRecord) -> None:
        self._seen_at = time.monotonic()
        if self._seen_at - self._warned_at >= _WARN_EVERY_S:
            self._warned_at = self._seen_at
            error = record.exc_info[1] if record.exc_info else None
            cause = first_line(error) if error else record.getMessage()
            log.warning("tracing has a problem", cause=cause[:300])


def _batched(exporter: SpanExporter) -> BatchSpanProcessor:
    delay_ms = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _EXPORT_EVERY_MS
    try:
        return BatchSpanProcessor(exporter, schedule_delay_millis=delay_ms)
    except ValueError as error:
        raise FatalError(f"wrong OTEL_BSP_* variable: {error}") from None


def _named_exporters() -> Iterator[SpanExporter]:
    for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().split(","):
        if (name := name.strip()) == "otlp":
            if _otlp_variable("ENDPOINT"):
                yield _otlp_exporter()
        elif name != "none":
            yield _installed_exporter(name)


def _installed_exporter(name: str) -> SpanExporter:
    installed = entry_points(group="opentelemetry_traces_exporter")
    for found in installed.select(name="zipkin_json" if name == "zipkin" else name):
        exporter: SpanExporter = found.load()()
        return exporter
    hint = "; pip install opentelemetry-exporter-zipkin-json" if name == "zipkin" else ""
    raise FatalError(
        f"OTEL_TRACES_EXPORTER: no exporter {quote(name)} is installed"
        + (hint or did_you_mean(name, installed.names))
    )


def _otlp_exporter() -> SpanExporter:
    protocol = _otlp_variable("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise FatalError(
        f"OTEL_EXPORTER_OTLP_PROTOCOL should be grpc or http/protobuf, got {quote(protocol)}"
    )


def _otlp_variable(name: str) -> str | None:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
