"""`specfleet simulate`: predicts the speed-up without a model."""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from specfleet.cli import flags
from specfleet.console.plotting import check_plot
from specfleet.simulate import options
from specfleet.simulate.tables import print_report


def _option(text: str, default: float) -> Any:
    """Makes an option that shows a default, yet is None if not given, so that a clash shows."""
    return Option(help=text, show_default=f"{default:g}")


def simulate(
    acceptance: Annotated[
        float | None,
        _option("The chance that a node's first candidate is accepted.", options.ACCEPTANCE),
    ] = None,
    accepted: Annotated[
        float | None, Option(help="Measured mean of accepted nodes a pass; sets --acceptance.")
    ] = None,
    depth: Annotated[
        float | None, _option("A chain's length; a mean may be fractional.", options.DEPTH)
    ] = None,
    nodes: Annotated[
        float | None, Option(help="Measured mean of nodes a tree at --depth; sets only the cost.")
    ] = None,
    branching: Annotated[
        str | None, Option(help="A tree instead of a chain: children a node by level, as 3,2,1.")
    ] = None,
    step_ms: Annotated[
        float | None, _option("One draft step; a level takes one.", options.STEP_MS)
    ] = None,
    draft_ms: Annotated[
        float | None, Option(help="Measured mean draft time a round; sets --step-ms.")
    ] = None,
    pass_ms: Annotated[
        float | None, _option("A target pass of one row, as in plain decoding.", options.PASS_MS)
    ] = None,
    row_ms: Annotated[
        float | None, _option("Each further row of a target pass.", options.ROW_MS)
    ] = None,
    verify_ms: Annotated[
        float | None, Option(help="Measured mean verify time a round; sets --row-ms.")
    ] = None,
    network_ms: Annotated[
        float, Option(help="To a worker and back; a round makes two trips, plain decoding one.")
    ] = 0.0,
    verification: Annotated[str, Option(help="The rule to predict: match or rejection.")] = "match",
    max_depth: Annotated[int, Option(help="The longest chain in the sweep.")] = 8,
    rounds: Annotated[int, Option(help="Rounds to simulate for the prediction.")] = 2000,
    samples: Annotated[
        int, Option(help="Outputs a rule for the distribution check; 0 skips it.")
    ] = 1000,
    seed: Annotated[int, Option(help="The same seed gives the same result.")] = 0,
    as_json: flags.AsJson = False,
    plot: flags.PlotFile = None,
) -> None:
    """Predict the speed-up, and check that answers keep the target's distribution."""
    shape = options.read_shape(depth, nodes, branching)
    chosen = options.Scenario(
        shape=shape,
        acceptance=options.read_acceptance(acceptance, accepted, shape),
        costs=options.read_costs(
            shape,
            step_ms=step_ms,
            draft_ms=draft_ms,
            pass_ms=pass_ms,
            row_ms=row_ms,
            verify_ms=verify_ms,
            network_ms=network_ms,
        ),
        rule=options.read_rule(verification),
        max_depth=max_depth,
        num_rounds=rounds,
        num_samples=samples,
        seed=seed,
    )
    if plot is not None:
        check_plot(plot)
    # torch takes seconds to import, which other commands and a bad option should not wait for.
    from specfleet.simulate.simulation import run_simulation

    report = run_simulation(chosen)
    if as_json:
        print(json.dumps(asdict(report), allow_nan=False))
    else:
        print_report(report)
    if plot is not None:
        from specfleet.simulate.plot import write_plot

        write_plot(report, plot)
