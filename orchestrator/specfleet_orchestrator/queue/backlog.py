"""Holds the interactive lane to its limit, at the cost of whoever fills it."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from specfleet_common.errors import RequestError
from specfleet_common.protocol.keys import EntryKey
from specfleet_common.protocol.share import Share
from specfleet_common.redis.streams import entry_time

# A full backlog of entries this small fits in memory.
_SMALL_BYTES = 2**16

Name = TypeVar("Name")


@dataclass(frozen=True)
class Queued:
    """A request that counts towards the backlog."""

    share: Share
    size: int  # of its entry, in bytes
    is_waiting: Callable[[], bool]  # it has no slot yet, and no event
    refuse: Callable[[Exception], None]


class Backlog:
    """This orchestrator's part of the backlog, by tenant.

    Entries spread over the orchestrators a few at a time, so each sees a flood as the others do.
    """

    def __init__(
        self, limit: int, max_bytes: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._limit = limit
        self._free_bytes = max_bytes
        self._bytes_by_tenant: Counter[str] = Counter()
        self._clock = clock
        self._held: dict[EntryKey, Queued] = {}  # oldest first
        self._by_tenant: Counter[str] = Counter()
        self._by_call: Counter[tuple[str, str]] = Counter()  # only the choices after the first
        self._calls: set[tuple[str, str]] = set()
        self._ended: deque[tuple[float, EntryKey, str]] = deque(maxlen=limit)  # when, and whose

    def admit(self, key: EntryKey, queued: Queued, num_ahead: int, age_s: float) -> None:
        """Adds a new request, or refuses it, or refuses a greedier caller's in its place.

        `num_ahead` entries are before it now. Its tenant's earlier ones that have ended in the
        `age_s` since it was sent count too, or a burst that is read no faster than it is served
        would all pass.
        """
        # A tenant gets at most half of the memory that others leave, so the lane is always read.
        num_bytes = self._bytes_by_tenant[queued.share.tenant] + queued.size
        if queued.size > _SMALL_BYTES and num_bytes > self._free_bytes:
            problem = "too many large requests are queued; try later, under a new id"
            queued.refuse(RequestError("overloaded", problem))
            return
        num_ended = self._num_ended_within(age_s, key, queued.share.tenant)
        backlog = max(num_ahead, len(self._held) + num_ended)
        if backlog < self._limit or self._make_room(queued.share, num_ahead):
            self.add(key, queued)
        else:
            queued.refuse(self._refusal())

    def add(self, key: EntryKey, queued: Queued) -> None:
        call = queued.share.tenant, queued.share.call
        self._held[key] = queued
        self._by_tenant[queued.share.tenant] += 1
        self._bytes_by_tenant[queued.share.tenant] += queued.size
        self._free_bytes -= queued.size
        if call in self._calls:
            self._by_call[call] += 1
        self._calls.add(call)

    def end(self, key: EntryKey) -> None:
        if key in self._held:
            self._ended.append((self._clock(), key, self._remove(key).share.tenant))

    def _remove(self, key: EntryKey) -> Queued:
        queued = self._held.pop(key)
        call = queued.share.tenant, queued.share.call
        _count_down(self._by_tenant, queued.share.tenant)
        _count_down(self._bytes_by_tenant, queued.share.tenant, queued.size)
        self._free_bytes += queued.size
        if call in self._by_call:
            _count_down(self._by_call, call)
        else:
            self._calls.remove(call)
        return queued

    def _num_ended_within(self, seconds: float, key: EntryKey, tenant: str) -> int:
        since = self._clock() - seconds
        sent_at = entry_time(key.id)
        count = 0
        for ended_at, other, whose in reversed(self._ended):
            if ended_at <= since:
                break
            count += whose == tenant and entry_time(other.id) <= sent_at
        return count

    def _make_room(self, share: Share, num_ahead: int) -> bool:
        """Refuses the newest waiting request of one who would still hold as many as this caller."""
        if not (is_greedier := self._greedier_than(share)):
            return False
        for key, queued in reversed(self._held.items()):
            if is_greedier(queued.share) and queued.is_waiting():
                self._remove(key).refuse(self._refusal())
                return True
        return num_ahead < 2 * self._limit  # they are all running, and a stream is never refused

    def _greedier_than(self, share: Share) -> Callable[[Share], bool] | None:
        """Picks out the requests of the largest tenant, or else of this tenant's largest call."""
        for tenant, count in self._by_tenant.most_common(1):
            if count > self._by_tenant[share.tenant] + 1:
                return lambda other: other.tenant == tenant
        call = share.tenant, share.call
        num_held = self._by_call[call] + (call in self._calls)
        calls = [other for other in self._by_call if other[0] == share.tenant]
        largest = max(calls, key=self._by_call.__getitem__, default=call)
        if self._by_call[largest] > num_held:
            return lambda other: (other.tenant, other.call) == largest
        return None

    def _refusal(self) -> RequestError:
        message = f"the backlog is at its limit of {self._limit}; try later, under a new id"
        return RequestError("overloaded", message)


def _count_down(counts: Counter[Name], name: Name, amount: int = 1) -> None:
    counts[name] -= amount
    if not counts[name]:
        del counts[name]
