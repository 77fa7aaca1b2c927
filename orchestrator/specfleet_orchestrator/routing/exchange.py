"""Carries jobs to workers, and their replies back to the rounds that wait for them."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.messages import Ahead, Header, Job, Release, Reply, Started
from specfleet_common.redis import inbox
from specfleet_common.redis.streams import Streams


@dataclass
class PendingJob:
    """A job that was sent, and what has been heard of it."""

    round: int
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

    def ask(self, worker: str, job: Job) -> PendingJob:
        """Posts a job. Replies to this request's earlier jobs on that worker are now dropped."""
        pending = self._awaited.get((worker, job.request))
        if not (pending and pending.round == job.round):
            pending = self._awaited[worker, job.request] = PendingJob(job.round)
        self._post(worker, job)
        return pending

    def release(self, worker: str, request: str, traceparent: str) -> None:
        self._awaited.pop((worker, request), None)
        message = Release(request=request, owner=self.owner, round=0, traceparent=traceparent)
        self._post(worker, message)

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
        while True:
            for message in await mail.receive():
                if isinstance(message, Reply) and message.owner == self.owner:
                    self._deliver(message)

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

    def _post(self, worker: str, message: Header) -> None:
        self._outbox[worker].append(message)
        self._posted.set()
