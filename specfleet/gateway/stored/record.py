"""What Redis holds of a response besides its request's events, and the reading of both."""

import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from redis.exceptions import RedisError

from specfleet.client.remote_request import as_request_error
from specfleet.client.session import Session
from specfleet.gateway.endpoints.responses.answer import ResponseSetup
from specfleet_common.protocol.events import Event, LastEvent, decode_event
from specfleet_common.protocol.keys import EntryKey
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import parse_entries

_CALL_ID = re.compile("[0-9a-f]{32}")
_PATIENCE_S = 10.0
_PAGE = 64  # events
# The record expires with its result. Until that has ended, this clears away one that never will.
_MAX_WAIT_MS = 7 * 86_400_000
_SAVE = """
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
local left_ms = redis.call('PTTL', KEYS[2])
redis.call('PEXPIRE', KEYS[1], left_ms >= 0 and left_ms or ARGV[1])
"""


@dataclass(frozen=True)
class StoredResponse:
    """One response in one fleet. Its methods raise RequestError if Redis stays away."""

    session: Session
    call_id: str
    setup: ResponseSetup
    entry: EntryKey

    @classmethod
    async def find(cls, session: Session, call_id: str, owner: str) -> Self | None:
        """Gives None alike for a response that is unknown, expired or another's."""
        if not _CALL_ID.fullmatch(call_id):
            return None
        key = session.streams.keys.attachment(call_id)
        its_owner, setup, entry = await _ask(session, "HMGET", key, "owner", "setup", "entry")
        if its_owner != owner.encode() or not (entry_key := EntryKey.parse(entry.decode())):
            return None
        values = json.loads(setup)  # a later release may have added some
        known = {one.name: values[one.name] for one in fields(ResponseSetup)}
        found = cls(session, call_id, ResponseSetup(**known), entry_key)
        return found if await found._has_request() else None

    async def save(self, owner: str, conversation: bytes) -> None:
        """Writes the record. It follows its entry, so Redis cannot lose only that."""
        pairs: list[str | bytes] = ["owner", owner, "entry", str(self.entry)]
        pairs += ["setup", json.dumps(asdict(self.setup)), "conversation", conversation]
        keys = [self._record, self._result]
        await _patiently(lambda: self.session.streams.run_script(_SAVE, keys, _MAX_WAIT_MS, *pairs))

    async def conversation(self) -> bytes | None:
        """Gives the JSON list of the messages that it answered, without its instructions."""
        messages: bytes | None = await _ask(self.session, "HGET", self._record, "conversation")
        return messages

    async def events(self) -> AsyncIterator[Event]:
        """Gives those that have been written so far."""
        start = "-"
        while raw := await _ask(self.session, "XRANGE", self._result, start, "+", "COUNT", _PAGE):
            for entry in (entries := parse_entries(raw)):
                if event := decode_event(entry.text()):
                    yield event
            start = f"({entries[-1].id}"

    async def ending(self) -> LastEvent | None:
        entry = await _patiently(lambda: self.session.streams.last(self._result))
        event = entry and decode_event(entry.text())
        return event if isinstance(event, LastEvent) else None

    async def delete(self, result_after_s: int = 0) -> None:
        """Deletes the record, and the result if that has ended."""
        commands = [("DEL", self._record), ("EXPIRE", self._result, result_after_s, "XX")]
        await _patiently(lambda: self.session.streams.write(*commands))  # type: ignore[arg-type]

    @property
    def _record(self) -> str:
        return self.session.streams.keys.attachment(self.call_id)

    @property
    def _result(self) -> str:
        return self.session.streams.keys.results(self.call_id)

    async def _has_request(self) -> bool:
        streams = self.session.streams
        if await _ask(self.session, "EXISTS", self._result):
            return True
        lane = streams.keys.lane(self.entry.lane)
        is_queued = await _patiently(lambda: streams.first_id(lane, self.entry.id)) == self.entry.id
        # Again, because an entry goes only after its result is there.
        return is_queued or bool(await _ask(self.session, "EXISTS", self._result))


async def _ask(session: Session, *command: str | int) -> Any:
    return await _patiently(lambda: session.streams.quick.run(*command))


async def _patiently(operation: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await with_retries(operation, _PATIENCE_S)
    except RedisError as error:
        raise as_request_error(error) from None
