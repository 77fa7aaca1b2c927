"""A simulation's report, as a picture."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from specfleet.console.plotting import save_figure
from specfleet.simulate.results import Exactness, Prediction, Report


def write_plot(report: Report, path: Path) -> None:
    num_panels = 3 if report.exactness else 2
    # Unlike pyplot, a bare figure never looks for a display.
    figure = Figure(figsize=(4.6 * num_panels, 4.2), layout="constrained")
    figure.suptitle(
        f"specfleet simulate: {report.verification}, acceptance {report.acceptance:.3f}"
    )
    panels = [figure.add_subplot(1, num_panels, number + 1) for number in range(num_panels)]
    _draw_tokens(panels[0], report)
    _draw_speedup(panels[1], report)
    if report.exactness:
        _draw_distribution(panels[2], report.exactness)
    for panel in panels:
        panel.set_ylim(bottom=0)
        panel.grid(alpha=0.25)
        panel.legend(fontsize="small")
    save_figure(figure, path)


def _families(report: Report) -> dict[str, list[Prediction]]:
    families = {"chain": [row for row in report.sweep if row.is_chain]}
    if trees := [row for row in report.sweep if not row.is_chain]:
        families[f"tree {trees[-1].shape}"] = trees
    return families


def _draw_tokens(panel: Axes, report: Report) -> None:
    for name, rows in _families(report).items():
        depths, tokens = [row.depth for row in rows], [row.tokens_per_pass for row in rows]
        errors = [row.standard_error for row in rows]
        panel.errorbar(depths, tokens, errors, fmt="o", label=f"{name}, simulated")
    known = {row.depth: row.closed_form for row in report.sweep if row.closed_form is not None}
    panel.plot(list(known), list(known.values()), color="gray", label="chain, closed form")
    panel.set(title="Tokens a target pass", xlabel="depth", ylabel="tokens")


def _draw_speedup(panel: Axes, report: Report) -> None:
    for name, rows in _families(report).items():
        panel.plot([row.depth for row in rows], [row.speedup for row in rows], "o-", label=name)
    panel.axhline(1, color="gray", linestyle="--", label="plain decoding")
    for name, row, marker in (("given", report.prediction, "ks"), ("best", report.best, "r*")):
        label = f"{name}: {row.shape}, {row.speedup:.2f}x"
        panel.plot(row.depth, row.speedup, marker, markersize=14, fillstyle="none", label=label)
    panel.set(title="Speed-up over plain decoding", xlabel="depth", ylabel="times as fast")
    panel.set_ylim(top=1.15 * max(1, report.best.speedup))


def _draw_distribution(panel: Axes, checks: list[Exactness]) -> None:
    outcomes = checks[0].outcomes
    ranks = range(1, len(outcomes) + 1)
    panel.bar(ranks, [o.exact for o in outcomes], color="lightgray", label="target, exact")
    panel.plot(ranks, [o.draft for o in outcomes], "_", color="gray", label="drafter, exact")
    for check, marker in zip(checks, ("g.", "mx"), strict=True):
        label = f"{check.verification}, observed (p = {check.p_value:.2g})"
        panel.plot(ranks, [o.observed for o in check.outcomes], marker, label=label)
    panel.set(title="Output distribution", xlabel="sequence, by rank", ylabel="probability")
