"""Hostile inputs as a fault: another tenant sends them while the audience is being served."""

import json
import random
from collections import Counter

from chaos.hostile import INPUTS, Model
from chaos.stage import KEYS, BrokenPromiseError, Stage

_NAME = "hostile"


def send(name: str, stage: Stage, rng: random.Random) -> None:
    """Queues one input. A deadline ends what is endless, since Redis could lose a cancel."""
    config = json.loads((stage.folder / "target/config.json").read_text())
    hostile = INPUTS[name](Model(config["max_position_embeddings"], config["vocab_size"]))
    fields = {"tenant": _NAME, "reply_to": _NAME, "timeout_s": rng.uniform(2, 6)}
    lane = KEYS.batch if hostile.is_bulk else KEYS.requests
    pipeline = stage.redis.pipeline(transaction=False)
    for request in hostile.requests():
        pipeline.xadd(lane, {"json": json.dumps(request | fields)})
    pipeline.execute()


def audit(stage: Stage) -> Counter[str]:
    """Checks that each got one answer or named refusal, and counts how they ended."""
    replies = [reply for _, reply in stage.redis.xrange(KEYS.replies(_NAME))]
    if len({reply["id"] for reply in replies}) < len(replies):
        raise BrokenPromiseError("a hostile request ended twice")
    for reply in replies:
        if reply.get("code") == "internal":
            raise BrokenPromiseError(f"a hostile request ended in {reply}")
    return Counter(reply.get("code", "done") for reply in replies)
