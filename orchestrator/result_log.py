"""A request's result stream, which is both its commit log and the fence around its owner."""

from itertools import chain

from common.entry import Submission
from common.errors import RequestError
from common.keys import GROUP
from common.streams import Streams, persist
from orchestrator import events
from orchestrator.events import Event

# Appends event n if the caller holds the pending entry and the stream ends at n - 1. With n = 0
# it only claims the id, until event 1. Returns where the stream ends, or a negative verdict.
_APPEND = """
local requests, results, claims = KEYS[1], KEYS[2], KEYS[3]
local group, owner, entry, id, digest = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local n, ttl = tonumber(ARGV[6]), tonumber(ARGV[7])
local NOT_OWNER, REPEAT, ID_IN_USE = -1, -2, -3

local function settle()
  redis.call('XACK', requests, group, entry)
  redis.call('XDEL', requests, entry)
end

-- The entry that has the id, and the digest of its body.
local function holder(length)
  if length > 0 then
    local fields, first = redis.call('XRANGE', results, '-', '+', 'COUNT', 1)[1][2], {}
    for i = 1, #fields, 2 do first[fields[i]] = fields[i + 1] end
    return first.entry_id, first.digest
  end
  local other, its_digest = string.match(redis.call('HGET', claims, id) or '', '(%S+) (%S+)')
  if other and redis.call('XRANGE', requests, other, other)[1] then return other, its_digest end
  return entry, digest
end

local pending = redis.pcall('XPENDING', requests, group, entry, entry, 1, owner)
if not pending[1] then return NOT_OWNER end

-- By the last id and not by XLEN, because a reader may have deleted events that it has read.
local last = redis.pcall('XREVRANGE', results, '+', '-', 'COUNT', 1)
if last.err then return ID_IN_USE end
local length = last[1] and tonumber(string.match(last[1][1], '^%d+')) or 0

if n <= 1 then
  local other, its_digest = holder(length)
  if its_digest ~= digest then return ID_IN_USE end
  if other ~= entry then
    settle()
    return REPEAT
  end
end
if n == 0 and length == 0 then redis.call('HSET', claims, id, entry .. ' ' .. digest) end
if length ~= n - 1 then return length end

if n == 1 then
  redis.call('DEL', results) -- an emptied stream would refuse the ids that it once held
  redis.call('HDEL', claims, id)
end
redis.call('XADD', results, ARGV[6] .. '-0', unpack(ARGV, 8))
if ttl > 0 then
  redis.call('EXPIRE', results, ttl)
  settle()
end
return n
"""
_ID_IN_USE = -3


class NotOursError(Exception):
    """There is nothing more to write: the entry is settled, or has another owner."""


class ResultLog:
    def __init__(
        self, streams: Streams, owner: str, entry_id: str, submission: Submission, ttl_s: int
    ) -> None:
        self.id = submission.id or entry_id
        self._streams, self._owner, self._entry_id = streams, owner, entry_id
        self._submission, self._ttl_s = submission, ttl_s
        self._script = streams.redis.register_script(_APPEND)
        self._events: list[Event] = []

    async def claim(self) -> None:
        """Called in the entries' order, so that an id goes to the first, however long it waits."""
        if self._submission.id:
            await self._check(await self._run(0, {}, is_last=False))

    async def append(self, event: Event) -> None:
        is_last = event["type"] in ("done", "error")
        if is_last and self._submission.metadata is not None:
            event = event | {"metadata": self._submission.metadata}
        if not self._events:
            event = event | {"entry_id": self._entry_id, "digest": self._submission.digest}
        self._events.append(event)
        # If Redis has lost the stream's tail, the same events are written again, because
        # readers have already passed their ids.
        length = len(self._events) - 1
        while length < len(self._events):
            ends = is_last and length + 1 == len(self._events)
            length = await self._run(length + 1, self._events[length], is_last=ends)
            await self._check(length)

    async def _check(self, length: int) -> None:
        if length == _ID_IN_USE and self.id != self._entry_id:
            taken, self.id, self._events = self.id, self._entry_id, []
            message = f"id: {taken!r} is in use by another request; choose a new id"
            await self.append(events.error(RequestError("invalid_request", message)))
        elif length > max(1, len(self._events)):
            # Redis went back to a snapshot from the middle of this request, after we had ended
            # it. Going on from event 1 would split the tokens otherwise than these events do.
            key = self._streams.keys.results(self.id)
            written = await persist(lambda: self._streams.read(key, "0", block=False))
            by_id = {entry.id: entry.text() for entry in written}
            self._events = [by_id.get(f"{n}-0", {"type": "lost"}) for n in range(1, length + 1)]
            message = "Redis lost the end of this result; send the request again under a new id"
            await self.append(events.error(RequestError("unavailable", message)))
        elif length >= 0:
            return
        raise NotOursError

    async def _run(self, n: int, event: Event, *, is_last: bool) -> int:
        keys = self._streams.keys
        arguments: list[str | int] = [GROUP, self._owner, self._entry_id, self.id]
        arguments += [
            self._submission.digest,
            n,
            self._ttl_s if is_last else 0,
            *chain(*event.items()),
        ]
        length: int = await persist(
            lambda: self._script([keys.requests, keys.results(self.id), keys.claims], arguments)
        )
        return length
