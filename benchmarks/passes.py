"""Times passes of 1 and 8 rows beside llama.cpp's, on one GGUF file.

python -m benchmarks.passes FILE LLAMA_BENCH [--depth 256] [--turns 5] [--threads N] [OPTIONS]

Other options, such as `-fa off`, go to llama-bench. The two take turns. In a turn, each reads
`depth` random tokens and is then timed over 16 passes, all of whose rows join the context.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial

import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.loading import load_engine

NUM_PASSES = 16


@dataclass(frozen=True)
class Case:
    """A kind of pass."""

    name: str
    num_rows: int
    is_draft: bool = False  # so every row gives logits. Otherwise only the last does


CASES = (
    Case("1 row", 1),
    Case("8 rows, logits for all", 8, is_draft=True),
    Case("8 rows, logits for the last", 8),
)


def time_ours(engine: Engine, case: Case, depth: int) -> float:
    """Gives the mean seconds of a pass, with the commit that follows it."""
    draw = partial(random.choices, range(engine.vocab_size))
    sequence = Sequence(engine.cache)
    sequence.commit(0, draw(k=depth))
    run_pass(engine, sequence)
    accepted: list[int] = []
    start = time.perf_counter()
    for _ in range(NUM_PASSES):
        tokens = draw(k=case.num_rows)
        num_new = 1 if case.is_draft else case.num_rows
        sequence.commit(len(sequence.tokens), accepted + tokens[:num_new])
        accepted = tokens[num_new:]
        sequence.tree = chain(accepted)
        run_pass(engine, sequence)
    seconds = time.perf_counter() - start
    sequence.evict()
    return seconds / NUM_PASSES


def chain(tokens: list[int]) -> TokenTree:
    tree = TokenTree()
    for parent, token in enumerate(tokens, ROOT):
        tree.add(parent, token)
    return tree


def run_pass(engine: Engine, sequence: Sequence) -> None:
    if not sequence.reserve(len(sequence.tree)):
        sys.exit("the KV cache has no room; lower --depth")
    engine.run([Chunk(sequence, sequence.num_uncached)])


def time_peer(command: list[str], case: Case, depth: int) -> float:
    """Gives the mean seconds of a pass of llama-bench, which leaves its loading out."""
    rows = case.num_rows
    work = f"-p 0 -n {NUM_PASSES}" if rows == 1 else f"-p {NUM_PASSES * rows} -n 0 -b {rows}"
    # Only when it is asked for embeddings does it give logits for every row.
    options = f"{work} -embd {int(case.is_draft)} -d {depth} -r 1 -o json".split()
    try:
        done = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{command[0]} failed: {error.stderr.strip()}")
    return float(min(test["avg_ns"] for test in json.loads(done.stdout))) / 1e9 / NUM_PASSES


def compare(engine: Engine, command: list[str], case: Case, depth: int, num_turns: int) -> str:
    """Gives a row of the table. A ratio above 1 means that we are faster."""
    timers = {
        "ours": partial(time_ours, engine, case, depth),
        "peer": partial(time_peer, command, case, depth),
    }
    turns = [
        {name: timers[name]() for name in sorted(timers, reverse=bool(turn % 2))}
        for turn in range(num_turns)
    ]
    ours, peer = (1000 * statistics.median(turn[name] for turn in turns) for name in timers)
    ratios = [turn["peer"] / turn["ours"] for turn in turns]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return (
        f"| {case.name} | {ours:.1f} | {peer:.1f} | {statistics.median(ratios):.2f}x | {spread} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("file")
    parser.add_argument("llama_bench")
    parser.add_argument("--depth", type=int, default=256)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args, others = parser.parse_known_args()
    if min(args.depth, args.turns, args.threads) < 1:
        parser.error("--depth, --turns and --threads must be at least 1")
    settings = TargetSettings(model_name=args.file, device="cpu", threads=args.threads)
    try:
        engine = load_engine(load_card(settings), settings)
    except FatalError as error:
        sys.exit(str(error))
    if args.depth + NUM_PASSES * max(case.num_rows for case in CASES) > engine.max_context:
        sys.exit(f"the passes would end beyond the context of {engine.max_context}; lower --depth")
    command = [args.llama_bench, "-m", args.file, "-t", str(args.threads), *others]
    print(f"depth {args.depth}, {args.threads} threads, medians of {args.turns} turns")
    print(f"kernel {engine.kernel}, attention {engine.details['the attention']}")
    print("| a pass of | specfleet, ms | llama.cpp, ms | ratio | range of ratios |")
    print("|---|---|---|---|---|")
    for case in CASES:
        print(compare(engine, command, case, args.depth, args.turns), flush=True)


if __name__ == "__main__":
    main()
