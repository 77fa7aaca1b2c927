"""Clients that follow the documented protocol or use ours, and remember all they were shown."""

import json
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from chaos.readers import Event, Readers
from chaos.stage import KEYS, BrokenPromiseError, Stage
from chaos.workload import Body

# These leave the bodies in Redis, and read few at a time.
_EACH = """
local found, after = {}, '-'
while true do
  local entries = redis.call('XRANGE', KEYS[1], after, '+', 'COUNT', 256)
  if #entries == 0 then return found end
  for _, entry in ipairs(entries) do found[#found + 1] = %s end
  after = '(' .. entries[#entries][1]
end
"""
_ENTRY_IDS, _REPLY_IDS = _EACH % "entry[1]", _EACH % "entry[2][2]"
_SCORES = ("logprobs", "prompt_logprobs")


@dataclass
class Call:
    """One request, and what its reader has seen of it."""

    id: str
    body: Body
    lane: str = KEYS.requests
    deletes_result: bool = False  # as its expiry would, so that a stale owner finds nothing
    uses_client: bool = False  # the product's, in place of the bare protocol
    entry_id: str = ""
    events: list[Event] = field(default_factory=list)  # read since Redis last lost data
    streamed: list[int] = field(default_factory=list)  # the tokens of those
    shown: list[int] = field(default_factory=list)  # tokens, which can never be taken back
    last: Event = field(default_factory=dict)

    @property
    def outcome(self) -> tuple[str | None, ...]:
        usage = json.loads(self.last.get("usage", "{}"))
        usage.pop("completion_tokens_details", None)  # of a prediction, which the calm run lacks
        return *(self.last.get(n) for n in ("token_ids", "text", "finish_reason")), str(usage)

    @property
    def prompt_logprobs(self) -> list[dict[str, Any]]:
        return _joined([self.last], "prompt_logprobs")


class Audience:
    """The clients of one run, which check each event as it comes."""

    def __init__(self, stage: Stage, readers: Readers, name: str) -> None:
        self.stage = stage
        self.calls: list[Call] = []
        self.open: dict[str, Call] = {}  # by the key of its result
        self.num_ended = self.num_resent = self.num_reopened = 0
        self._readers = readers
        self._reading: dict[Future[list[Event]], Call] = {}
        self._name = name

    @property
    def num_open(self) -> int:
        return len(self.open) + len(self._reading)

    @property
    def _redis(self) -> Any:
        return self.stage.redis

    def send(self, call: Call) -> None:
        self.calls.append(call)
        if call.uses_client:
            body = call.body | {"id": call.id, "reply_to": self._name}
            self._reading[self._readers.send(body, bulk=call.lane == KEYS.batch)] = call
        else:
            self._add(call)

    def read_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.read()
            self.stage.tend()
            time.sleep(0.02)

    def wait_for_an_ending(self) -> None:
        before = self.num_ended

        def has_one_ended() -> bool:
            self.read()
            return self.num_ended > before or not self.num_open

        waiting = [call.id for call in (*self.open.values(), *self._reading.values())]
        self.stage.wait_until(has_one_ended, f"any request to end, such as {waiting[:3]}")

    def read(self) -> None:
        for reading in [reading for reading in self._reading if reading.done()]:
            call = self._reading.pop(reading)
            call.events = reading.result()
            call.shown = _streamed(call.events)
            self._close(call)
        cursors = {key: f"{len(call.events)}-0" for key, call in self.open.items()}
        for key, entries in self._redis.xread(cursors, block=50) if cursors else ():
            call = self.open[key]
            for entry_id, event in entries:
                if entry_id != f"{len(call.events) + 1}-0" or key not in self.open:
                    raise BrokenPromiseError(f"{call.id}: event {entry_id} is out of place")
                call.events.append(event)
                call.streamed += _streamed([event])
                if event["type"] in ("done", "error"):
                    del self.open[key]
                    self._close(call)
            tokens = call.streamed
            if tokens[: len(call.shown)] != call.shown[: len(tokens)]:
                raise BrokenPromiseError(f"{call.id}: {call.shown} came again as {tokens}")
            call.shown += tokens[len(call.shown) :]

    def recover(self) -> None:
        """Reads again from the start after Redis lost data, and sends again what is gone."""
        lanes = (KEYS.requests, KEYS.batch)
        queued = {lane: set(self._redis.eval(_ENTRY_IDS, 1, lane)) for lane in lanes}
        ended = self._replies()  # second, because an entry goes when its reply comes
        for call in (call for call in self.calls if not call.uses_client):
            key = KEYS.results(call.id)
            if call.entry_id not in queued[call.lane] and call.id not in ended:
                self.num_resent += 1
                self.num_reopened += key not in self.open
                self._add(call)
            elif key not in self.open and call.entry_id in queued[call.lane]:
                self.num_reopened += 1
                self.open[key] = call
            if key in self.open:
                call.events = []
                call.streamed = []

    def audit(self) -> None:
        """Checks, once all is quiet, that each request ended once and got nothing more."""
        replies = self._replies()
        for call in self.calls:
            # The product's client sends nothing again once it has its ending, which Redis may lose.
            if replies[call.id] != 1 and (replies[call.id] or not call.uses_client):
                raise BrokenPromiseError(f"{call.id} ended {replies[call.id]} times")
            if call.uses_client:
                continue
            key = KEYS.results(call.id)
            events = [event for _, event in self._redis.xrange(key)]
            if events and (events != call.events or self._redis.ttl(key) < 0):
                raise BrokenPromiseError(f"{call.id}: its events changed after they were read")

    def _replies(self) -> Counter[str]:
        return Counter(self._redis.eval(_REPLY_IDS, 1, KEYS.replies(self._name)))

    def _add(self, call: Call) -> None:
        body = call.body | {"id": call.id, "reply_to": self._name}
        call.entry_id = self._redis.xadd(call.lane, {"json": json.dumps(body)})
        self.open[KEYS.results(call.id)] = call

    def _close(self, call: Call) -> None:
        *before, call.last = call.events
        if call.last["type"] != "done":
            raise BrokenPromiseError(f"{call.id} ended in {call.last}")
        if (
            [event["type"] for event in before] != ["start"] + ["tokens"] * (len(before) - 1)
            or _streamed(before) != json.loads(call.last["token_ids"])
            or "".join(event["text"] for event in before[1:]) != call.last["text"]
            or any(_joined(before, name) != _joined([call.last], name) for name in _SCORES)
        ):
            raise BrokenPromiseError(f"{call.id}: its events do not join to its last one")
        if "prompt_logprobs" in call.body:
            early = list(takewhile(lambda event: not _streamed([event]), before))
            if len(_joined(early, "prompt_logprobs")) != int(before[0]["prompt_tokens"]):
                raise BrokenPromiseError(f"{call.id}: its prompt was not scored once, and first")
        self.num_ended += 1
        if call.deletes_result:
            self._redis.delete(KEYS.results(call.id))


def _joined(events: list[Event], name: str) -> list[Any]:
    return [item for event in events for item in json.loads(event.get(name, "[]"))]


def _streamed(events: list[Event]) -> list[int]:
    return [t for e in events if e["type"] == "tokens" for t in json.loads(e["token_ids"])]
