"""Each member's own stream of messages."""

from collections.abc import Sequence

import structlog

from specfleet_common.protocol.messages import Header, Message, MessageError, decode, encode
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams

# A dead member's inbox goes this long after it last read it.
INBOX_TTL_S = 600
# Entries are deleted this many at a time, which keeps a command out of every hop.
_MAX_READ = 32

log = structlog.get_logger()


async def send(streams: Streams, member: str, messages: Sequence[Header]) -> None:
    """Delivers at least once. Jobs and replies name their round, so a repeat does no harm."""
    key, data = streams.keys.inbox(member), encode(messages)

    async def add() -> None:
        if not await streams.quick.run("XADD", key, "NOMKSTREAM", "*", "msgpack", data):
            pipeline = streams.redis.pipeline()
            pipeline.xadd(key, {"msgpack": data})
            pipeline.expire(key, INBOX_TTL_S)
            await pipeline.execute()

    await with_retries(add)


class Inbox:
    """A member's reader of its own messages. It deletes them some time after reading."""

    def __init__(self, streams: Streams, member: str) -> None:
        self._streams = streams
        self._key = streams.keys.inbox(member)
        self._read: list[str] = []

    async def receive(self) -> list[Message]:
        """Waits a little for the first message, and takes all that are there."""
        if len(self._read) >= _MAX_READ:
            await with_retries(self._delete_read)
        cursor = self._read[-1] if self._read else "0"
        entries = await with_retries(lambda: self._streams.read(self._key, cursor, block=True))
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

    async def _delete_read(self) -> None:
        pipeline = self._streams.redis.pipeline(transaction=False)
        if self._read:
            pipeline.xdel(self._key, *self._read)
        pipeline.expire(self._key, INBOX_TTL_S)
        await pipeline.execute()
        self._read.clear()
