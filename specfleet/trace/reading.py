"""Finds spans in a trace file, a line at a time, since a file can hold millions."""

import re
from collections.abc import Iterator
from pathlib import Path

import structlog
from pydantic import ValidationError

from specfleet.console.files import fatal_on_os_error
from specfleet_common.errors import FatalError, did_you_mean, quote
from specfleet_common.telemetry.span_file import SpanRecord

REQUEST_ID = "specfleet.request"

log = structlog.get_logger()


def check(file: Path) -> None:
    """Fails unless the file can be read and holds a span."""
    if next(spans(file, quiet=True), None) is None:
        raise FatalError(f"{file} holds no spans; roles write them when given --trace-file")


def spans(file: Path, containing: str = "", *, quiet: bool = False) -> Iterator[SpanRecord]:
    """Yields the spans whose lines contain the text. A line that a kill cut short is skipped."""
    needle = containing.encode()
    bad_lines = []
    with fatal_on_os_error(f"cannot read {file}"):
        lines = file.open("rb")
    with lines:
        for number, line in enumerate(lines, 1):
            if needle in line and line.strip():
                try:
                    yield SpanRecord.model_validate_json(line)
                except ValidationError:
                    bad_lines.append(number)
    if bad_lines and not quiet:
        log.warning("skipped lines that are no spans", count=len(bad_lines), first=bad_lines[0])


def requests(file: Path) -> list[SpanRecord]:
    """Lists the spans of the requests that have ended, in the order in which they were sent."""
    found = (span for span in spans(file, f'"{REQUEST_ID}"') if REQUEST_ID in span.attributes)
    return sorted(found, key=lambda span: span.start_ns)


def trace_of(file: Path, wanted: str) -> list[SpanRecord]:
    """Finds the spans of the latest request of that id, or else those of a whole trace."""
    ended = requests(file)
    by_id = {str(span.attributes[REQUEST_ID]): span for span in ended}
    # The gateway answers with a request's id behind its API's prefix.
    bare = re.sub("^((chat)?cmpl-|resp_|msg_)", "", wanted)
    if request := by_id.get(wanted) or by_id.get(bare):
        others = {span.span_id for span in ended if span.span_id != request.span_id}
        found = [s for s in spans(file, request.trace_id) if s.trace_id == request.trace_id]
        while dropped := [s for s in found if s.span_id in others or s.parent_id in others]:
            others |= {span.span_id for span in dropped}
            found = [span for span in found if span.span_id not in others]
        return found
    start = wanted.lower() if wanted.isascii() and len(wanted) >= 4 else None
    found = [s for s in spans(file, start) if s.trace_id.startswith(start)] if start else []
    if not found:
        hint = did_you_mean(wanted, list(by_id)[-1000:])
        raise FatalError(f"{file} has no ended request or trace {quote(wanted)}{hint}")
    if len({span.trace_id for span in found}) > 1:
        raise FatalError(f"several trace ids start with {quote(wanted)}; give more of it")
    return found
