"""One run from start to end. What it has measured is on record however it ends."""

from collections.abc import Callable

from specfleet.bench.lineup import open_lineup
from specfleet.bench.machine import describe_machine
from specfleet.bench.measure import Measuring
from specfleet.bench.plan import Plan
from specfleet.bench.record import Entrant, Record
from specfleet_common.settings import Settings


def new_record(plan: Plan, baseline: str) -> Record:
    kinds = {name: Entrant(kind="fleet") for name in plan.fleet_modes}
    kinds |= {name: Entrant(kind="transformers") for name in plan.stock_modes}
    return Record(
        workload=plan.workload.name,
        baseline=baseline,
        machine=describe_machine(),
        options={
            "concurrencies": plan.concurrencies,
            "requests": plan.num_requests,
            "repeats": plan.num_repeats,
            "max_tokens": max(body["max_tokens"] for body in plan.workload.bodies),
        },
        contenders={name: kinds.get(name) or Entrant(kind="peer") for name in plan.names},
        cases=plan.workload.cases,
        prefix_tokens=plan.prefix_tokens,
    )


async def run_session(
    settings: Settings, plan: Plan, record: Record, save: Callable[[], None]
) -> None:
    async with open_lineup(settings, plan) as lineup:
        for name, described in lineup.settings_of.items():
            record.contenders[name].settings = described
        record.notes += lineup.notes

        def after_turn() -> None:
            peaks = record.peak_memory_bytes
            for name, size in lineup.resident_bytes().items():
                peaks[name] = max(size, peaks.get(name, 0))
            save()

        await lineup.watch(Measuring(plan, lineup.contenders, record, after_turn).run())
        record.notes += [f"{member.name} left during the run" for member in await lineup.departed()]
        record.is_complete = True
