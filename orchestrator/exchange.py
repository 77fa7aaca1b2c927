"""Carries jobs to workers, and their replies back to the rounds that wait for them."""

import asyncio
from collections import defaultdict

from common import inbox
from common.messages import Header, Job, Release, Reply
from common.streams import Streams


class Exchange:
    def __init__(self, streams: Streams, owner: str) -> None:
        self.owner = owner
        self._streams = streams
        self._outbox: defaultdict[str, list[Header]] = defaultdict(list)
        self._posted = asyncio.Event()
        self._awaited: dict[tuple[str, str], tuple[int, asyncio.Future[Reply]]] = {}

    def ask(self, worker: str, job: Job) -> asyncio.Future[Reply]:
        """Replies to this request's earlier jobs on that worker are dropped from here on."""
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._awaited[worker, job.request] = job.round, reply
        self._post(worker, job)
        return reply

    def release(self, worker: str, request: str, traceparent: str) -> None:
        self._awaited.pop((worker, request), None)
        message = Release(request=request, owner=self.owner, round=0, traceparent=traceparent)
        self._post(worker, message)

    async def send_forever(self) -> None:
        while True:
            await self._posted.wait()
            await self.flush()

    async def flush(self) -> None:
        """All that was posted in one turn of the event loop goes out as one entry a worker."""
        self._posted.clear()
        while self._outbox:
            worker = next(iter(self._outbox))
            await inbox.send(self._streams, worker, self._outbox.pop(worker))

    async def receive_forever(self) -> None:
        mail = inbox.Inbox(self._streams, self.owner)
        while True:
            for message in await mail.receive(block=True):
                if isinstance(message, Reply) and message.owner == self.owner:
                    self._deliver(message)

    def _deliver(self, reply: Reply) -> None:
        if awaited := self._awaited.get((reply.worker, reply.request)):
            round_number, future = awaited
            if round_number == reply.round and not future.done():
                future.set_result(reply)

    def _post(self, worker: str, message: Header) -> None:
        self._outbox[worker].append(message)
        self._posted.set()
