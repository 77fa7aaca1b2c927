"""A worker's messages, in and out, with no wait for Redis between two passes."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from specfleet_common.protocol.messages import Message, Reply, Started
from specfleet_common.redis import inbox
from specfleet_common.redis.streams import Streams

# Passes block the event loop. So many of its turns take a command out and a reply in.
_TURNS = 8
_IDLE_S = 0.25
_MAX_UNSENT = 16


class Mail:
    """A worker's inbox and outbox. Its tasks move messages only between passes."""

    def __init__(self, streams: Streams, name: str, tasks: asyncio.TaskGroup) -> None:
        self._streams = streams
        self._tasks = tasks
        self._received: list[Message] = []
        self._arrived = asyncio.Event()
        self._sending: set[asyncio.Task[None]] = set()
        tasks.create_task(self._receive_forever(inbox.Inbox(streams, name)))

    async def take(self, *, wait: bool) -> list[Message]:
        """Takes all messages that have come. With `wait`, waits a little for the first."""
        if wait and not self._received:
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_S):
                    await self._arrived.wait()
        else:
            for _ in range(_TURNS):
                await asyncio.sleep(0)
        self._arrived.clear()
        messages, self._received = self._received, []
        return messages

    async def send(self, replies: list[Reply]) -> None:
        """Sends in the background. Waits only if Redis is behind, or must know before a pass."""
        by_owner: defaultdict[str, list[Reply]] = defaultdict(list)
        for reply in replies:
            by_owner[reply.owner].append(reply)
        for owner, batch in by_owner.items():
            task = self._tasks.create_task(inbox.send(self._streams, owner, batch))
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)
        if len(self._sending) > _MAX_UNSENT or any(isinstance(r, Started) for r in replies):
            await asyncio.wait(self._sending)

    async def _receive_forever(self, source: inbox.Inbox) -> None:
        while True:
            if messages := await source.receive():
                self._received += messages
                self._arrived.set()
