"""A trace as a waterfall in the terminal, and a list of requests to choose one from."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from rich.console import Group, RenderableType
from rich.text import Text

from specfleet.console.terminal import plain_table, printable
from specfleet.trace.reading import REQUEST_ID
from specfleet_common.telemetry.span_file import SpanRecord

_COLOURS = {"gateway": "magenta", "orchestrator": "cyan", "draft": "green", "target": "yellow"}
_NOTED = ("nodes", "accepted", "forced", "rows", "passes", "batch_size")
_STEPS = ("queue", "prepare", "route", "draft", "graft", "verify", "commit")


def overview(requests: list[SpanRecord]) -> RenderableType:
    if not requests:
        return Text("no request has ended yet; give a trace id to see one that runs")
    table = plain_table("request", "sent", "outcome", ">tokens", ">first ms", ">total ms", "trace")
    for span in requests:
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


def timeline(spans: list[SpanRecord], width: int) -> RenderableType:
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
            at_ns, name = event.time_ns, "  " * depth + f"  · {printable(event.name)}"
            table.add_row(name, "", f"{(at_ns - start_ns) / 1e6:.1f}", "", bar(at_ns, at_ns, ""))
    return Group(table, "", *map(Text, _summary(spans)))


def _in_order(spans: list[SpanRecord]) -> Iterator[tuple[int, SpanRecord]]:
    """Parents first. Single passes are left out, as their job's line sums them up."""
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
    own = {key.removeprefix("specfleet."): value for key, value in span.attributes.items()}
    notes = [f"{key.removesuffix('_size')} {own[key]}" for key in _NOTED if own.get(key)]
    notes = [note for note in notes if note not in ("passes 1", "batch 1")]
    if isinstance(wait_ms := own.get("wait_ms"), float) and wait_ms >= 10:
        notes.append(f"waited {wait_ms:.0f} ms")
    if "last_round" in own:
        notes.insert(0, f"{own.get('first_round')} to {own['last_round']}")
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
