"""Times a second start beside Python's import of a model class, and passes on stored weights.

python -m benchmarks.start [--turns 3] [--peer COMMAND] [--first] [FLAGS OF `generate`]

`--peer` is another program's whole start, such as llama.cpp's. `--first` also times a start with
an empty cache folder. The commands take turns, and so do the passes.
"""

import argparse
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from specfleet_common.model.store import Store
from specfleet_common.model.stored_card import open_card
from specfleet_common.settings import load_settings
from specfleet_workers.cost_model import time_pass
from specfleet_workers.engine.loading import load_engine

IMPORT = [sys.executable, "-c", "import torch, transformers.models.llama.modeling_llama"]
_MARK = "STARTED_BY_BENCHMARK"
NUM_PASSES = {1: 24, 8: 8}  # by their rows


def time_command(command: list[str]) -> float:
    """Gives its seconds. Exits if it fails, or leaves a process behind."""
    environment = os.environ | {_MARK: str(os.getpid())}  # which its descendants inherit
    started = time.perf_counter()
    finished = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=environment
    )
    seconds = time.perf_counter() - started
    if finished.returncode:
        sys.exit(finished.stderr)
    for process in psutil.process_iter(["cmdline", "environ"]):
        if (process.info["environ"] or {}).get(_MARK) == environment[_MARK]:
            sys.exit(f"still running: {process.info['cmdline']}")
    if "generate" in command and "drafting with" not in finished.stderr:
        print("note: no model drafted")
    return seconds


def medians(jobs: dict[str, Callable[[], float]], turns: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(turns):
        for name in random.sample(list(jobs), len(jobs)):
            seconds[name].append(jobs[name]())
    return {name: statistics.median(times) for name, times in seconds.items()}


def compare_passes(flags: dict[str, object]) -> None:
    settings = load_settings(flags)
    card = open_card(settings.target, store := Store.of(settings))
    engines = {
        "stored": load_engine(card, settings.target, store=store),
        "fresh": load_engine(card, settings.target),
    }
    for rows, count in NUM_PASSES.items():
        found = medians({name: partial(time_pass, e, rows) for name, e in engines.items()}, count)
        shown = ", ".join(f"{name} {1000 * seconds:.1f} ms" for name, seconds in found.items())
        print(f"a pass of {rows}: {shown}; {found['stored'] / found['fresh']:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--peer")
    parser.add_argument("--first", action="store_true")
    parser.add_argument("--target-model")
    parser.add_argument("--target-quantize")
    options, others = parser.parse_known_args()
    for flag in ("model", "quantize"):
        if value := getattr(options, f"target_{flag}"):
            others += [f"--target-{flag}", value]
    command = str(Path(sys.executable).with_name("specfleet"))
    generate = [command, "generate", "--max-tokens", "1", *others, "Hello"]

    if options.first:
        with tempfile.TemporaryDirectory() as folder:
            print(f"a first start: {time_command([*generate, '--cache-dir', folder]):.1f} s")
    commands = {"the import": IMPORT, "a second start": generate}
    if options.peer:
        commands["the peer's start"] = shlex.split(options.peer)
    for warming in list(commands.values())[1:]:
        time_command(warming)
    found = medians({name: partial(time_command, c) for name, c in commands.items()}, options.turns)
    for name, seconds in found.items():
        print(f"{name}: {seconds:.1f} s, {seconds / found['the import']:.2f} times the import")
    compare_passes(
        {"target.model_name": options.target_model, "target.quantize": options.target_quantize}
    )


if __name__ == "__main__":
    main()
