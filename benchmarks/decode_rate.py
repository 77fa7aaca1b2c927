"""Decode rate through a real fleet, against plain decoding and transformers, in one run.

The three take turns on each request, so that a noisy machine slows all alike. The fleet takes
its settings from the environment. The exit code is 1 if any output differs.
"""

import asyncio
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.errors import FatalError
from common.registry import Member, Registry
from measuring import (
    Request,
    Run,
    num_equal,
    read_workload,
    request_seconds,
    start_fleet,
    tokens_a_pass,
)

MODES = ("speculation auto", "speculation off", "transformers")
PROMPTS = Path(__file__).with_name("prompts.jsonl")
WARM_UP = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 8}


def decode_rate(runs: list[Run]) -> float:
    """Tokens after each request's first pass, over the time from that pass to its last."""
    decoded = sum(at > run.times[0] for run in runs for at in run.times)
    return decoded / sum(run.times[-1] - run.times[0] for run in runs) if decoded else float("nan")


class Transformers:
    """Plain greedy `generate` in float32. It is its own streamer."""

    def __init__(self, model_name: str, device: str) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model_name)
        self._model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        self._model.to(device)
        self._run = Run()

    def generate(self, request: Request) -> Run:
        self._run = Run()
        inputs = self._tokenizer.apply_chat_template(
            request["messages"], add_generation_prompt=True, return_tensors="pt"
        ).to(self._model.device)
        limit = request["max_tokens"]
        self._model.generate(**inputs, max_new_tokens=limit, do_sample=False, streamer=self)
        return self._run

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.dim() == 1:  # the prompt comes first, with two
            self._run.add(tokens.tolist())
            self._run.num_passes += 1

    def end(self) -> None:
        pass


def peak_memory(member: Member) -> str:
    status = Path(f"/proc/{member.pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    peak = [int(line.split()[1]) for line in lines if line.startswith("VmHWM")]
    return f"{peak[0] * 1024 / 1e9:.2f} GB" if peak else "not measured"


async def measure(requests: list[Request]) -> tuple[dict[str, list[Run]], list[str]]:
    runs: dict[str, list[Run]] = {mode: [] for mode in MODES}
    async with start_fleet() as fleet:
        workers = [m for m in await Registry(fleet.streams).members() if m.role != "orchestrator"]
        target = next(worker for worker in workers if worker.role == "target")
        peer = Transformers(target.model.name, target.device)
        for request in [WARM_UP, *requests]:
            turn = [
                await fleet.run(request | {"temperature": 0}),
                await fleet.run(request | {"temperature": 0, "speculation": "off"}),
                peer.generate(request),
            ]
            if request is not WARM_UP:
                rates = ", ".join(f"{decode_rate([run]):.1f}" for run in turn)
                print(f"{request.get('id', 'request')}: {rates} tokens/s", file=sys.stderr)
                for mode, run in zip(MODES, turn, strict=True):
                    runs[mode].append(run)
        notes = [f"{w.role}: {w.device} {w.kernel}, peak memory {peak_memory(w)}" for w in workers]
    return runs, notes


def report(runs: dict[str, list[Run]]) -> bool:
    table = Table("mode", "decode tokens/s", "against off", "tokens a pass", "first token, s")
    table.add_column("request, s")
    table.add_column("equal to transformers")
    references = runs["transformers"]
    for mode, own in runs.items():
        table.add_row(
            mode,
            f"{decode_rate(own):.2f}",
            f"{decode_rate(own) / decode_rate(runs['speculation off']):.2f}x",
            f"{tokens_a_pass(own):.2f}",
            f"{sum(run.times[0] - run.started_at for run in own) / len(own):.2f}",
            f"{request_seconds(own):.2f}",
            f"{num_equal(own, references)} of {len(own)}",
        )
    Console(width=120).print(table)
    return all(num_equal(own, references) == len(own) for own in runs.values())


def main(
    workload: Annotated[
        Path, typer.Argument(help="JSONL requests with messages and max_tokens.")
    ] = PROMPTS,
    first: Annotated[int | None, typer.Option(min=1, help="Only the first N requests.")] = None,
) -> None:
    try:
        runs, notes = asyncio.run(measure(read_workload(workload, first)))
    except FatalError as error:
        sys.exit(f"error: {error}")
    all_equal = report(runs)
    print(*notes, sep="\n")
    sys.exit(0 if all_equal else 1)


if __name__ == "__main__":
    typer.run(main)
