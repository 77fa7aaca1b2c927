"""OpenTelemetry spans, and the `traceparent` that carries their context between processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace import Span, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from common.errors import FatalError, quote

_propagator = TraceContextTextMapPropagator()


@contextmanager
def tracing(role: str) -> Iterator[Tracer]:
    """With no endpoint, traces have ids and pass on the caller's choice, but go nowhere."""
    resource = Resource.create({SERVICE_NAME: f"specfleet-{role}"})
    exporter = _exporter()
    provider = TracerProvider(
        resource=resource.merge(OTELResourceDetector().detect()),
        sampler=None if exporter else ParentBased(ALWAYS_OFF),
        shutdown_on_exit=False,
    )
    if exporter:
        try:
            provider.add_span_processor(BatchSpanProcessor(exporter))
        except ValueError as error:
            raise FatalError(f"wrong OTEL_BSP_* variable: {error}") from None
    try:
        yield provider.get_tracer("specfleet")
    finally:
        provider.shutdown()


def traceparent_of(span: Span) -> str:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def context_of(traceparent: str | None) -> Context:
    return _propagator.extract({"traceparent": traceparent or ""}, Context())


def trace_id_of(span: Span) -> str:
    return trace.format_trace_id(span.get_span_context().trace_id)


def _exporter() -> SpanExporter | None:
    if not _otlp_variable("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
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
