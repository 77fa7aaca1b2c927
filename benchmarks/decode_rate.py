"""Decode rate through a real fleet, against plain decoding and transformers, in one run.

The three take turns on each request, so that a noisy machine slows all alike. The fleet takes
its settings from the environment. The exit code is 1 if any output differs.
"""

import asyncio
import json
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

from common.errors import FatalError
from common.logs import configure_logging
from common.registry import Member, Registry
from common.settings import load_settings
from common.streams import Streams, connect
from specfleet import protocol
from specfleet.launcher import local_fleet
from specfleet.private_redis import find_server

Request = dict[str, Any]
MODES = ("speculation auto", "speculation off", "transformers")
PROMPTS = Path(__file__).with_name("prompts.jsonl")
WARM_UP = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 8}


@dataclass
class Run:
    started_at: float = field(default_factory=time.perf_counter)
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each token arrived
    num_passes: int = 0

    def add(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.times += [time.perf_counter()] * len(tokens)
        self.num_passes += 1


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

    def end(self) -> None:
        pass


async def through_fleet(streams: Streams, request: Request, speculation: str) -> Run:
    run = Run()
    body = request | {"id": None, "temperature": 0, "speculation": speculation}
    async for event in protocol.read_events(streams, await protocol.submit(streams, body)):
        if event["type"] == "tokens":
            run.add(event["token_ids"])
        elif event["type"] == "error":
            raise FatalError(event["message"])
    return run


def peak_memory(member: Member) -> str:
    status = Path(f"/proc/{member.pid}/status")
    lines = status.read_text().splitlines() if status.exists() else []
    peak = [int(line.split()[1]) for line in lines if line.startswith("VmHWM")]
    return f"{peak[0] * 1024 / 1e9:.2f} GB" if peak else "not measured"


async def measure(requests: list[Request]) -> tuple[dict[str, list[Run]], list[str]]:
    settings = load_settings({})
    configure_logging(settings)
    if not (settings.redis_url or find_server()):
        raise FatalError("install redis-server: the embedded fallback would be measured instead")
    runs: dict[str, list[Run]] = {mode: [] for mode in MODES}
    async with local_fleet(settings) as fleet, connect(fleet.settings) as streams:
        workers = [m for m in await Registry(streams).members() if m.role != "orchestrator"]
        device = next(worker.device for worker in workers if worker.role == "target")
        peer = Transformers(settings.target.model_name, device)
        for request in [WARM_UP, *requests]:
            turn = [
                await fleet.watch(through_fleet(streams, request, "auto")),
                await fleet.watch(through_fleet(streams, request, "off")),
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
    all_equal = True
    for mode, own in runs.items():
        pairs = zip(own, runs["transformers"], strict=True)
        num_equal = sum(run.tokens == reference.tokens for run, reference in pairs)
        all_equal &= num_equal == len(own)
        table.add_row(
            mode,
            f"{decode_rate(own):.2f}",
            f"{decode_rate(own) / decode_rate(runs['speculation off']):.2f}x",
            f"{sum(len(run.tokens) for run in own) / sum(run.num_passes for run in own):.2f}",
            f"{sum(run.times[0] - run.started_at for run in own) / len(own):.2f}",
            f"{sum(run.times[-1] - run.started_at for run in own) / len(own):.2f}",
            f"{num_equal} of {len(own)}",
        )
    Console(width=120).print(table)
    return all_equal


def main(
    workload: Annotated[
        Path, typer.Argument(exists=True, help="JSONL requests with messages and max_tokens.")
    ] = PROMPTS,
    first: Annotated[int | None, typer.Option(min=1, help="Only the first N requests.")] = None,
) -> None:
    lines = workload.read_text(encoding="utf-8-sig").split("\n")
    requests = [json.loads(line) for line in lines if line.strip()][:first]
    try:
        runs, notes = asyncio.run(measure(requests))
    except FatalError as error:
        sys.exit(f"error: {error}")
    all_equal = report(runs)
    print(*notes, sep="\n")
    sys.exit(0 if all_equal else 1)


if __name__ == "__main__":
    typer.run(main)
