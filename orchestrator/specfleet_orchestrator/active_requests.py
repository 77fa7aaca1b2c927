"""The requests that this orchestrator holds: taking them in, and letting them go."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import structlog

from specfleet_common.errors import RequestError, first_line
from specfleet_common.protocol.entry import Submission, read_entry
from specfleet_common.protocol.request import Request
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Entry, Streams, entry_time
from specfleet_common.settings import Settings
from specfleet_orchestrator.interrupt import CancelledByUserError
from specfleet_orchestrator.lifecycle import Lifecycle, Services
from specfleet_orchestrator.queue.cancels import Cancels
from specfleet_orchestrator.queue.intake import Lane, Ticket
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
    lifecycle: Lifecycle
    task: asyncio.Task[None]
    size: int


class ActiveRequests:
    def __init__(self, settings: Settings, streams: Streams, shared: Services) -> None:
        self.cancels = Cancels(streams, self._cancel)
        self._settings, self._streams = settings, streams
        self._shared = shared
        limit = settings.orchestrator.max_running
        self._slots = Slots(limit)
        self._bulk_slots = Slots(
            limit, must_wait=lambda: with_retries(lambda: streams.redis.xlen(streams.keys.requests))
        )
        self._held: dict[str, ActiveRequest] = {}  # by the ticket's key
        self._arriving: dict[str, Ticket] = {}
        # By lane, or waiting bulk entries could keep out the interactive ones that they wait for.
        self._num_bytes: Counter[bool] = Counter()
        self._num_bulk = 0

    def __len__(self) -> int:
        return len(self._held)

    def __iter__(self) -> Iterator[ActiveRequest]:
        return iter(list(self._held.values()))

    def entry_ids(self, lane: Lane) -> list[str]:
        tickets = [*self._arriving.values(), *(held.lifecycle.ticket for held in self)]
        return [ticket.entry_id for ticket in tickets if ticket.lane == lane]

    def has_room(self, lane: Lane) -> bool:
        max_bulk = self._settings.orchestrator.max_running + MAX_WAITING_BULK
        return self._num_bytes[lane.is_bulk] < MAX_HELD_BYTES and not (
            lane.is_bulk and self._num_bulk >= max_bulk
        )

    async def take(
        self, entries: list[tuple[Ticket, Entry]], find_workers: Callable[[], Awaitable[None]]
    ) -> None:
        known = self._held.keys() | self._arriving.keys()
        entries = [(ticket, entry) for ticket, entry in entries if ticket.key not in known]
        self._arriving |= {ticket.key: ticket for ticket, _ in entries}
        # A request sees every cancel and worker that came before it.
        news = asyncio.gather(self.cancels.catch_up(), find_workers())
        try:
            for ticket, entry in entries:
                await self._take(ticket, entry, news)
            await news
        finally:
            news.cancel()
            for ticket, _ in entries:
                del self._arriving[ticket.key]

    def drop_if_waiting(self, ticket: Ticket) -> None:
        """For a lease that was lost. One that has begun learns it from its next event."""
        if (held := self._held.get(ticket.key)) and not held.lifecycle.has_begun:
            held.task.cancel()

    async def _take(self, ticket: Ticket, entry: Entry, news: Awaitable[object]) -> None:
        decode = partial(_read, entry, ticket.lane)
        submission = decode() if entry.size < _SMALL_BYTES else await asyncio.to_thread(decode)
        owner, ttl_s = self._shared.fleet.exchange.owner, self._settings.result_ttl_s
        results = ResultLog(self._streams, owner, ticket, submission, ttl_s)
        try:
            opened = await results.open()
        except NotOursError:
            return
        await news
        slots = self._bulk_slots if ticket.lane.is_bulk else self._slots
        lifecycle = Lifecycle(self._shared, slots, ticket, results)
        task = asyncio.create_task(lifecycle.run(submission))
        self._held[ticket.key] = ActiveRequest(lifecycle, task, entry.size)
        self._num_bytes[ticket.lane.is_bulk] += entry.size
        self._num_bulk += ticket.lane.is_bulk
        task.add_done_callback(lambda _: self._forget(ticket))
        if isinstance(submission.request, Request):
            self._screen(self._held[ticket.key], submission.request, opened)

    def _screen(self, held: ActiveRequest, request: Request, opened: Opened) -> None:
        """A cancel, the deadline, then overload: the first reason to end a request stands."""
        ticket, interrupt = held.lifecycle.ticket, held.lifecycle.interrupt
        if self.cancels.covers(held.lifecycle.results.id, ticket.entry_id):
            interrupt.set(CancelledByUserError())
        if request.timeout_s is not None:
            late = RequestError("timeout", f"timeout_s: not finished in {request.timeout_s:g} s")
            left_s = request.timeout_s - (opened.now_ms - entry_time(ticket.entry_id)) / 1000
            if left_s <= 0:
                interrupt.set(late)
            timer = asyncio.get_running_loop().call_later(left_s, interrupt.set, late)
            held.task.add_done_callback(lambda _: timer.cancel())
        limit = self._settings.orchestrator.max_backlog
        is_new = ticket.strikes is None and not held.lifecycle.has_begun
        if is_new and not ticket.lane.is_bulk and opened.num_ahead >= limit:
            message = f"the backlog is at its limit of {limit}; try later, under a new id"
            interrupt.set(RequestError("overloaded", message))

    def _forget(self, ticket: Ticket) -> None:
        held = self._held.pop(ticket.key)
        self._num_bytes[ticket.lane.is_bulk] -= held.size
        self._num_bulk -= ticket.lane.is_bulk
        if not held.task.cancelled() and (error := held.task.exception()):
            # Its entry is still ours, so it comes back as a takeover.
            log.error("Redis refused a result", entry=ticket.key, cause=first_line(error))

    def _cancel(self, request_id: str) -> None:
        for held in self._held.values():
            lifecycle = held.lifecycle
            if lifecycle.results.id == request_id and self.cancels.covers(
                request_id, lifecycle.ticket.entry_id
            ):
                lifecycle.interrupt.set(CancelledByUserError())


def _read(entry: Entry, lane: Lane) -> Submission:
    submission = read_entry(entry.fields, entry.size)
    if lane.is_bulk and submission.id is None and isinstance(submission.request, Request):
        missing = RequestError("invalid_request", "id: is required in the bulk lane")
        return replace(submission, request=missing)
    return submission
