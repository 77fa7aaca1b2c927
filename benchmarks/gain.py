"""The gain that `top` and `trace` estimate, beside the one that `specfleet bench` measures.

python -m benchmarks.gain [--requests 12] [--max-tokens 48] [--concurrency 1] [--stand-ins]

The fleet takes its settings from the environment, as in SPECFLEET_TARGET_QUANTIZE=int4.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.fleet_costs import LINK_S, PAIRS, fleet_of, write_model
from specfleet.bench.measure import measure, new_record
from specfleet.bench.plan import RunPlan
from specfleet.bench.report.summary import Row, summarise
from specfleet.bench.workload import SHIPPED, Workload, read_workload
from specfleet.local import signals
from specfleet.local.launcher import local_fleet
from specfleet.trace import reading
from specfleet.trace.profiles import profile_of
from specfleet_common.errors import FatalError
from specfleet_common.settings import Settings, load_settings
from specfleet_common.telemetry.logs import configure_logging

_EXPORT_S = 30


def plan_of(workload: Workload, concurrency: int, num_requests: int) -> RunPlan:
    return RunPlan(
        workload=workload,
        modes=["auto", "plain"],
        peers={},
        concurrencies=[concurrency],
        num_requests=num_requests,
        num_repeats=1,
        prefix_tokens=None,
        num_drafts=1,
        transformers_dtype="float32",
        timeout_s=900,
    )


async def run(settings: Settings, plan: RunPlan) -> tuple[Row, float]:
    """Gives the benchmark's row for `auto`, and the estimate from the same requests' spans."""
    assert settings.trace_file
    record, started_ns = new_record(plan, plan.modes[-1]), time.time_ns()
    await measure(settings, plan, record, lambda: None)
    summary = summarise(record)
    if summary.problems:
        raise FatalError(summary.problems[0])
    row = next(row for row in summary.rows if row.contender == "auto")
    num_warm_ups = len(plan.workload.warm_up())
    async with asyncio.timeout(_EXPORT_S):
        while True:
            spans = [
                span
                for span in reading.requests(settings.trace_file)
                if span.start_ns > started_ns and span.attributes["specfleet.speculation"] == "auto"
            ]
            if len(spans) == num_warm_ups + row.requests:
                return row, profile_of(spans[num_warm_ups:])[0].gain or 0.0
            await asyncio.sleep(0.2)


async def compare(settings: Settings, plans: dict[str, RunPlan]) -> None:
    """Plain requests teach the target what a plain pass costs, and a user's fleet sees none.

    So each workload is first run without them. That run's true gain may differ, as the fleet is
    still learning what to guess; its tokens a pass show that.
    """
    alone = [await run(settings, replace(plan, modes=["auto"])) for plan in plans.values()]
    for (name, plan), (first, first_estimate) in zip(plans.items(), alone, strict=True):
        row, estimate = await run(settings, plan)
        if not (measured := row.decode_ratio):
            raise FatalError("the answers ended with their first pass; raise --max-tokens")
        print(f"{name}: measured {measured:.2f}x")
        report("in that run", estimate, measured, row)
        report("before any plain request", first_estimate, measured, first)


def report(when: str, estimate: float, measured: float, row: Row) -> None:
    figures = f"{estimate:.2f}x, {estimate / measured - 1:+.0%}"
    print(f"  estimated {when}: {figures}, at {row.tokens_a_pass:.2f} tokens a pass", flush=True)


async def with_models(base: Settings, options: argparse.Namespace) -> None:
    sizes = options.concurrency, options.requests
    plans = {name: plan_of(read_workload(name, options.max_tokens), *sizes) for name in SHIPPED}
    async with local_fleet(base) as fleet:
        await fleet.watch(compare(fleet.settings, plans))


async def with_stand_ins(base: Settings, folder: Path, options: argparse.Namespace) -> None:
    """Passes only sleep, so a busy machine hardly matters."""
    write_model(str(folder))
    base = base.model_copy(
        update={"target": load_settings({"target.model_name": str(folder)}).target}
    )
    texts: dict[str, dict[str, object]] = {
        "text": {"ignore_eos": True},
        "forced text": {"regex": '("[a-z]{6}", "then": ){40}'},
    }
    plans = {}
    for name, fields in texts.items():
        lines = (json.dumps({"prompt_token_ids": [7] * (8 + n)} | fields) for n in range(16))
        (file := folder / "workload.jsonl").write_text("\n".join(lines))
        workload = read_workload(str(file), options.max_tokens)
        plans[name] = plan_of(workload, options.concurrency, options.requests)
    (quick_step, quick_pass), (step, slow_pass) = PAIRS.values()
    cases = {
        "in turns": (slow_pass, step, 0.0, "never"),
        "drafting ahead, from afar": (quick_pass, quick_step, LINK_S, "always"),
    }
    for case, (verify, draft, link_s, ahead) in cases.items():
        async with fleet_of(base, [verify], [draft], link_s, draft_ahead=ahead) as fleet:
            named = {f"{case}, {name}": plan for name, plan in plans.items()}
            await compare(fleet.settings, named)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--stand-ins", action="store_true", help="workers whose passes only sleep")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        base = load_settings({"trace_file": Path(folder, "spans.jsonl"), "log_level": "warning"})
        base = base.model_copy(update={"redis_url": None})
        configure_logging(base)
        if options.stand_ins:
            await with_stand_ins(base, Path(folder), options)
        else:
            await with_models(base, options)


if __name__ == "__main__":
    try:
        signals.run(main())
    except FatalError as error:
        sys.exit(f"error: {error}")
