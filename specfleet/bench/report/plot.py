"""One picture of one or several runs, with a panel for each."""

import math
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specfleet.bench.record import Record
from specfleet.bench.report.summary import Row, summarise
from specfleet.console.plotting import save_figure
from specfleet.console.terminal import printable
from specfleet_common.errors import FatalError

_COLOURS = {"fleet": "tab:blue", "transformers": "tab:orange", "peer": "tab:gray"}


def write_plot(runs: list[tuple[str, Record]], path: Path) -> None:
    """Draws the runs, each in a panel under the title that it comes with."""
    drawn = [(title, record, summarise(record)) for title, record in runs]
    if not (drawn := [run for run in drawn if run[2].rows or run[2].prefix]):
        raise FatalError("--plot: there are no figures to draw")
    num_columns = min(len(drawn), 2 if len(drawn) == 4 else 3)
    num_rows = math.ceil(len(drawn) / num_columns)
    with rc_context({"text.parse_math": False}):  # a `$` in a name is a dollar sign
        figure = Figure(figsize=(5.6 * num_columns, 3.8 * num_rows), layout="constrained")
        for number, (title, record, summary) in enumerate(drawn, 1):
            panel = figure.add_subplot(num_rows, num_columns, number)
            panel.set_title(printable(title))
            panel.spines[["top", "right"]].set_visible(False)
            if len({row.concurrency for row in summary.rows}) > 1:
                _draw_throughput(panel, summary.rows)
            elif summary.rows:
                _draw_decode_rates(panel, record, summary.rows)
            elif prefix := summary.prefix:
                bars = panel.bar(["cold", "repeated"], [prefix.cold_s, prefix.repeated_s])
                panel.bar_label(bars, fmt="%.2f")
                panel.set_ylabel(f"first token after a prefix of {record.prefix_tokens}, s")
        save_figure(figure, path)


def _draw_decode_rates(panel: Axes, record: Record, rows: list[Row]) -> None:
    rows = sorted(rows, key=lambda row: row.decode_rate or 0)
    bars = panel.barh(
        [printable(row.contender) for row in rows],
        [row.decode_rate or 0 for row in rows],
        color=[_COLOURS[record.contenders[row.contender].kind] for row in rows],
    )
    ratios = [f"{row.decode_ratio:.2f}x" if row.decode_ratio else "" for row in rows]
    panel.bar_label(bars, ratios, padding=3)
    panel.margins(x=0.15)
    panel.set_xlabel(f"decode rate at concurrency {rows[0].concurrency}, tokens/s")


def _draw_throughput(panel: Axes, rows: list[Row]) -> None:
    # Evenly spaced, since levels tend to grow by a factor.
    levels = sorted({row.concurrency for row in rows})
    for name in dict.fromkeys(row.contender for row in rows):
        rates = {row.concurrency: row.throughput for row in rows if row.contender == name}
        panel.plot([rates.get(level) or math.nan for level in levels], "o-", label=printable(name))
    panel.set_xticks(range(len(levels)), map(str, levels))
    panel.set(xlabel="requests at once", ylabel="throughput, tokens/s", ylim=(0, None))
    panel.grid(alpha=0.25)
    panel.legend(fontsize="small")
