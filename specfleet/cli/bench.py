"""`specfleet bench`: measures a run, or reports saved ones."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from specfleet.bench.plan import (
    MODES,
    RunPlan,
    check_name,
    read_concurrencies,
    read_modes,
    read_peers,
)
from specfleet.bench.record import load_record
from specfleet.bench.report.reporter import Reporter
from specfleet.bench.report.summary import summarise
from specfleet.bench.workload import read_workload
from specfleet.cli import flags
from specfleet.console.terminal import printable
from specfleet.local import signals
from specfleet_common.errors import FatalError
from specfleet_common.settings import Settings


@flags.with_settings(flags.FLEET)
def bench(
    settings: Settings,
    workload: Annotated[
        str, Argument(help="A JSONL file of requests, or one that ships: chat or json.")
    ] = "chat",
    modes: Annotated[str, Option(help=f"Any of {', '.join(MODES)}.")] = "auto,plain",
    peer: Annotated[
        list[str] | None,
        Option(metavar="NAME=URL", help="An OpenAI-compatible base URL; repeatable."),
    ] = None,
    peer_body: Annotated[
        list[str] | None,
        Option(metavar="JSON", help="Extra fields for every peer, or NAME=JSON for one."),
    ] = None,
    peer_key_env: Annotated[
        list[str] | None,
        Option(metavar="NAME=VARIABLE", help="The variable that holds a peer's API key."),
    ] = None,
    transformers_dtype: Annotated[
        str, Option(help="float32, bfloat16, float16, or auto: the checkpoint's.")
    ] = "float32",
    baseline: Annotated[
        str | None, Option(help="Ratios are against it. Default: plain, or else the first.")
    ] = None,
    concurrency: Annotated[str, Option(help="Requests at once, as in 1,4,16,64.")] = "1",
    requests: Annotated[
        int | None,
        Option(min=0, max=10**6, help="At each concurrency, cycling the workload. Default: all."),
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="A cap for every request.")] = None,
    cache_salt: Annotated[
        str | None, Option(help="For requests that give none. Default: a new one for each.")
    ] = None,
    repeats: Annotated[int, Option(min=1, max=1000, help="Times to do it all.")] = 1,
    prefix: Annotated[
        int | None,
        Option(min=1, max=10**6, help="Also time a shared prefix of this many tokens."),
    ] = None,
    drafts: flags.PrivateDrafts = 1,
    timeout_s: Annotated[float, Option(help="A request fails after this long.")] = 900.0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object a run.")] = False,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Write that JSON here after every turn.")
    ] = None,
    plot: flags.PlotFile = None,
    load: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Report a saved run instead of measuring; repeatable."),
    ] = None,
) -> None:
    """Measure speed beside peers. With no Redis URL, start a private fleet for it."""
    if load and save:
        raise FatalError("--save writes a new run, and --load measures none")
    reporter = Reporter(as_json, save, plot)
    if load:
        _report_saved(load, baseline, reporter)
        return
    chosen = read_workload(workload, max_tokens, cache_salt)
    plan = RunPlan(
        workload=chosen,
        modes=read_modes(modes),
        peers=read_peers(peer or [], peer_body or [], peer_key_env or []),
        concurrencies=read_concurrencies(concurrency),
        num_requests=len(chosen.cases) if requests is None else requests,
        num_repeats=repeats,
        prefix_tokens=prefix,
        num_drafts=drafts,
        transformers_dtype=transformers_dtype,
        timeout_s=timeout_s,
    )
    default = "plain" if "plain" in plan.names else plan.names[0]
    _measure(settings, plan, check_name(baseline or default, plan.names, "--baseline"), reporter)


def _measure(settings: Settings, plan: RunPlan, baseline: str, reporter: Reporter) -> None:
    # Other commands should not wait for httpx to be imported.
    from specfleet.bench.measure import measure, new_record

    record = new_record(plan, baseline)
    try:
        signals.run(measure(settings, plan, record, lambda: reporter.save(record)))
    finally:
        if record.prefix_trials or any(turn.samples for turn in record.turns):
            reporter.save(record)
            reporter.show([(record.workload, record)])
    if found := summarise(record).problems:
        raise FatalError(printable(found[0]))


def _report_saved(files: list[Path], baseline: str | None, reporter: Reporter) -> None:
    runs = [(file.stem, load_record(file)) for file in files]
    if baseline:
        names = dict.fromkeys(name for _, record in runs for name in record.contenders)
        check_name(baseline, names, "--baseline")
    for _, record in runs:
        if baseline in record.contenders:
            record.baseline = baseline
    reporter.show(runs)
