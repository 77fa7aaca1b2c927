"""OpenTelemetry spans, and the `traceparent` that carries their context between processes."""

import logging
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

from common.errors import FatalError, did_you_mean, quote
from common.settings import Settings
from common.span_file import FileExporter

# A killed process loses the spans of this long. The SDK would wait five seconds.
_EXPORT_EVERY_MS = 1000
# What a collector that does not answer can add to a process's exit.
_LAST_EXPORT_S = 1.0
_WARN_EVERY_S = 300.0

log = structlog.get_logger()
_propagator = TraceContextTextMapPropagator()


@contextmanager
def tracing(role: str, settings: Settings) -> Iterator[Tracer]:
    """With no exporter, traces have ids and pass on the caller's choice, but go nowhere."""
    sdk_log = logging.getLogger("opentelemetry")
    sdk_log.handlers, sdk_log.propagate = [_RareWarnings()], False
    resource = Resource.create({SERVICE_NAME: f"specfleet-{role}", "process.pid": os.getpid()})
    # The file comes first, so that it is complete even if the collector holds up the exit.
    exporters: list[SpanExporter] = []
    if settings.trace_file:
        exporters.append(FileExporter(settings.trace_file))
    exporters += _named_exporters()
    provider = TracerProvider(
        resource=resource.merge(OTELResourceDetector().detect()),
        sampler=None if exporters else ParentBased(ALWAYS_OFF),
        shutdown_on_exit=False,
    )
    delay_ms = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else _EXPORT_EVERY_MS
    try:
        for exporter in exporters:
            provider.add_span_processor(
                BatchSpanProcessor(exporter, schedule_delay_millis=delay_ms)
            )
    except ValueError as error:
        raise FatalError(f"wrong OTEL_BSP_* variable: {error}") from None
    try:
        yield provider.get_tracer("specfleet")
    finally:
        last_export = threading.Thread(target=provider.shutdown, daemon=True)
        last_export.start()
        last_export.join(_LAST_EXPORT_S)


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


class _RareWarnings(logging.Handler):
    """The SDK reports every try at a collector that is down."""

    _quiet_until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY_S
            log.warning("tracing has a problem", cause=record.getMessage()[:300])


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
