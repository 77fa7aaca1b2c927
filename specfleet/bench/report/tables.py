"""A run's figures, for the terminal."""

from collections.abc import Callable
from dataclasses import astuple

from rich.table import Table

from specfleet.bench.record import Record
from specfleet.bench.report.summary import Figure, Row, Summary
from specfleet.console.terminal import plain_console, plain_table, printable

Columns = dict[str, Callable[[Row], str]]


def print_report(record: Record, summary: Summary) -> None:
    console = plain_console()

    def say(text: str, style: str | None = None) -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    def show(title: str, rows: list[Row], columns: Columns) -> None:
        if rows:
            console.print()
            say(title, "bold")
            console.print(_table(rows, columns))

    machine = record.machine
    rows = summary.rows
    hardware = [*record.of_targets("gpu"), f"{machine.get('cpu')}, {machine.get('cores')} cores"]
    say(f"{record.workload} on {'; '.join(hardware)}", "bold")
    show(f"Speed, against {record.baseline}", rows, _speed(record))
    if any(row.concurrency > 1 for row in rows):
        show(f"Throughput, against {record.baseline}", rows, _THROUGHPUT)
    show("Latency, ms", rows, _LATENCY)
    show("A round, ms", [row for row in rows if row.round], _ROUND)
    console.print()
    for lead in summary.leads:
        say(
            f"{lead.contender} against {lead.rival}, the fastest of its kind: "
            f"decode {_ratio(lead.decode_ratio)}, request {_ratio(lead.request_ratio)}, "
            f"first token {_ratio(lead.first_token_ratio)}"
        )
    if prefix := summary.prefix:
        say(
            f"First token after a prefix of {record.prefix_tokens}: {_ms(prefix.cold_s)} ms cold, "
            f"{_ms(prefix.repeated_s)} ms repeated ({_ratio(prefix.ratio)}), "
            f"{prefix.cached_tokens} tokens cached"
        )
    if sizes := [f"{name} {size / 1e9:.2f}" for name, size in record.peak_memory_bytes.items()]:
        say(f"Peak memory, GB: {', '.join(sizes)}")
    for line in summary.cautions + summary.problems:
        say(f"Note: {line}", "yellow")


def _table(rows: list[Row], columns: Columns) -> Table:
    if any(row.concurrency > 1 for row in rows):
        columns = {"at once": lambda row: str(row.concurrency)} | columns
    table = plain_table("contender", *(f">{title}" for title in columns))
    for row in rows:
        table.add_row(printable(row.contender), *(cell(row) for cell in columns.values()))
    return table


def _number(value: Figure, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def _ratio(value: Figure) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _ms(seconds: Figure) -> str:
    return "-" if seconds is None else f"{1000 * seconds:.1f}"


def _agreement(row: Row) -> str:
    return f"{row.compared - len(row.differing)}/{row.compared}" if row.compared else "-"


def _speed(record: Record) -> Columns:
    return {
        "decode\ntokens/s": lambda row: _number(row.decode_rate),
        "decode\nratio": lambda row: _ratio(row.decode_ratio),
        "request\ns": lambda row: _number(row.request_s),
        "request\nratio": lambda row: _ratio(row.request_ratio),
        "tokens\na pass": lambda row: _number(row.tokens_a_pass),
        "forced": lambda row: _number(row.forced_share, ".0%"),
        f"same as\n{printable(record.reference)}": _agreement,
    }


def _round_part(index: int) -> Callable[[Row], str]:
    return lambda row: _number(astuple(row.round)[index] if row.round else None, ".1f")


_THROUGHPUT: Columns = {
    "requests": lambda row: str(row.requests),
    "tokens": lambda row: str(row.tokens),
    "tokens/s": lambda row: _number(row.throughput),
    "ratio": lambda row: _ratio(row.throughput_ratio),
    "ratio to\n1 at once": lambda row: _ratio(row.throughput_ratio_to_one),
}
_LATENCY: Columns = {
    "first token\np50": lambda row: _ms(row.first_token_p50_s),
    "first token\np99": lambda row: _ms(row.first_token_p99_s),
    "between\np50": lambda row: _ms(row.between_tokens_p50_s),
    "between\np99": lambda row: _ms(row.between_tokens_p99_s),
}
_ROUND: Columns = {
    title: _round_part(index)
    for index, title in enumerate(("whole", "draft", "pass", "queue", "orchestrator"))
}
