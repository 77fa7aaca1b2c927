"""Takes requests in, and lets them go."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import structlog

from specfleet_common.errors import RequestError, first_line, invalid
from specfleet_common.protocol.entry import Submission, read_entry
from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.protocol.request import Request
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Entry, Streams, entry_time
from specfleet_common.settings import Settings
from specfleet_orchestrator.interrupt import CancelledByUserError
from specfleet_orchestrator.lifecycle import Lifecycle, Services
from specfleet_orchestrator.queue.cancels import Cancels
from specfleet_orchestrator.queue.leases import Lease
from specfleet_orchestrator.queue.result_log import NotOursError, Opened, ResultLog
from specfleet_orchestrator.queue.slots import Slots

# Past these, entries wait in Redis, where they cost us no memory and any orchestrator gets them.
MAX_WAITING_BULK = 256
MAX_HELD_BYTES = 256 * 2**20  # in each lane
# Decoding a larger entry could hold up running requests.
_SMALL_BYTES = 2**16

log = structlog.get_logger()


@dataclass(frozen=True)
class ActiveRequest:
    """A request's lifecycle, the task that runs it, and its entry's size in bytes."""

    lifecycle: Lifecycle
    task: asyncio.Task[None]
    size: int


class ActiveRequests:
    """The requests that this orchestrator holds, waiting or running, with a task for each."""

    def __init__(self, settings: Settings, streams: Streams, services: Services) -> None:
        self.cancels = Cancels(streams, self._cancel)
        self._settings = settings
        self._streams = streams
        self._services = services
        limit = settings.orchestrator.max_running
        num_interactive = partial(with_retries, lambda: streams.redis.xlen(streams.keys.requests))
        self._slots = {Lane.INTERACTIVE: Slots(limit), Lane.BULK: Slots(limit, num_interactive)}
        self._active: dict[EntryKey, ActiveRequest] = {}
        self._arriving: set[EntryKey] = set()
        # By lane, or waiting bulk entries could keep out the interactive ones that they wait for.
        self._num_bytes: Counter[Lane] = Counter()
        self._num_requests: Counter[Lane] = Counter()

    def __len__(self) -> int:
        return len(self._active)

    def __iter__(self) -> Iterator[ActiveRequest]:
        return iter(list(self._active.values()))

    def entry_ids(self, lane: Lane) -> list[str]:
        return [key.id for key in (*self._arriving, *self._active) if key.lane is lane]

    def has_room(self, lane: Lane) -> bool:
        max_bulk = self._settings.orchestrator.max_running + MAX_WAITING_BULK
        is_full = lane is Lane.BULK and self._num_requests[lane] >= max_bulk
        return self._num_bytes[lane] < MAX_HELD_BYTES and not is_full

    async def take(
        self, entries: list[tuple[Lease, Entry]], find_workers: Callable[[], Awaitable[None]]
    ) -> None:
        """Claims each new entry's id, in the entries' order, and starts its lifecycle."""
        keys = {lease.key for lease, _ in entries} - self._active.keys() - self._arriving
        self._arriving |= keys
        # A request sees every cancel and worker that came before it.
        news = asyncio.gather(self.cancels.catch_up(), find_workers())
        try:
            for lease, entry in entries:
                if lease.key in keys:
                    await self._take(lease, entry, news)
            await news
        finally:
            news.cancel()
            self._arriving -= keys

    def drop_if_waiting(self, key: EntryKey) -> None:
        """Drops a request whose lease is lost. One that has begun learns it at its next event."""
        if (active := self._active.get(key)) and not active.lifecycle.has_begun:
            active.task.cancel()

    async def _take(self, lease: Lease, entry: Entry, news: Awaitable[object]) -> None:
        key = lease.key
        decode = partial(_read, entry, key.lane)
        submission = decode() if entry.size < _SMALL_BYTES else await asyncio.to_thread(decode)
        owner = self._services.fleet.exchange.owner
        results = ResultLog(self._streams, owner, key, submission, self._settings.result_ttl_s)
        try:
            opened = await results.open()
        except NotOursError:
            return
        await news
        lifecycle = Lifecycle(self._services, self._slots[key.lane], lease, results)
        task = asyncio.create_task(lifecycle.run(submission))
        self._active[key] = ActiveRequest(lifecycle, task, entry.size)
        self._num_bytes[key.lane] += entry.size
        self._num_requests[key.lane] += 1
        task.add_done_callback(lambda _: self._forget(key))
        if isinstance(submission.request, Request):
            self._screen(self._active[key], submission.request, opened)

    def _screen(self, active: ActiveRequest, request: Request, opened: Opened) -> None:
        """Looks for a cancel, then the deadline, then overload. The first of them stands."""
        lease, interrupt = active.lifecycle.lease, active.lifecycle.interrupt
        if self.cancels.covers(active.lifecycle.results.id, lease.key.id):
            interrupt.set(CancelledByUserError())
        if request.timeout_s is not None:
            late = RequestError("timeout", f"not finished in {request.timeout_s:g} s", "timeout_s")
            left_s = request.timeout_s - (opened.now_ms - entry_time(lease.key.id)) / 1000
            if left_s <= 0:
                interrupt.set(late)
            timer = asyncio.get_running_loop().call_later(left_s, interrupt.set, late)
            active.task.add_done_callback(lambda _: timer.cancel())
        limit = self._settings.orchestrator.max_backlog
        is_new = not (lease.is_takeover or active.lifecycle.has_begun)
        if is_new and lease.key.lane is Lane.INTERACTIVE and opened.queue_position >= limit:
            message = f"the backlog is at its limit of {limit}; try later, under a new id"
            interrupt.set(RequestError("overloaded", message))

    def _forget(self, key: EntryKey) -> None:
        active = self._active.pop(key)
        self._num_bytes[key.lane] -= active.size
        self._num_requests[key.lane] -= 1
        if not active.task.cancelled() and (error := active.task.exception()):
            # Its entry is still ours, so it comes back as a takeover.
            log.error("Redis refused a result", entry=str(key), cause=first_line(error))

    def _cancel(self, request_id: str) -> None:
        for key, active in self._active.items():
            is_named = active.lifecycle.results.id == request_id
            if is_named and self.cancels.covers(request_id, key.id):
                active.lifecycle.interrupt.set(CancelledByUserError())


def _read(entry: Entry, lane: Lane) -> Submission:
    submission = read_entry(entry.fields, entry.size)
    if lane is Lane.BULK and submission.id is None and isinstance(submission.request, Request):
        return replace(submission, request=invalid("id", "is required in the bulk lane"))
    return submission
