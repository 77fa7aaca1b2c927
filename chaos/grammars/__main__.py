"""`python -m chaos.grammars`: each constraint gets an answer or a refusal, and ends no role."""

import json
import random
import time
from collections import Counter
from typing import Annotated

import psutil
import typer

from chaos.grammars.cases import KINDS, Case, draw_case
from chaos.grammars.verdict import OUTCOMES, judge
from chaos.stage import KEYS, BrokenPromiseError, Stage, staged

_WINDOW = 24
_MAX_TOKENS = 64
_HANG_S = 180  # slow cases take turns, so this allows for a window of them on a busy machine
# A model with random weights would rarely finish, unless it favoured these.
_ENDINGS = {"<|im_end|>": 4, '"': 3, "]": 3, "}": 3, ",": 2}


class Run:
    """Sends cases to a stage, a window at a time, and counts how they end."""

    def __init__(self, stage: Stage, *, is_verbose: bool) -> None:
        self.outcomes = Counter[tuple[str, str, str]]()
        self.failures: list[str] = []
        self.longest_s = 0.0
        self._stage = stage
        self._is_verbose = is_verbose
        self._open: dict[int, tuple[Case, float]] = {}  # by seed, with the time it was sent
        tokenizer = json.loads((stage.folder / "target" / "tokenizer.json").read_text())
        vocab = tokenizer["model"]["vocab"]
        self._bias = {str(vocab[token]): bias for token, bias in _ENDINGS.items()}

    def send(self, seed: int) -> None:
        self.wait(_WINDOW - 1)
        rng = random.Random(seed)
        case = draw_case(seed)
        body = case.constraint | {
            "id": f"case-{seed}",
            "reply_to": "fuzzer",
            "prompt": "the quick brown fox",
            "seed": seed,
            "max_tokens": _MAX_TOKENS,
            "logit_bias": self._bias,
            "temperature": rng.choice([0, 1, 1, 1]),
            "jump_forward": rng.choice(["exact", "exact", "respell", "off"]),
            "json_whitespace": rng.choice(["fixed", "fixed", "flexible"]),
        }
        self._stage.redis.xadd(KEYS.requests, {"json": json.dumps(body)})
        self._open[seed] = case, time.monotonic()

    def wait(self, max_open: int) -> None:
        redis = self._stage.redis
        replies = KEYS.replies("fuzzer")
        while len(self._open) > max_open:
            self._stage.tend()
            seed, (_, sent_at) = next(iter(self._open.items()))
            if time.monotonic() - sent_at > _HANG_S:
                raise BrokenPromiseError(f"the case of seed {seed} has not ended")
            for _, entries in redis.xread({replies: "0"}, block=200):
                for entry_id, reply in entries:
                    redis.xdel(replies, entry_id)
                    self._close(reply["id"])

    def _close(self, request_id: str) -> None:
        seed = int(request_id.removeprefix("case-"))
        case, sent_at = self._open.pop(seed)
        took_s = time.monotonic() - sent_at
        self.longest_s = max(self.longest_s, took_s)
        ((_, last),) = self._stage.redis.xrevrange(KEYS.results(request_id), count=1)
        self._stage.redis.delete(KEYS.results(request_id))
        shown = repr(case.value)[:1000]
        try:
            outcome = judge(case, last)
        except BrokenPromiseError as error:
            self.failures.append(f"seed {seed}: {error}\n  {shown}")
            return
        self.outcomes[case.kind, case.style, outcome] += 1
        if self._is_verbose:
            said = last.get("message") or last["text"]
            print(seed, case.kind, case.style, outcome, f"{took_s:.1f} s", repr(said), shown)


def main(
    grammars: Annotated[int, typer.Option(min=1)] = 4000,
    seed: Annotated[int, typer.Option(help="That of the first case; the others follow it.")] = 0,
    verbose: Annotated[bool, typer.Option(help="Print each case and how it ended.")] = False,
) -> None:
    with staged({"orchestrator": 1, "target": 1, "draft": 1}, {}) as stage:
        members = {member["name"] for member in stage.members()}
        processes = {actor.role: psutil.Process(actor.process.pid) for actor in stage.actors}
        sizes = {role: process.memory_info().rss for role, process in processes.items()}
        run = Run(stage, is_verbose=verbose)
        for number in range(seed, seed + grammars):
            run.send(number)
        run.wait(0)
        stage.tend()
        _print_table(run.outcomes)
        print(f"the longest wait for an ending was {run.longest_s:.1f} s")
        for role, process in processes.items():
            print(f"the {role} grew by {(process.memory_info().rss - sizes[role]) / 2**20:.0f} MiB")
        if members != {member["name"] for member in stage.members()}:
            run.failures.append("the fleet has lost a member")
        if run.failures:
            advice = "Repeat a case with --seed SEED --grammars 1 --verbose."
            raise BrokenPromiseError("\n".join(["", *run.failures, advice]))
        print("PASSED")


def _print_table(outcomes: Counter[tuple[str, str, str]]) -> None:
    print(" " * 18 + "".join(f"{outcome:>17}" for outcome in OUTCOMES))
    for style in ("ordinary", "blow-up", "mangled"):
        for kind in KINDS:
            counts = "".join(f"{outcomes[kind, style, outcome]:17}" for outcome in OUTCOMES)
            print(f"{f'{style} {kind}':18}{counts}")


if __name__ == "__main__":
    typer.run(main)
