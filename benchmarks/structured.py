"""What jump-forward, lookup and the drafter each add on constrained requests, in one run.

It starts three fleets, which take turns on each request. The exit code is 1 if any output
differs from plain masked decoding.
"""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from common.errors import FatalError
from measuring import (
    Request,
    Run,
    num_equal,
    read_workload,
    request_seconds,
    start_fleet,
    tokens_a_pass,
)

RECORDS = Path(__file__).with_name("records.jsonl")
WARM_UP = {"prompt": "A colour:", "response_format": {"type": "json_object"}, "max_tokens": 8}
NO_JUMPS = {"jump_forward": "off"}
NO_TREES = {"speculation": "off"}


async def measure(requests: list[Request]) -> dict[str, list[Run]]:
    async with (
        start_fleet() as whole,
        start_fleet(lookup=False) as no_lookup,
        start_fleet(num_drafts=0) as no_drafter,
    ):
        modes = {
            "plain": (whole, NO_JUMPS | NO_TREES),
            "jump-forward": (whole, NO_TREES),
            "jump-forward + lookup": (no_drafter, {}),
            "jump-forward + drafter": (no_lookup, {}),
            "lookup + drafter": (whole, NO_JUMPS),
            "all three": (whole, {}),
        }
        runs: dict[str, list[Run]] = {mode: [] for mode in modes}
        for fleet in (whole, no_lookup, no_drafter):
            await fleet.run(WARM_UP)
        for number, request in enumerate(requests, 1):
            for mode, (fleet, options) in modes.items():
                runs[mode].append(await fleet.run({"seed": 0} | request | options))
            print(f"{number} of {len(requests)}", file=sys.stderr)
    return runs


def main(
    workload: Annotated[Path, typer.Argument(help="JSONL requests with a constraint.")] = RECORDS,
    first: Annotated[int | None, typer.Option(min=1, help="Only the first N requests.")] = None,
) -> None:
    try:
        runs = asyncio.run(measure(read_workload(workload, first)))
    except FatalError as error:
        sys.exit(f"error: {error}")
    table = Table(
        "mode", "tokens a pass", "forced", "request, s", "against plain", "equal to plain"
    )
    plain = runs["plain"]
    for mode, own in runs.items():
        num_forced = sum(run.done["stats"]["forced_tokens"] for run in own)
        table.add_row(
            mode,
            f"{tokens_a_pass(own):.2f}",
            f"{num_forced / sum(len(run.tokens) for run in own):.0%}",
            f"{request_seconds(own):.2f}",
            f"{request_seconds(plain) / request_seconds(own):.2f}x",
            f"{num_equal(own, plain)} of {len(own)}",
        )
    Console(width=120).print(table)
    sys.exit(0 if all(num_equal(own, plain) == len(own) for own in runs.values()) else 1)


if __name__ == "__main__":
    typer.run(main)
