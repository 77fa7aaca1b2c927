"""A trace as a waterfall in the terminal, and a list of requests to choose one from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.text import Text

from specfleet.console.terminal import plain_console, plain_table, printable
from specfleet.trace import reading
from specfleet.trace.explanation import explain
from specfleet.trace.profiles import profile_of
from specfleet.trace.reading import REQUEST_ID, requests, trace_of
from specfleet_common.telemetry.span_file import SpanRecord

_COLOURS = {"gateway": "magenta", "orchestrator": "cyan", "draft": "green", "target": "yellow"}
# The attributes that a span's line notes, each with a value that goes without saying.
_NOTED = {"nodes": 0, "accepted": 0, "forced": 0, "rows": 0, "passes": 1, "batch_size": 1}
_STEPS = ("queue", "prepare", "route", "draft", "graft", "verify", "commit")


def print_timeline(file: Path, wanted: str | None) -> None:
    """Prints a request or a trace. With none named, it lists the requests, unless there is one."""
    console = plain_console()
    if wanted is None and len(ended := requests(file)) != 1:
        console.print(_overview(ended))
        waits = (
            s for name in ('"queue"', '"prepare"') for s in reading.spans(file, name, quiet=True)
        )
        _print_explanation(console, [*ended, *(s for s in waits if s.name != "request")])
    else:
        spans = trace_of(file, ended[0].trace_id if wanted is None else wanted)
        console.print(_timeline(spans, console.width))
        _print_explanation(console, spans)


def _print_explanation(console: Console, spans: Iterable[SpanRecord]) -> None:
    profile, setup = profile_of(spans)
    if profile.total_s > 0:
        console.print(Group("", explain(profile, setup)))


def _overview(ended: list[SpanRecord]) -> RenderableType:
    if not ended:
        return Text("no request has ended yet; give a trace id to see one that runs")
    table = plain_table("request", "sent", "outcome", ">tokens", ">first ms", ">total ms", "trace")
    for span in ended:
        first = [event.time_ns for event in span.events if event.name == "first token"]
        table.add_row(
            printable(str(span.attributes[REQUEST_ID])),
            f"{datetime.fromtimestamp(span.start_ns / 1e9):%H:%M:%S}",
            _outcome(span),
            printable(str(span.attributes.get("gen_ai.usage.output_tokens", ""))),
            f"{(first[0] - span.start_ns) / 1e6:.0f}" if first else "",
            f"{span.duration_ms:.0f}",
            printable(span.trace_id[:8]),
        )
    return table


def _timeline(spans: list[SpanRecord], width: int) -> RenderableType:
    start_ns = min(span.start_ns for span in spans)
    total_ns = max(1, max(span.end_ns for span in spans) - start_ns)
    num_cells = max(10, min(48, width - 88))
    table = plain_table("span", ">round", ">at ms", ">took ms", "", "")
    table.columns[0].no_wrap = table.columns[4].no_wrap = True

    def bar(from_ns: int, to_ns: int, mark: str) -> str:
        first = max(0, min(num_cells - 1, num_cells * (from_ns - start_ns) // total_ns))
        length = round(num_cells * (to_ns - from_ns) / total_ns)
        return " " * first + (mark * min(length, num_cells - first) or "▏")

    for depth, span in _in_order(spans):
        colour = "red" if span.error else _COLOURS.get(span.service.rpartition("-")[2], "")
        table.add_row(
            "  " * depth + printable(span.name),
            printable(str(span.attributes.get("specfleet.round", ""))),
            f"{(span.start_ns - start_ns) / 1e6:.1f}",
            f"{span.duration_ms:.1f}",
            Text(bar(span.start_ns, span.end_ns, "█"), colour),
            _notes(span),
        )
        for event in span.events:
            at_ns = event.time_ns
            name = "  " * depth + f"  · {printable(event.name)}"
            table.add_row(name, "", f"{(at_ns - start_ns) / 1e6:.1f}", "", bar(at_ns, at_ns, ""))
    return Group(table, "", *map(Text, _summary(spans)))


def _in_order(spans: list[SpanRecord]) -> Iterator[tuple[int, SpanRecord]]:
    """Yields spans with their depths, parents first. Passes are left out: their job sums them."""
    ids = {span.span_id for span in spans}
    children: defaultdict[str | None, list[SpanRecord]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start_ns, reverse=True):
        if span.name != "pass":
            children[span.parent_id if span.parent_id in ids else None].append(span)
    stack = [(0, span) for span in children.pop(None, [])]
    while stack:
        depth, span = stack.pop()
        yield depth, span
        stack += [(depth + 1, child) for child in children.pop(span.span_id, [])]


def _notes(span: SpanRecord) -> str:
    values = {key.removeprefix("specfleet."): value for key, value in span.attributes.items()}
    unusual = [key for key, usual in _NOTED.items() if values.get(key) and values[key] != usual]
    notes = [f"{key.removesuffix('_size')} {values[key]}" for key in unusual]
    if isinstance(wait_ms := values.get("wait_ms"), float) and wait_ms >= 10:
        notes.append(f"waited {wait_ms:.0f} ms")
    if "last_round" in values:
        notes.insert(0, f"{values.get('first_round')} to {values['last_round']}")
    return printable(", ".join([span.error, *notes] if span.error else notes))


def _summary(spans: list[SpanRecord]) -> Iterator[str]:
    yield f"trace {printable(spans[0].trace_id)}"
    for span in spans:
        if (name := span.attributes.get(REQUEST_ID)) is not None:
            tokens = span.attributes.get("gen_ai.usage.output_tokens", 0)
            yield printable(
                f"request {name}: {_outcome(span)}, {tokens} tokens in {span.duration_ms:.0f} ms"
            )
    spent: Counter[str] = Counter()
    for span in spans:
        for step in _STEPS:
            summed = span.attributes.get(f"specfleet.{step}_ms") if span.name == "rounds" else None
            ms = span.duration_ms if span.name == step else summed
            spent[step] += round(1000 * ms) if isinstance(ms, int | float) else 0
    spent["queue"] -= spent["prepare"]  # which happens within it
    if parts := [f"{step} {us / 1000:.0f} ms" for step, us in spent.most_common() if us > 500]:
        yield f"spent in {', '.join(parts)}"


def _outcome(span: SpanRecord) -> str:
    reasons = span.attributes.get("gen_ai.response.finish_reasons")
    return printable(span.error or str(reasons[0] if isinstance(reasons, list) else reasons))
