"""A simulation's report, for the terminal."""

from rich.console import Console
from rich.table import Table

from specfleet.console.terminal import plain_table
from specfleet.simulate.results import Exactness, Report

_NUM_OUTCOMES_SHOWN = 6


def print_report(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if checks := report.exactness:
        console.print(
            f"Output distribution: {checks[0].samples} samples a rule; "
            f"the likeliest of {len(checks[0].outcomes)} sequences",
            style="bold",
        )
        console.print(_distribution(checks))
        console.print()
    costs = report.costs
    given, best = report.prediction, report.best
    console.print(
        f"Speed: {report.verification}, acceptance {report.acceptance:.3f}, {report.rounds} rounds",
        style="bold",
    )
    console.print(
        f"Draft step {costs.step_ms:.4g} ms, target pass {costs.pass_ms:g} ms "
        f"+ {costs.row_ms:.3g} ms a row, network {costs.network_ms:g} ms"
    )
    console.print(_sweep(report))
    console.print(
        f"\nGiven ({given.shape}): {given.speedup:.2f}x plain decoding, "
        f"{given.tokens_per_s:.1f} tokens/s against {report.plain_tokens_per_s:.1f}"
    )
    console.print(f"A busy target needs {given.drafters_per_target:.2f} drafters")
    if best.speedup > 1:
        console.print(f"Best ({best.shape}): {best.speedup:.2f}x")
    else:
        console.print("No shape here beats plain decoding")


def _table(*headings: str) -> Table:
    """Makes a table whose later columns are numbers, which fold if the terminal is narrow."""
    table = plain_table(*headings)
    for column in table.columns[1:]:
        column.justify = "right"
    return table


def _distribution(checks: list[Exactness]) -> Table:
    first = checks[0]
    table = _table("tokens", "drafter", "target", *(check.verification for check in checks))
    for index, outcome in enumerate(first.outcomes[:_NUM_OUTCOMES_SHOWN]):
        shares = [outcome.draft, outcome.exact, *(c.outcomes[index].observed for c in checks)]
        table.add_row(" ".join(map(str, outcome.tokens)), *(f"{share:.3f}" for share in shares))
    table.add_section()
    distances = [first.draft_total_variation, 0, *(check.total_variation for check in checks)]
    table.add_row("total variation", *(f"{distance:.3f}" for distance in distances))
    table.add_row("  from luck alone", "", "", *(f"{c.noise_total_variation:.3f}" for c in checks))
    statistics = (f"{check.chi_square:.1f}" for check in checks)
    table.add_row(f"chi-square ({first.degrees_of_freedom} df)", "", "", *statistics)
    table.add_row("p-value", "", "", *(f"{check.p_value:.3g}" for check in checks))
    return table


def _sweep(report: Report) -> Table:
    table = _table(
        "shape", "nodes", "tokens/pass", "formula", "round ms", "tokens/s", "speed-up", ""
    )
    for row in report.sweep:
        marks = {"given": row is report.prediction, "best": row is report.best and row.speedup > 1}
        table.add_row(
            row.shape,
            f"{row.nodes:.3g}",
            f"{row.tokens_per_pass:.2f} ±{row.standard_error:.2f}",
            "" if row.closed_form is None else f"{row.closed_form:.2f}",
            f"{row.round_ms:.1f}",
            f"{row.tokens_per_s:.1f}",
            f"{row.speedup:.2f}x",
            " ".join(mark for mark, applies in marks.items() if applies),
        )
    return table
