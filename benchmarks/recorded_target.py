"""A target without a model, which gives the answers that `agent.py` has recorded."""

import json
import sys
from contextlib import suppress
from pathlib import Path

from benchmarks.stand_ins import CONTEXT
from specfleet.local import signals
from specfleet_common.model.card import load_card
from specfleet_common.protocol.member import Member, new_name
from specfleet_common.protocol.messages import Release, Verified, VerifyJob
from specfleet_common.redis import inbox
from specfleet_common.redis.connection import connect
from specfleet_common.settings import Settings, load_settings
from specfleet_common.telemetry.logs import configure_logging
from specfleet_workers.heartbeat import heartbeat
from specfleet_workers.role import reply_to


def text_after(start: list[int], turns: list[tuple[list[int], list[int]]]) -> list[int]:
    """Finds the turn whose prompt, with any forced tokens, is `start`."""
    return next(
        prompt + answer
        for prompt, answer in turns
        if len(prompt) <= len(start) < len(prompt + answer)
        and (prompt + answer)[: len(start)] == start
    )


async def serve(settings: Settings, turns: list[tuple[list[int], list[int]]]) -> None:
    me = Member(
        name=new_name("target"),
        role="target",
        model=load_card(settings.target).identity,
        max_context=CONTEXT,
        tree_rows=settings.target.tree_rows or 0,
    )
    texts: dict[str, list[int]] = {}
    async with connect(settings) as streams:
        my_inbox = inbox.Inbox(streams, me.name)
        with heartbeat(settings, lambda: me, lambda: False):
            while True:
                for job in await my_inbox.receive():
                    if isinstance(job, Release):
                        texts.pop(job.request, None)
                    if not isinstance(job, VerifyJob):
                        continue
                    if not job.base:
                        texts[job.request] = text_after(job.tokens, turns)
                    rest = texts[job.request][job.base + len(job.tokens) :]
                    path = job.tree.follow(rest[:-1])
                    verdict = Verified(**reply_to(job, me.name), path=path, bonus=rest[len(path)])
                    await inbox.send(streams, job.owner, [verdict])


def main() -> None:
    played = json.loads(Path(sys.argv[1]).read_text())
    turns = [turn for episodes in played.values() for episode in episodes for turn in episode]
    settings = load_settings({})
    signals.stop_on_signals()
    configure_logging(settings, "target")
    with suppress(signals.Stopped):
        signals.run(serve(settings, [(turn["prompt"], turn["answer"]) for turn in turns]))


if __name__ == "__main__":
    main()
