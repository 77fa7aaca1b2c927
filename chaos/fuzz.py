"""`python -m chaos.fuzz`: mangled entries and messages get an error, and no crash or hang."""

import json
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import msgpack
import typer

from chaos import workload
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.errors import RequestError
from specfleet_common.protocol import messages
from specfleet_common.protocol.entry import read_entry
from specfleet_common.protocol.events import ErrorEvent, encode_event
from specfleet_common.protocol.request import Request
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Draws, LogitBias, Logprobs, PromptScore, Sampling

# An input is a few hundred bytes, and takes well under a millisecond.
_HANG_CPU_S = 1.0
_ODD: list[Any] = [None, True, -1, 0, 2**63 - 1, -(2**63), 2**64 - 1, 1e308, float("nan"), 0.5]
_ODD += ["", "\0", "é" * 300, "1-0", "[", "9" * 5000, "\\ud800", [], {}, [[]], [None], {"": {}}]
_ODD_BYTES = [b"\xc1", b"\xdd\xff\xff\xff\xff", b"\xd6\xff\0\0\0\0", b"\xc7\0\1", b"\x81\x90\0"]
_ODD_BYTES += [b"\x91" * 1100, b"[" * 1100, b'"\\ud800"', b"\xed\xa0\x80", b"1e999", b"9" * 5000]

_HEADER: dict[str, Any] = {"request": "1-0", "owner": "o", "round": 3, "traceparent": ""}
_TREE = TokenTree([4, 5], [-1, 0], [-0.5, -1.5], [False, True])
_DRAWS = [Draws([4], [5, 6], [0.0, -1.25], [6])]
_SETUP = RequestSetup(2, Sampling(300, logit_bias=LogitBias([3], [-1.5])))
_MESSAGES = messages.encode(
    [
        messages.VerifyJob(**_HEADER, base=0, tokens=[7], setup=_SETUP, tree=_TREE, draws=_DRAWS),
        messages.Drafted(**_HEADER, worker="w", tree=_TREE, draws=_DRAWS),
        messages.Verified(**_HEADER, worker="w", path=[0], bonus=8, logprobs=[Logprobs(0, [])]),
        messages.ScoreJob(**_HEADER, base=2, tokens=[], start=1, num_top=1),
        messages.Scored(**_HEADER, worker="w", scores=[PromptScore(-1.5, [(4, -0.5)], 2)]),
    ]
)


def try_entry(rng: random.Random) -> str:
    body = workload.request(rng, max_tokens=9)
    body |= {name: rng.choice(_ODD) for name in rng.sample(list(Request.model_fields), 1)}
    body = _bend(rng, body) if rng.random() < 0.5 else body
    fields = [(b"json", json.dumps(body).encode())]
    if (form := rng.randrange(3)) == 0:
        fields = [(b"msgpack", msgpack.packb(body))]
    elif form == 1 and isinstance(body, dict):
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in body.items()}
        fields = [(name.encode(), text.encode()) for name, text in texts.items()]
    if fields and rng.random() < 0.5:
        name, value = fields[at := rng.randrange(len(fields))]
        fields[at] = rng.choice([(name, _mangle(rng, value)), (_mangle(rng, name), value)])
    submission = read_entry(fields)
    (submission.metadata or "").encode()  # what goes back to Redis must be UTF-8
    if isinstance(submission.request, RequestError):
        return encode_event(ErrorEvent.of(submission.request))["code"]
    return "valid"


def try_messages(rng: random.Random) -> str:
    bent = msgpack.packb(_bend(rng, msgpack.unpackb(_MESSAGES)))
    try:
        messages.decode(rng.choice([bent, _mangle(rng, _MESSAGES)]))
    except messages.MessageError:
        return "refused"
    return "valid"


def _bend(rng: random.Random, value: Any) -> Any:
    """The same structure, with one part dropped or replaced."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(_ODD)
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    bent: Any = value.copy()
    if rng.random() < 0.1:
        del bent[key]
    else:
        bent[key] = _bend(rng, bent[key])
    return bent


def _mangle(rng: random.Random, data: bytes) -> bytes:
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        piece = rng.choice(
            [b"", rng.randbytes(1), rng.choice(_ODD_BYTES), data[start // 2 : start]]
        )
        data = data[:start] + piece + data[start + rng.choice([0, 1, 1, 4, len(data)]) :]
    return data


def fuzz(attempt: Callable[[random.Random], str], seeds: range) -> Counter[str]:
    outcomes = Counter[str]()
    for seed in seeds:
        started = time.thread_time()
        try:
            outcomes[attempt(random.Random(seed))] += 1
            if time.thread_time() - started > _HANG_CPU_S:
                raise TimeoutError
        except Exception as error:
            error.add_note(f"repeat it with --seed {seed} --inputs 1")
            raise
    return outcomes


def main(inputs: Annotated[int, typer.Option(min=1)] = 200_000, seed: int = 0) -> None:
    for name, attempt in (("entries", try_entry), ("messages", try_messages)):
        print(f"{name}: {dict(fuzz(attempt, range(seed, seed + inputs)))}")


if __name__ == "__main__":
    typer.run(main)
