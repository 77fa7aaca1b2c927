"""Spans in a file, one JSON object a line. Every process of a fleet can append to the same one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import SpanContext, format_span_id, format_trace_id
from pydantic import BaseModel

from specfleet_common.errors import FatalError


class SpanId(BaseModel):
    """What names a span."""

    trace_id: str
    span_id: str


class EventRecord(BaseModel):
    """An event within a span."""

    name: str
    time_ns: int
    attributes: dict[str, Any] = {}


class SpanRecord(SpanId):
    """One line of the file."""

    parent_id: str | None = None
    name: str
    service: str
    start_ns: int
    end_ns: int
    error: str | None = None
    attributes: dict[str, Any] = {}
    events: list[EventRecord] = []
    links: list[SpanId] = []

    @property
    def duration_ms(self) -> float:
        return (self.end_ns - self.start_ns) / 1e6


class FileExporter(SpanExporter):
    """An exporter that appends to the trace file."""

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser()
        try:
            self._append(b"")
        except OSError as error:
            raise FatalError(f"trace_file: cannot write {path}: {error.strerror}") from None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._append("".join(_record(span).model_dump_json() + "\n" for span in spans).encode())
        return SpanExportResult.SUCCESS

    def _append(self, lines: bytes) -> None:
        """Appends in one write, to keep processes' lines apart. Reopening allows rotation."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "ab") as file:
            file.write(lines)


def _record(span: ReadableSpan) -> SpanRecord:
    return SpanRecord(
        **_id(span.context).model_dump(),
        parent_id=_id(span.parent).span_id if span.parent else None,
        name=span.name,
        service=str(span.resource.attributes[SERVICE_NAME]),
        start_ns=span.start_time or 0,
        end_ns=span.end_time or 0,
        error=None if span.status.is_ok else span.status.description or "error",
        attributes=dict(span.attributes or {}),
        events=[
            EventRecord(name=e.name, time_ns=e.timestamp, attributes=dict(e.attributes or {}))
            for e in span.events
        ],
        links=[_id(link.context) for link in span.links],
    )


def _id(context: SpanContext) -> SpanId:
    return SpanId(
        trace_id=format_trace_id(context.trace_id), span_id=format_span_id(context.span_id)
    )
