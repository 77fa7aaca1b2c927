"""Takes requests in, and lets them go."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil

import structlog

from specfleet_common.errors import RequestError, first_line, invalid
from specfleet_common.protocol.entry import Submission
from specfleet_common.protocol.keys import EntryKey, Lane
from specfleet_common.protocol.request import Request
from specfleet_common.redis.streams import Entry, Streams, entry_time
from specfleet_common.sandbox.lines import Line, Lines
from specfleet_common.settings import Settings
from specfleet_orchestrator.interrupt import CancelledByUserError
from specfleet_orchestrator.lifecycle import Lifecycle, Services
from specfleet_orchestrator.queue.backlog import Backlog, Queued
from specfleet_orchestrator.queue.cancels import Cancels
from specfleet_orchestrator.queue.intake import Intake
from specfleet_orchestrator.queue.leases import Lease
from specfleet_orchestrator.queue.result_log import NotOursError, Opened, ResultLog
from specfleet_orchestrator.queue.slots import Slots

# Past these, entries wait in Redis, where they cost us no memory and any orchestrator gets them.
MAX_WAITING_BULK = 256
MAX_HELD_BYTES = 256 * 2**20  # in each lane
# Past this, a large entry that waits to be decoded is dropped, and fetched again in its turn.
MAX_UNDECODED_BYTES = 64 * 2**20
_QUICK_BYTES = 2**12  # decoding such an entry takes a millisecond at most
_MIN_BULK_SHARE = 1 / 8  # of the slots

log = structlog.get_logger()


@dataclass(frozen=True)
class ActiveRequest:
    """A request's lifecycle, and the task that runs it."""

    lifecycle: Lifecycle
    task: asyncio.Task[None]


@dataclass(frozen=True)
class _Arrival:
    """An entry that has been decoded."""

    lease: Lease
    submission: Submission


