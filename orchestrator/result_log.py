"""A request's result stream, which is both its commit log and the fence around its owner."""

from itertools import chain

from common.entry import Submission
from common.errors import RequestError
from common.keys import GROUP
from common.streams import Streams, persist
from orchestrator import events
from orchestrator.events import Event

# Appends event n if the caller holds the pending entry and the stream holds n - 1 events.
# Returns the stream's length afterwards, or a negative verdict.
_APPEND = """
local requests, results = KEYS[1], KEYS[2]
local group, owner, entry, digest = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local n, ttl = tonumber(ARGV[5]), tonumber(ARGV[6])
local NOT_OWNER, REPEAT, ID_IN_USE = -1, -2, -3

local function settle()
  redis.call('XACK', requests, group, entry)
  redis.call('XDEL', requests, entry)
end

local pending = redis.pcall('XPENDING', requests, group, entry, entry, 1, owner)
if not pending[1] then return NOT_OWNER end

-- By the last id and not by XLEN, because a reader may have deleted events that it has read.
local last = redis.pcall('XREVRANGE', results, '+', '-', 'COUNT', 1)
if last.err then return ID_IN_USE end
local length = last[1] and tonumber(string.match(last[1][1], '^%d+')) or 0
if length == 0 then
  redis.call('DEL', results) -- an emptied stream would refuse the ids that it once held
elseif n == 1 then
  local fields, first = redis.call('XRANGE', results, '-', '+', 'COUNT', 1)[1][2], {}
  for i = 1, #fields, 2 do first[fields[i]] = fields[i + 1] end
  if first.digest ~= digest then return ID_IN_USE end
  if first.entry_id ~= entry then
    settle()
    return REPEAT
  end
end
if length ~= n - 1 then return length end

redis.call('XADD', results, ARGV[5] .. '-0', unpack(ARGV, 7))
if ttl > 0 then
  redis.call('EXPIRE', results, ttl)
  settle()
end
return n
"""
_ID_IN_USE = -3


class NotOursError(Exception):
    """There is nothing more to write: the entry was a repeat, or has another owner."""


class ResultLog:
    def __init__(
        self, streams: Streams, owner: str, entry_id: str, submission: Submission, ttl_s: int
    ) -> None:
        self.id = submission.id or entry_id
        self._streams, self._owner, self._entry_id = streams, owner, entry_id
        self._submission, self._ttl_s = submission, ttl_s
        self._script = streams.redis.register_script(_APPEND)
        self._events: list[Event] = []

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
            length = await self._write(length + 1, is_last and length + 1 == len(self._events))
            if length == _ID_IN_USE and self.id != self._entry_id:
                taken, self.id, self._events = self.id, self._entry_id, []
                message = f"id: {taken!r} is in use by another request; choose a new id"
                await self.append(events.error(RequestError("invalid_request", message)))
                raise NotOursError
            if length < 0:
                raise NotOursError

    async def _write(self, n: int, is_last: bool) -> int:
        keys = self._streams.keys
        arguments: list[str | int] = [GROUP, self._owner, self._entry_id, self._submission.digest]
        arguments += [n, self._ttl_s if is_last else 0, *chain(*self._events[n - 1].items())]
        length: int = await persist(
            lambda: self._script([keys.requests, keys.results(self.id)], arguments)
        )
        return length
