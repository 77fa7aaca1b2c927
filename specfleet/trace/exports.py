"""Spans as JSON, CSV and Prometheus text."""

import csv
import json
from collections.abc import Iterable
from typing import TextIO

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from specfleet_common.telemetry.monitoring import SECONDS
from specfleet_common.telemetry.span_file import SpanRecord

_COLUMNS = ("trace_id", "span_id", "parent_id", "service", "name", "start_ns", "duration_ms")


def as_json(spans: Iterable[SpanRecord], stream: TextIO) -> None:
    stream.write("[")
    for number, span in enumerate(spans):
        fields = span.model_dump(mode="json") | {"duration_ms": span.duration_ms}
        stream.write(f"{',' if number else ''}\n{json.dumps(fields)}")
    stream.write("\n]\n")


def as_csv(spans: Iterable[SpanRecord], stream: TextIO) -> None:
    writer = csv.writer(stream)
    writer.writerow([*_COLUMNS, "error", "attributes", "events"])
    for span in spans:
        cells = [getattr(span, name) for name in (*_COLUMNS, "error")]
        events = json.dumps([event.model_dump() for event in span.events])
        writer.writerow([*map(_no_formula, cells), json.dumps(span.attributes), events])


def as_prometheus(spans: Iterable[SpanRecord], stream: TextIO) -> None:
    registry = CollectorRegistry()
    labels = ["service", "span"]
    seconds = Histogram(
        "specfleet_span_seconds", "Time of a span.", labels, registry=registry, buckets=SECONDS
    )
    errors = Counter("specfleet_span_errors", "Spans that failed.", labels, registry=registry)
    for span in spans:
        seconds.labels(span.service, span.name).observe(span.duration_ms / 1000)
        errors.labels(span.service, span.name).inc(span.error is not None)
    stream.write(generate_latest(registry).decode())


def _no_formula(cell: object) -> object:
    """Quotes a cell that starts like a formula, which a spreadsheet would run."""
    is_risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_risky else cell
