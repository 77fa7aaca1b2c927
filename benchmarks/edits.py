"""What a `prediction` gains on the default target, against lookup alone. No drafter or memory.

python -m benchmarks.edits [edit] [unseen] [useless]

Settings come from the environment. With SPECFLEET_TARGET_TREE_ROWS, the counts follow from the
texts alone. The files in edited/ and the tasks were written by a model.
"""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specfleet.client.session import Session
from specfleet.local import signals
from specfleet.local.launcher import local_fleet
from specfleet_common.errors import FatalError
from specfleet_common.protocol.events import DoneEvent, ErrorEvent
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from specfleet_common.telemetry.logs import configure_logging

FILES = Path(__file__).with_name("edited")
EDITS = {
    "inventory.py": "Rename the method total_value to worth, and make the default limit 10.",
    "timer.js": "Rename the constant TICK_MS to STEP_MS, and set it to 100.",
}
UNSEEN = (
    "Write a Python class Library with methods to add, remove, lend, return, find and list books, "
    "each with a docstring and checks of its arguments, and a main function that uses them."
)
UNSEEN_TOKENS, USELESS_TOKENS, USELESS_TURNS = 480, 48, 8


@dataclass(frozen=True)
class Answer:
    """A request's last event, and the time that it took."""

    done: DoneEvent
    seconds: float

    def __str__(self) -> str:
        stats, num_tokens = self.done.stats, len(self.done.token_ids)
        passes, nodes = stats["target_passes"], stats["drafted_tokens"]
        rate = 1e3 * (num_tokens - 1) / (stats["draft_ms"] + stats["verify_ms"])
        counts = f"{num_tokens} tokens in {passes} passes of {passes + nodes} rows"
        return f"{num_tokens / passes:5.1f} tokens a pass, {rate:5.1f} a second ({counts})"


async def ask(session: Session, question: str, **fields: Any) -> Answer:
    started = time.perf_counter()
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0}
    if isinstance(done := await session.run(body | fields), ErrorEvent):
        raise FatalError(done.message)
    return Answer(done, time.perf_counter() - started)


def report(name: str, alone: Answer, predicted: Answer) -> None:
    if alone.done.token_ids != predicted.done.token_ids:
        raise FatalError(f"{name}: the prediction changed the answer")
    print(f"{name}, {len(alone.done.text.splitlines())} lines")
    print(f"  lookup alone {alone}\n  prediction   {predicted}")
    print(f"  {predicted.done.usage['completion_tokens_details']}", flush=True)


async def edit(session: Session) -> None:
    """The file is in the prompt, and is the prediction too."""
    for name, task in EDITS.items():
        text = (FILES / f"{name}.txt").read_text()
        question = f"```\n{text}```\n\n{task} Reply with the whole file, and change nothing else."
        predicted = await ask(session, question, max_tokens=800, prediction=text)
        report(name, await ask(session, question, max_tokens=800), predicted)


async def unseen(session: Session) -> None:
    """A model cannot copy what it has not seen, so the prediction is its own answer, edited."""
    alone = await ask(session, UNSEEN, max_tokens=UNSEEN_TOKENS)
    predictions = {
        "a name changed": alone.done.text.replace("books", "shelf"),
        "lines changed": with_edits(alone.done.text.splitlines(keepends=True)),
    }
    for name, text in predictions.items():
        predicted = await ask(session, UNSEEN, max_tokens=UNSEEN_TOKENS, prediction=text)
        report(f"not in the prompt, {name}", alone, predicted)


def with_edits(lines: Sequence[str]) -> str:
    """Drops the first line and one more, replaces one, and inserts two, a quarter of it apart."""
    filled = [number for number, line in enumerate(lines) if line.strip()]
    first, second, third = (filled[len(filled) * quarter // 4] for quarter in (1, 2, 3))
    edited = [
        *lines[1:first],
        *lines[first + 1 : second],
        "        raise NotImplementedError\n",
        *lines[second + 1 : third],
        "    def count(self):\n        return len(self.books)\n",
        *lines[third:],
    ]
    return "".join(edited)


async def useless(session: Session) -> None:
    """The prediction is a file in another language. The two take turns at going first."""
    text = (FILES / "timer.js.txt").read_text()
    await ask(session, UNSEEN, max_tokens=1)
    ratios = []
    for turn in range(USELESS_TURNS):
        answers = {
            given: await ask(session, UNSEEN, max_tokens=USELESS_TOKENS, prediction=given)
            for given in ((None, text) if turn % 2 else (text, None))
        }
        ratios.append(answers[text].seconds / answers[None].seconds)
    report("useless, the last pair", answers[None], answers[text])
    low, median, high = statistics.quantiles(ratios, n=4)
    print(f"  it takes {median:.3f}x the time (quartiles {low:.3f} and {high:.3f})")


async def main(names: list[str]) -> None:
    benchmarks = {run.__name__: run for run in (edit, unseen, useless)}
    if unknown := set(names) - benchmarks.keys():
        raise FatalError(f"no benchmark {unknown.pop()!r}; there are {', '.join(benchmarks)}")
    # A private fleet's memory would know each answer from its first time.
    alone = {"draft.model_name": "none", "orchestrator.memory_tokens": 0}
    settings = load_settings({"log_level": "warning"} | alone)
    configure_logging(settings)
    async with (
        local_fleet(settings.model_copy(update={"redis_url": None}), num_drafts=0) as fleet,
        connect(fleet.settings) as streams,
        Session(streams) as session,
    ):
        for name in names or benchmarks:
            await fleet.watch(benchmarks[name](session))


if __name__ == "__main__":
    try:
        signals.run(main(sys.argv[1:]))
    except FatalError as error:
        sys.exit(f"error: {error}")
