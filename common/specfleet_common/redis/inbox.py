"""Each member's own stream of messages."""

from collections.abc import Sequence
from contextlib import suppress

import structlog
from redis.exceptions import OutOfMemoryError

from specfleet_common.protocol.messages import Header, Message, MessageError, decode, encode
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Entry, Streams

# A dead member's inbox goes this long after it last read it.
INBOX_TTL_S = 600
# Entries are deleted this many at a time, which keeps a command out of every hop.
_MAX_READ = 32

log = structlog.get_logger()


async def send(streams: Streams, member: str, messages: Sequence[Header]) -> None:
    """Delivers at least once. Jobs and replies name their round, so a repeat does no harm."""
    key, data = streams.keys.inbox(member), encode(messages)

    async def add() -> None:
        with suppress(OutOfMemoryError):
            if await streams.quick.run("XADD", key, "NOMKSTREAM", "*", "msgpack", data):
                return
        await streams.write(("XADD", key, "*", "msgpack", data), ("EXPIRE", key, INBOX_TTL_S))

    await with_retries(add)


class Inbox:
    """A member's reader of its own messages. It deletes them some time after reading."""

    def __init__(self, streams: Streams, member: str) -> None:
        self._streams = streams
        self._key = streams.keys.inbox(member)
        self._read: list[str] = []
        self._num_breaks = 0

    async def receive(self) -> list[Message]:
        """Waits a little for the first message, and takes all that are there."""
        if len(self._read) >= _MAX_READ:
            await with_retries(self._delete_read)
        entries = await with_retries(self._read_on)
        if not entries:
            # This also resets the cursor, in case Redis came back with an earlier clock.
            await with_retries(self._delete_read)
        messages = []
        for entry in entries:
            self._read.append(entry.id)
            try:
                messages += decode(dict(entry.fields).get(b"msgpack", b""))
            except MessageError as error:
                log.warning("dropped an unreadable message", entry=entry.id, cause=str(error))
        return messages

    async def _read_on(self) -> list[Entry]:
        streams = self._streams
        num_breaks = streams.primary.num_breaks
        if has_broken := num_breaks != self._num_breaks:
            # A new primary may hold messages that lie before the cursor.
            await self._delete_read()
        cursor = self._read[-1] if self._read else "0"
        # After a break it does not wait, since its caller may have messages to send again.
        entries = await streams.read(self._key, cursor, block=not has_broken)
        self._num_breaks = num_breaks
        return entries

    async def _delete_read(self) -> None:
        pipeline = self._streams.redis.pipeline(transaction=False)
        if self._read:
            pipeline.xdel(self._key, *self._read)
        pipeline.expire(self._key, INBOX_TTL_S)
        await pipeline.execute()
        self._read.clear()
