"""A client that follows the documented protocol, and remembers all that it was shown."""

import json
from collections import Counter
from dataclasses import dataclass, field

from chaos.stage import KEYS, BrokenPromiseError, Stage
from chaos.workload import Body

Event = dict[str, str]


@dataclass
class Call:
    """One request, and what its reader has seen of it."""

    id: str
    body: Body
    lane: str = KEYS.requests
    deletes_result: bool = False  # as its expiry would, so that a stale owner finds nothing
    entry_id: str = ""
    events: list[Event] = field(default_factory=list)  # read since Redis last lost data
    shown: list[int] = field(default_factory=list)  # tokens, which can never be taken back
    last: Event = field(default_factory=dict)

    @property
    def outcome(self) -> tuple[str | None, ...]:
        return tuple(self.last.get(n) for n in ("token_ids", "text", "finish_reason", "usage"))


class Audience:
    """The client of one run, which checks each event as it comes."""

    def __init__(self, stage: Stage, name: str) -> None:
        self.calls: list[Call] = []
        self.open: dict[str, Call] = {}  # by the key of its result
        self.num_resent = 0
        self._redis = stage.redis
        self._name = name

    def send(self, call: Call) -> None:
        self.calls.append(call)
        self._add(call)

    def read(self) -> None:
        cursors = {key: f"{len(call.events)}-0" for key, call in self.open.items()}
        for key, entries in self._redis.xread(cursors, block=50) if cursors else ():
            call = self.open[key]
            for entry_id, event in entries:
                if entry_id != f"{len(call.events) + 1}-0" or key not in self.open:
                    raise BrokenPromiseError(f"{call.id}: event {entry_id} is out of place")
                call.events.append(event)
                if event["type"] in ("done", "error"):
                    self._close(call)
            tokens = _streamed(call.events)
            if tokens[: len(call.shown)] != call.shown[: len(tokens)]:
                raise BrokenPromiseError(f"{call.id}: {call.shown} came again as {tokens}")
            call.shown += tokens[len(call.shown) :]

    def recover(self) -> None:
        """Reads again from the start after Redis lost data, and sends again what is gone."""
        queued = {c.id for c in self.calls if self._redis.xrange(c.lane, c.entry_id, c.entry_id)}
        ended = self._replies()  # second, because an entry goes when its reply comes
        for call in self.calls:
            key = KEYS.results(call.id)
            if call.id not in queued and call.id not in ended:
                self.num_resent += 1
                self._add(call)
            if key in self.open or call.id in queued or call.id not in ended:
                self.open[key] = call
                call.events = []

    def audit(self) -> None:
        """Checks, once all is quiet, that each request ended once and got nothing more."""
        replies = self._replies()
        for call in self.calls:
            if replies[call.id] != 1:
                raise BrokenPromiseError(f"{call.id} ended {replies[call.id]} times")
            key = KEYS.results(call.id)
            events = [event for _, event in self._redis.xrange(key)]
            if events and (events != call.events or self._redis.ttl(key) < 0):
                raise BrokenPromiseError(f"{call.id}: its events changed after they were read")

    def _add(self, call: Call) -> None:
        body = call.body | {"id": call.id, "reply_to": self._name}
        call.entry_id = self._redis.xadd(call.lane, {"json": json.dumps(body)})
        self.open[KEYS.results(call.id)] = call

    def _close(self, call: Call) -> None:
        *before, call.last = call.events
        if call.last["type"] != "done":
            raise BrokenPromiseError(f"{call.id} ended in {call.last}")
        logprobs = [item for event in before for item in json.loads(event.get("logprobs", "[]"))]
        if (
            [event["type"] for event in before] != ["start"] + ["tokens"] * (len(before) - 1)
            or _streamed(before) != json.loads(call.last["token_ids"])
            or "".join(event["text"] for event in before[1:]) != call.last["text"]
            or logprobs != json.loads(call.last.get("logprobs", "[]"))
        ):
            raise BrokenPromiseError(f"{call.id}: its events do not join to its last one")
        del self.open[KEYS.results(call.id)]
        if call.deletes_result:
            self._redis.delete(KEYS.results(call.id))

    def _replies(self) -> Counter[str]:
        return Counter(reply["id"] for _, reply in self._redis.xrange(KEYS.replies(self._name)))


def _streamed(events: list[Event]) -> list[int]:
    return [t for e in events if e["type"] == "tokens" for t in json.loads(e["token_ids"])]
