"""Each member's own stream of messages."""

from collections.abc import Sequence

import structlog

from common.messages import Header, Message, MessageError, decode, encode
from common.streams import Streams, persist

# A dead member's inbox goes this long after the last message to it.
INBOX_TTL_S = 600

log = structlog.get_logger()


async def send(streams: Streams, member: str, messages: Sequence[Header]) -> None:
    """Delivers at least once. Jobs and replies name their round, so a repeat does no harm."""
    key, data = streams.keys.inbox(member), encode(messages)

    async def add() -> None:
        pipeline = streams.redis.pipeline(transaction=False)
        pipeline.xadd(key, {"msgpack": data})
        pipeline.expire(key, INBOX_TTL_S)
        await pipeline.execute()

    await persist(add)


class Inbox:
    def __init__(self, streams: Streams, member: str) -> None:
        self._streams = streams
        self._key = streams.keys.inbox(member)

    async def receive(self, *, block: bool) -> list[Message]:
        """Takes everything that is waiting. With `block`, waits a little for the first."""
        # What was read is deleted, so there is no cursor for a Redis restart to invalidate.
        entries = await persist(lambda: self._streams.read(self._key, "0", block=block))
        if entries:
            await persist(lambda: self._streams.redis.xdel(self._key, *(e.id for e in entries)))
        messages = []
        for entry in entries:
            try:
                messages += decode(dict(entry.fields).get(b"msgpack", b""))
            except MessageError as error:
                log.warning("dropped an unreadable message", entry=entry.id, cause=str(error))
        return messages
