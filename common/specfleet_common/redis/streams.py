"""A namespace in Redis: its streams, and the one place where their replies are parsed."""

import hashlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import structlog
from redis import exceptions
from redis.asyncio import Redis

from specfleet_common.protocol.keys import GROUP, Keys
from specfleet_common.redis.quick_commands import QuickCommands

BLOCK_MS = 1000
SOCKET_TIMEOUT_S = 10
MAX_CONNECTIONS = 32
_FIRST_ID = "local e = redis.call('XRANGE', KEYS[1], ARGV[1], '+', 'COUNT', 1)[1] return e and e[1]"

log = structlog.get_logger()


@dataclass(frozen=True)
class Entry:
    """One entry of a stream. Its fields are a list, since a name may come twice."""

    id: str
    fields: list[tuple[bytes, bytes]]
    size: int = 0  # in bytes, where fields were left out to bound memory

    def text(self) -> dict[str, str]:
        return {k.decode(errors="replace"): v.decode(errors="replace") for k, v in self.fields}


def entry_time(entry_id: str) -> int:
    """Gives the time at which Redis took an entry, in milliseconds."""
    return int(entry_id.partition("-")[0])


class Streams:
    """A connection to one namespace, with the stream commands that every role needs."""

    def __init__(self, redis: Redis, keys: Keys) -> None:
        self.redis = redis
        self.keys = keys
        self.quick = QuickCommands(redis.connection_pool, MAX_CONNECTIONS, SOCKET_TIMEOUT_S)
        # redis-py would make a dict of the fields, which hides a repeated one.
        for command in ("XREAD", "XRANGE"):
            redis.set_response_callback(command, lambda response, **kwargs: response)

    async def read(self, key: str, after: str, *, block: bool) -> list[Entry]:
        wait = ("BLOCK", BLOCK_MS) if block else ()
        reply = await self.quick.run("XREAD", *wait, "STREAMS", key, after)
        return parse_entries(reply[0][1]) if reply else []

    async def first(self, key: str) -> Entry | None:
        reply = await self.redis.execute_command("XRANGE", key, "-", "+", "COUNT", 1)
        return next(iter(parse_entries(reply)), None)

    async def first_id(self, key: str, start: str = "-") -> str | None:
        """Gives the first entry id from `start` on. The entry may be large, and stays in Redis."""
        found = await self.run_script(_FIRST_ID, [key], start)
        return found.decode() if found else None

    async def run_script(self, source: str, keys: list[str], *arguments: str | int) -> Any:
        """Runs a Lua script. Its source is sent only if Redis does not have it."""
        try:
            return await self.quick.run("EVALSHA", _sha_of(source), len(keys), *keys, *arguments)
        except exceptions.NoScriptError:
            return await self.quick.run("EVAL", source, len(keys), *keys, *arguments)

    async def create_group(self, key: str) -> None:
        try:
            await self.redis.xgroup_create(key, GROUP, id="0", mkstream=True)
        except exceptions.ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise

    async def warn_of_eviction(self) -> None:
        try:
            memory = await self.redis.info("memory")
        except exceptions.ResponseError:
            return  # an ACL may forbid INFO
        if memory.get("maxmemory") and memory.get("maxmemory_policy") != "noeviction":
            log.warning("Redis may evict requests and results; set maxmemory-policy noeviction")


def parse_entries(reply: Any) -> list[Entry]:
    return [
        Entry(entry_id.decode(), list(zip(flat[::2], flat[1::2], strict=True)))
        for entry_id, flat in reply or ()
    ]


@cache
def _sha_of(source: str) -> str:
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
