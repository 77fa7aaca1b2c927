"""Carries jobs to workers, and their replies back to the rounds that wait for them."""

import asyncio
from collections import defaultdict, deque
from dataclasses import dataclass

from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.messages import (
    Ahead,
    Header,
    Job,
    Release,
    Reply,
    ScoreJob,
    Started,
    VerifyJob,
)
from specfleet_common.redis import inbox
from specfleet_common.redis.streams import Streams

# So many releases are kept, to be sent again if Redis may have lost them.
_MAX_RELEASES = 1024


@dataclass
class PendingJob:
    """A job that was sent, and what has been heard of it."""

    round: int
    sent: Job | None = None
    reply: Reply | None = None
    has_started: bool = False
    ahead: TokenTree | None = None
    _waiter: asyncio.Future[None] | None = None

    async def wait(self, timeout_s: float) -> None:
        """Waits for the reply. `asyncio.wait` would take a turn of the event loop more."""
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(timeout_s, self.wake)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Exchange:
    """The orchestrator's mail: jobs out to workers' inboxes, and replies in from its own."""

    def __init__(self, streams: Streams, owner: str) -> None:
        self.streams = streams
        self.owner = owner
        self._outbox: defaultdict[str, list[Header]] = defaultdict(list)
        self._posted = asyncio.Event()
        self._awaited: dict[tuple[str, str], PendingJob] = {}
        self._released: deque[tuple[str, str]] = deque(maxlen=_MAX_RELEASES)

    def ask(self, worker: str, job: Job) -> PendingJob:
        """Posts a job. Replies to this request's earlier jobs on that worker are now dropped."""
        pending = self._awaited.get((worker, job.request))
        if not (pending and pending.round == job.round):
            pending = self._awaited[worker, job.request] = PendingJob(job.round)
        pending.sent = job
        self._post(worker, job)
        return pending

    def release(self, worker: str, request: str, traceparent: str) -> None:
        self._awaited.pop((worker, request), None)
        self._released.append((worker, request))
        self._post_release(worker, request, traceparent)

    async def send_forever(self) -> None:
        while True:
            await self._posted.wait()
            await self.flush()

    async def flush(self) -> None:
        """Sends all that was posted in one turn of the event loop, as one entry a worker."""
        self._posted.clear()
        while self._outbox:
            worker = next(iter(self._outbox))
            await inbox.send(self.streams, worker, self._outbox.pop(worker))

    async def receive_forever(self) -> None:
        mail = inbox.Inbox(self.streams, self.owner)
        num_breaks = self.streams.primary.num_breaks
        while True:
            for message in await mail.receive():
                if isinstance(message, Reply) and message.owner == self.owner:
                    self._deliver(message)
            if num_breaks != self.streams.primary.num_breaks:
                num_breaks = self.streams.primary.num_breaks
                self._repeat()

    def _repeat(self) -> None:
        """Posts again what Redis, which is back after a break, may have lost or lost the reply to.

        A round does not wait long for a drafter, so its jobs are left.
        """
        for worker, request in self._released:
            if (worker, request) not in self._awaited:  # or it has gone back to that worker
                self._post_release(worker, request, "")
        for (worker, _), pending in self._awaited.items():
            if isinstance(pending.sent, VerifyJob | ScoreJob) and pending.reply is None:
                self._post(worker, pending.sent)

    def _deliver(self, reply: Reply) -> None:
        pending = self._awaited.get((reply.worker, reply.request))
        if pending is None or pending.round != reply.round:
            return
        if isinstance(reply, Ahead):
            pending.ahead = reply.tree
        elif isinstance(reply, Started):
            pending.has_started = True
        elif pending.reply is None:
            pending.reply = reply
            pending.wake()

    def _post_release(self, worker: str, request: str, traceparent: str) -> None:
        message = Release(request=request, owner=self.owner, round=0, traceparent=traceparent)
        self._post(worker, message)

    def _post(self, worker: str, message: Header) -> None:
        self._outbox[worker].append(message)
        self._posted.set()