class ActiveRequests:
    """The requests that this orchestrator holds, waiting or running, with a task for each."""

    def __init__(self, settings: Settings, streams: Streams, services: Services) -> None:
        self.cancels = Cancels(streams, self._cancel)
        self._settings = settings
        self._streams = streams
        self._services = services
        self._slots = {lane: Slots(settings.orchestrator.max_running) for lane in Lane}
        self._backlog = Backlog(settings.orchestrator.max_backlog, MAX_HELD_BYTES)
        self._active: dict[EntryKey, ActiveRequest] = {}
        self._arriving: set[EntryKey] = set()
        self._num_undecoded_bytes = 0
        self._refetching = Lines(1)
        # By lane, or waiting bulk entries could keep interactive ones out.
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
        self,
        entries: list[tuple[Lease, Entry]],
        intake: Intake,
        find_workers: Callable[[], Awaitable[None]],
    ) -> None:
        """Claims each new entry's id and starts its lifecycle: in order, but for large entries."""
        small: list[tuple[Lease, Entry]] = []
        for lease, entry in entries:
            if lease.key in self._active or lease.key in self._arriving:
                continue
            self._arriving.add(lease.key)
            if self._services.admission.is_large(entry.size):
                self._take_aside(lease, entry, intake, find_workers)
            else:
                small.append((lease, entry))
        if small:
            try:
                await self._take(small, find_workers)
            finally:
                self._arriving -= {lease.key for lease, _ in small}

    def drop_if_waiting(self, key: EntryKey) -> None:
        """Drops a request whose lease is lost. One that has begun learns it at its next event."""
        if (active := self._active.get(key)) and not active.lifecycle.has_begun:
            active.task.cancel()

    def _take_aside(
        self,
        lease: Lease,
        entry: Entry,
        intake: Intake,
        find_workers: Callable[[], Awaitable[None]],
    ) -> None:
        """Takes an entry in a task of its own, which is cancelled when the caller's task ends."""
        caller = asyncio.current_task()
        assert caller
        size = entry.size

        async def fetch_in_turn() -> None:
            async with self._refetching.turn(Line.of(size)):
                if fetched := await intake.fetch(lease.key):
                    await self._take([(lease, fetched)], find_workers)

        fits = self._num_undecoded_bytes + size <= MAX_UNDECODED_BYTES
        num_held = size if fits else 0
        taking = self._take([(lease, entry)], find_workers) if fits else fetch_in_turn()
        task = asyncio.create_task(taking)
        self._num_undecoded_bytes += num_held

        def cancel(_: object) -> None:
            task.cancel()

        def finish(_: object) -> None:
            caller.remove_done_callback(cancel)
            self._arriving.discard(lease.key)
            self._num_undecoded_bytes -= num_held
            _report_failure(lease.key, task)

        caller.add_done_callback(cancel)
        task.add_done_callback(finish)

    async def _take(
        self, entries: list[tuple[Lease, Entry]], find_workers: Callable[[], Awaitable[None]]
    ) -> None:
        async def read_news() -> None:
            """A request sees every cancel and worker that came before it."""
            await asyncio.gather(self.cancels.catch_up(), find_workers())

        num_breaks = self._streams.primary.num_breaks
        news = asyncio.create_task(read_news())  # a bare `gather` would log its own cancelling
        try:
            arrivals = [await self._decode(lease, entry) for lease, entry in entries]
            ids = [arrival.submission.id for arrival in arrivals if arrival.submission.id]
            # One trip to Redis after another is too slow for a burst, but an id goes to the first.
            groups = [arrivals] if len(set(ids)) == len(ids) else [[one] for one in arrivals]
            for group in groups:
                logs = await asyncio.gather(*map(self._open, group))
                await news
                if num_breaks != self._streams.primary.num_breaks:
                    return  # a new primary may have other entries under their ids; see `take_over`
                for arrival, opened_log in zip(group, logs, strict=True):
                    if opened_log:
                        self._start(arrival, *opened_log)
        finally:
            news.cancel()

    async def _decode(self, lease: Lease, entry: Entry) -> _Arrival:
        if entry.size > _QUICK_BYTES:
            await asyncio.sleep(0)  # or sixteen of them would be one long pause
        submission = await self._services.admission.read(entry.fields, entry.size)
        is_nameless = submission.id is None and isinstance(submission.request, Request)
        if is_nameless and lease.key.lane is Lane.BULK:
            submission = replace(submission, request=invalid("id", "is required in the bulk lane"))
        return _Arrival(lease, submission)

    async def _open(self, arrival: _Arrival) -> tuple[ResultLog, Opened] | None:
        owner = self._services.fleet.exchange.owner
        ttl_s = self._settings.result_ttl_s
        results = ResultLog(self._streams, owner, arrival.lease.key, arrival.submission, ttl_s)
        try:
            return results, await results.open()
        except NotOursError:
            return None

    def _start(self, arrival: _Arrival, results: ResultLog, opened: Opened) -> None:
        key, size = arrival.lease.key, arrival.submission.size
        request = arrival.submission.request
        slot = self._slots[key.lane].claim(request, key)
        lifecycle = Lifecycle(self._services, slot, arrival.lease, results)
        task = asyncio.create_task(lifecycle.run(arrival.submission))
        self._active[key] = active = ActiveRequest(lifecycle, task)
        self._count(key.lane, 1, size)
        task.add_done_callback(lambda _: self._forget(key, size))
        if not isinstance(request, Request):
            return
        age_s = (opened.now_ms - entry_time(key.id)) / 1000
        if self._screen(active, request, age_s) and key.lane is Lane.INTERACTIVE:
            is_new = not (arrival.lease.is_takeover or lifecycle.has_begun)
            queued = Queued(
                slot.share,
                size,
                is_waiting=lambda: not (slot.granted.is_set() or lifecycle.has_begun),
                refuse=lifecycle.interrupt.set,
            )
            if is_new:
                self._backlog.admit(key, queued, opened.queue_position, age_s)
            else:
                self._backlog.add(key, queued)

    def _screen(self, active: ActiveRequest, request: Request, age_s: float) -> bool:
        """Looks for a cancel, and then sets the deadline. Returns whether the request may go on."""
        lease, interrupt = active.lifecycle.lease, active.lifecycle.interrupt
        if self.cancels.covers(active.lifecycle.results.id, lease.key.id):
            interrupt.set(CancelledByUserError())
            return False
        if request.timeout_s is not None:
            late = RequestError("timeout", f"not finished in {request.timeout_s:g} s", "timeout_s")
            if (left_s := request.timeout_s - age_s) <= 0:
                interrupt.set(late)
                return False
            timer = asyncio.get_running_loop().call_later(left_s, interrupt.set, late)
            active.task.add_done_callback(lambda _: timer.cancel())
        return True

    def _count(self, lane: Lane, num_requests: int, num_bytes: int) -> None:
        """Counts requests in or out. Bulk ones get the slots that interactive ones leave."""
        self._num_requests[lane] += num_requests
        self._num_bytes[lane] += num_bytes
        limit = self._settings.orchestrator.max_running
        num_spare = limit - self._num_requests[Lane.INTERACTIVE]
        self._slots[Lane.BULK].set_limit(max(num_spare, ceil(_MIN_BULK_SHARE * limit)))

    def _forget(self, key: EntryKey, size: int) -> None:
        self._backlog.end(key)
        self._count(key.lane, -1, -size)
        _report_failure(key, self._active.pop(key).task)

    def _cancel(self, request_id: str) -> None:
        for key, active in self._active.items():
            is_named = active.lifecycle.results.id == request_id
            if is_named and self.cancels.covers(request_id, key.id):
                active.lifecycle.interrupt.set(CancelledByUserError())


def _report_failure(key: EntryKey, task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        # Its entry is still ours, so it comes back as a takeover.
        log.error("Redis refused a result", entry=str(key), cause=first_line(error))
