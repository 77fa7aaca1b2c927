"""Workers without a model, for timing everything else. Run as a process by `fleet_costs.py`."""

import random
import sys
import time
from functools import cache
from typing import Literal

import torch
from opentelemetry.trace import NoOpTracer
from torch import Tensor

from specfleet.local import signals
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.model.card import load_card
from specfleet_common.model.layer_states import PagedState
from specfleet_common.protocol.member import Member, new_name
from specfleet_common.protocol.messages import Drafted, DraftJob, Reply, Verified, VerifyJob
from specfleet_common.redis import inbox
from specfleet_common.redis.connection import connect
from specfleet_common.settings import Settings, load_settings
from specfleet_common.telemetry.logs import configure_logging
from specfleet_workers.engine.batch import Batch
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.pages import Pages
from specfleet_workers.engine.engine import Engine
from specfleet_workers.heartbeat import heartbeat
from specfleet_workers.role import reply_to
from specfleet_workers.service import Worker

RoleName = Literal["draft", "target"]

VOCABULARY = 256
FIRST_TOKEN = 1  # after the end token
CONTEXT = 8192
# As on the default pair: a chain of six nodes, of which three are accepted.
CHAIN = TokenTree([*range(40, 46)], [*range(-1, 5)], [-0.2] * 6, [False] * 6)
ACCEPTED = [0, 1, 2]


async def answer_at_once(role: RoleName, settings: Settings) -> None:
    """Decodes each job and encodes a reply, and computes nothing."""
    identity = load_card(settings.target).identity
    me = Member(name=new_name(role), role=role, model=identity, max_context=CONTEXT, tree_rows=1024)
    async with connect(settings) as streams:
        my_inbox = inbox.Inbox(streams, me.name)
        with heartbeat(settings, lambda: me, lambda: False):
            while True:
                replies: list[Reply] = []
                for job in await my_inbox.receive():
                    if isinstance(job, DraftJob):
                        replies.append(
                            Drafted(**reply_to(job, me.name), tree=CHAIN, first_guess=40)
                        )
                    elif isinstance(job, VerifyJob):
                        path = ACCEPTED[: len(job.tree)]
                        replies.append(Verified(**reply_to(job, me.name), path=path, bonus=50))
                if replies:
                    await inbox.send(streams, replies[0].owner, replies)


@cache
def logits_at(position: int, role: RoleName) -> Tensor:
    """Gives a role's logits, for a text that depends on the position alone.

    The drafter knows how sure it may be of each token. Its first guess is right 0.79 of the time,
    as on the default pair.
    """
    chance = random.Random(position)
    tokens = chance.sample(range(FIRST_TOKEN, VOCABULARY), 12)
    first = 0.25 + 0.75 * chance.betavariate(1.0, 0.39)
    chances = [first, *((1 - first) * share for share in (0.33, 0.17, *[0.5 / 9] * 9))]
    logits = torch.full((VOCABULARY,), -30.0)
    if role == "target":
        logits[chance.choices(tokens, chances)[0]] = 0
    else:
        logits[tokens] = torch.tensor(chances).clamp_min(1e-9).log()
    return logits


def delayed_worker(role: RoleName, settings: Settings, pass_s: float, free_rows: int) -> Worker:
    """Makes a real worker whose pass only sleeps: `pass_s` for up to `free_rows` rows."""

    def decode(batch: Batch) -> Tensor:
        time.sleep(pass_s * max(1, len(batch.tokens) / free_rows))
        rows = [logits_at(batch.positions[row], role) for row in batch.logit_rows]
        return torch.stack(rows) if rows else torch.empty(0, VOCABULARY)

    shape = KVShape([PagedState(1, 1, window=None)], torch.float32, transposed_keys=False)
    kv = KVCache(shape, Pages(CONTEXT, idle_share=0), torch.device("cpu"))
    engine = Engine(decode, kv, VOCABULARY, CONTEXT, "sleep", "stand-in")
    return Worker(role, settings, load_card(settings.target), engine)


def main() -> None:
    role: RoleName = "draft" if sys.argv[1] == "draft" else "target"
    pass_s, free_rows = float(sys.argv[2]), int(sys.argv[3])
    settings = load_settings({})
    signals.stop_on_signals()
    configure_logging(settings, role)
    torch.set_num_threads(1)
    try:
        if pass_s:
            signals.run(delayed_worker(role, settings, pass_s, free_rows).serve(NoOpTracer()))
        else:
            signals.run(answer_at_once(role, settings))
    except signals.Stopped:
        return


if __name__ == "__main__":
    main()
