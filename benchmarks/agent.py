"""What memory adds to the tokens a pass of agents, with and without the drafter.

python -m benchmarks.agent ANSWERS.json [--agents shop,ops] [--episodes 20] [--live]

The target answers the workload once, which is most of the work, and ANSWERS.json keeps that. No
guess can change an answer, so each fleet then has a stand-in that gives those tokens as its
target. The orchestrator and the drafter are real. `--live` uses the target itself throughout.
"""

import argparse
import asyncio
import json
import os
from collections import Counter
from contextlib import AsyncExitStack
from itertools import islice
from pathlib import Path

from benchmarks.agent_workload import AGENTS, Episode, Json, episodes
from specfleet.client.session import Session
from specfleet.local import signals
from specfleet.local.children import Child, stop_children
from specfleet.local.launcher import local_fleet
from specfleet_common.errors import FatalError
from specfleet_common.protocol.events import DoneEvent, LastEvent
from specfleet_common.protocol.member import is_ready
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.settings import Settings, load_settings
from specfleet_common.telemetry.logs import configure_logging

Counts = Counter[tuple[str, str]]  # of tokens and of passes, by the kind of answer

_MAX_TURNS = 3
_MAX_TOKENS = 128
_AT_ONCE = 8  # episodes, while the answers are recorded


async def open_fleet(
    stack: AsyncExitStack, settings: Settings, num_drafts: int, answers: Path | None = None
) -> Session:
    """Starts a fleet. With `answers`, its target is the stand-in."""
    starting = local_fleet(settings, num_drafts=num_drafts, num_targets=int(not answers))
    settings = (await stack.enter_async_context(starting)).settings
    streams = await stack.enter_async_context(connect(settings))
    if answers:
        environment = os.environ | settings.to_environment()
        child = Child("target", ["benchmarks.recorded_target", str(answers)], environment)
        stack.callback(stop_children, [child])
        while not is_ready(await Registry(streams).members()):
            if child.process.poll() is not None:
                raise FatalError("the stand-in did not start")
            await asyncio.sleep(0.1)
    return await stack.enter_async_context(Session(streams))


def succeeded(last: LastEvent) -> DoneEvent:
    if not isinstance(last, DoneEvent):
        raise FatalError(last.message)
    return last


def opening(episode: Episode) -> Json:
    agent = episode.agent
    messages = [{"role": "system", "content": agent.system}]
    messages.append({"role": "user", "content": episode.task})
    request = {"messages": messages, "tools": agent.schemas(), "tenant": agent.name}
    return request | {"temperature": 0, "max_tokens": _MAX_TOKENS}


async def play(session: Session, episode: Episode) -> list[Json]:
    """Runs an agent's loop: the model calls tools and gets their results, until it has answered."""
    first = opening(episode)
    messages = first["messages"]
    turns = []
    for _ in range(_MAX_TURNS):
        request = first | {"messages": list(messages)}
        remote = await session.send(request | {"return_prompt": True, "speculation": "off"})
        done = succeeded(await remote.last())
        assert remote.start
        prompt = remote.start.prompt_token_ids
        turns.append({"request": request, "prompt": prompt, "answer": done.token_ids})
        if done.finish_reason != "tool_calls":
            break
        messages.append({"role": "assistant", "content": done.text, "tool_calls": done.tool_calls})
        for call in done.tool_calls:
            result = episode.result(call["function"]["name"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return turns


async def record(settings: Settings, file: Path, names: list[str], count: int) -> Json:
    """Gives each agent's episodes as lists of turns. Those that the file lacks are played."""
    played: Json = json.loads(file.read_text()) if file.exists() else {}
    if all(len(played.setdefault(name, [])) >= count for name in names):
        return played
    async with AsyncExitStack() as stack:
        session = await open_fleet(stack, settings, num_drafts=0)
        room = asyncio.Semaphore(_AT_ONCE)

        async def play_in_turn(episode: Episode) -> list[Json]:
            async with room:
                return await play(session, episode)

        for name in names:
            missing = list(islice(episodes(AGENTS[name]), len(played.setdefault(name, [])), count))
            if missing:  # so that all of them find the tools in the prefix cache
                await session.run(opening(missing[0]) | {"max_tokens": 1})
            for task in [asyncio.create_task(play_in_turn(episode)) for episode in missing]:
                played[name].append(await task)
                file.write_text(json.dumps(played))
                print(f"{name}: {len(played[name])} episodes recorded", flush=True)
    return played


async def count_passes(session: Session, recorded: list[list[Json]]) -> Counts:
    """Sends the episodes' turns one by one. Memory starts empty, and that start is counted."""
    counts = Counts()
    for number, turns in enumerate(recorded):
        for turn in turns:
            done = succeeded(await session.run(turn["request"]))
            if done.token_ids != turn["answer"]:
                raise FatalError("an answer is not the recorded one; was that another target's?")
            parts = ["all", "calls" if done.tool_calls else "words"]
            for part in parts + ["later half"] * (2 * number >= len(recorded)):
                counts[part, "tokens"] += len(done.token_ids)
                counts[part, "passes"] += done.stats["target_passes"]
    return counts


def report(label: str, without: Counts, with_it: Counts) -> None:
    for part in ("all", "calls", "words", "later half"):
        if tokens := without[part, "tokens"]:
            before, after = tokens / without[part, "passes"], tokens / with_it[part, "passes"]
            print(f"{label:22}{part:12}{tokens:6}{before:9.2f}{after:7.2f}{after / before:7.2f}x")


async def main(options: argparse.Namespace) -> None:
    base = load_settings({"log_level": "warning"}).model_copy(update={"redis_url": None})
    configure_logging(base)
    names = options.agents.split(",")
    if unknown := set(names) - AGENTS.keys():
        raise FatalError(f"no agent {unknown.pop()!r}; there are {', '.join(AGENTS)}")
    played = await record(base, options.answers, names, options.episodes)

    async def measure(num_drafts: int, memory_tokens: int | None) -> dict[str, Counts]:
        # With a fixed budget, the counts do not depend on the machine.
        flags = {"target.tree_rows": options.tree_rows, "orchestrator.draft_ahead": "never"}
        flags |= {"orchestrator.memory_tokens": memory_tokens, "log_level": "warning"}
        flags["orchestrator.draft_timeout_s"] = 600
        settings = load_settings(flags).model_copy(update={"redis_url": None})
        async with AsyncExitStack() as stack:
            stand_in = None if options.live else options.answers
            session = await open_fleet(stack, settings, num_drafts, stand_in)
            counts = {n: await count_passes(session, played[n][: options.episodes]) for n in names}
        return counts | {"together": sum(counts.values(), Counts())}

    print(f"{'tokens a pass':34}tokens  without   with")
    for num_drafts in options.drafts:
        without, with_it = await measure(num_drafts, 0), await measure(num_drafts, None)
        for name in without:
            report(
                f"{name}, {'drafter' if num_drafts else 'no drafter'}", without[name], with_it[name]
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path, help="made if it is missing")
    parser.add_argument("--agents", default=",".join(AGENTS))
    parser.add_argument("--episodes", type=int, default=20, help="of each agent")
    parser.add_argument("--tree-rows", type=int, default=6)
    parser.add_argument("--drafts", type=int, nargs="*", default=[0, 1], help="of each fleet")
    parser.add_argument("--live", action="store_true", help="use no stand-in")
    try:
        signals.run(main(parser.parse_args()))
    except FatalError as error:
        raise SystemExit(f"error: {error}") from None
