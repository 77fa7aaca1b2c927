"""A namespace in Redis: its streams, and the one place where their replies are parsed."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import structlog
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis

from specfleet_common.protocol.keys import GROUP, Keys
from specfleet_common.redis.primary import SOCKET_TIMEOUT_S, Primary
from specfleet_common.redis.quick_commands import QuickCommands

BLOCK_MS = 1000
MAX_CONNECTIONS = 32
_FIRST_ID = "local e = redis.call('XRANGE', KEYS[1], ARGV[1], '+', 'COUNT', 1)[1] return e and e[1]"
_CREATE_GROUP = "redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], '0', 'MKSTREAM')"
# For each key, ARGV has a command's name, how many arguments follow the key, and those.
_WRITE = """
local replies, at = {}, 1
for i, key in ipairs(KEYS) do
  local last = at + 1 + ARGV[at + 1]
  replies[i] = redis.call(ARGV[at], key, unpack(ARGV, at + 2, last))
  at = last + 1
end
return replies
"""
# Ending a request takes writes, so a full Redis could never drain without this.
_EVEN_IF_FULL = "#!lua flags=allow-oom\n"

Argument = str | bytes | int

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

    def __init__(self, primary: Primary, keys: Keys) -> None:
        self.primary = primary
        self.keys = keys
        pool = BlockingConnectionPool(
            MAX_CONNECTIONS, None, primary.connection_class, **primary.options
        )
        self.redis = Redis.from_pool(pool)
        self.quick = QuickCommands(primary, MAX_CONNECTIONS, SOCKET_TIMEOUT_S)
        self.has_script_flags = True  # fakeredis has none, and is never full
        # redis-py would make a dict of the fields, which hides a repeated one.
        for command in ("XREAD", "XRANGE"):
            self.redis.set_response_callback(command, lambda response, **kwargs: response)

    async def aclose(self) -> None:
        self.primary.leave()  # an orderly close of TLS would wait for a server that is frozen
        await self.quick.aclose()
        await self.redis.aclose()

    async def read(self, key: str, after: str, *, block: bool) -> list[Entry]:
        wait = ("BLOCK", BLOCK_MS) if block else ()
        reply = await self.quick.run("XREAD", *wait, "STREAMS", key, after)
        return parse_entries(reply[0][1]) if reply else []

    async def first(self, key: str) -> Entry | None:
        reply = await self.redis.execute_command("XRANGE", key, "-", "+", "COUNT", 1)
        return next(iter(parse_entries(reply)), None)

    async def last(self, key: str) -> Entry | None:
        reply = await self.quick.run("XREVRANGE", key, "+", "-", "COUNT", 1)
        return next(iter(parse_entries(reply)), None)

    async def first_id(self, key: str, start: str = "-") -> str | None:
        """Gives the first entry id from `start` on. The entry may be large, and stays in Redis."""
        found = await self.run_script(_FIRST_ID, [key], start)
        return found.decode() if found else None

    async def run_script(self, source: str, keys: list[str], *arguments: Argument) -> Any:
        """Runs a Lua script, even if Redis is full. Its source is sent only if Redis lacks it."""
        source, sha = _script(source, self.has_script_flags)
        try:
            return await self.quick.run("EVALSHA", sha, len(keys), *keys, *arguments)
        except exceptions.NoScriptError:
            return await self.quick.run("EVAL", source, len(keys), *keys, *arguments)

    async def load_script(self, source: str) -> str:
        """Has Redis keep a script as `run_script` would run it, and gives its hash."""
        source, sha = _script(source, self.has_script_flags)
        await self.quick.run("SCRIPT", "LOAD", source)
        return sha

    async def write(self, *commands: tuple[str, str, *tuple[Argument, ...]]) -> list[Any]:
        """Runs commands as one step, even if Redis is full, and gives their raw replies.

        Each is its name, its key and its arguments. A full Redis refuses any MULTI.
        """
        keys = [key for _, key, *_ in commands]
        flat = [item for name, _, *rest in commands for item in (name, len(rest), *rest)]
        return list(await self.run_script(_WRITE, keys, *flat))

    async def check_primary(self) -> None:
        """Fails the connections if the server is now a replica, which reads would not show."""
        with suppress(exceptions.ResponseError):  # a proxy may lack the command
            if b"replica" in await self.quick.run("HELLO", 2):
                self.primary.leave()
                raise exceptions.ConnectionError("the server is a replica")

    async def create_group(self, key: str) -> None:
        try:
            await self.run_script(_CREATE_GROUP, [key], GROUP)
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
def _script(source: str, with_flags: bool) -> tuple[str, str]:
    """Gives the text that Redis gets, and its hash."""
    source = _EVEN_IF_FULL + source if with_flags else source
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
