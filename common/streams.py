"""The connection to Redis, and the one place where stream replies are parsed."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import structlog
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from common.errors import FatalError, first_line
from common.keys import GROUP, Keys
from common.quick_commands import QuickCommands
from common.settings import LOCAL_REDIS_URL, Settings

BLOCK_MS = 1000
SOCKET_TIMEOUT_S = 10
MAX_CONNECTIONS = 32
_WARN_EVERY_S = 30

# Failures that pass without our doing: Redis is away, full, busy or failing over.
TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.OutOfMemoryError,
    exceptions.ReadOnlyError,
    exceptions.MasterDownError,
)
# The same, among the errors that redis-py has no class for.
_TRANSIENT_REPLIES = ("BUSY ", "MISCONF ", "NOREPLICAS ")

log = structlog.get_logger()
T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    id: str
    fields: list[tuple[bytes, bytes]]
    size: int = 0  # in bytes, where fields were left out to bound memory

    def text(self) -> dict[str, str]:
        return {k.decode(errors="replace"): v.decode(errors="replace") for k, v in self.fields}


def entry_time(entry_id: str) -> int:
    """When Redis took an entry, in milliseconds."""
    return int(entry_id.partition("-")[0])


class Streams:
    def __init__(self, redis: Redis, keys: Keys) -> None:
        self.redis = redis
        self.keys = keys
        self.quick = QuickCommands(redis.connection_pool, MAX_CONNECTIONS, SOCKET_TIMEOUT_S)
        self.script = cache(redis.register_script)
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


@asynccontextmanager
async def connect(settings: Settings) -> AsyncIterator[Streams]:
    url = settings.redis_url or LOCAL_REDIS_URL
    try:
        # Every default that redis-py has changed between releases is stated. It must not retry
        # by itself: only the caller knows whether a command is safe to send twice.
        pool = BlockingConnectionPool.from_url(
            url,
            protocol=2,
            max_connections=MAX_CONNECTIONS,
            timeout=None,
            socket_timeout=SOCKET_TIMEOUT_S,
            socket_connect_timeout=5,
            retry=Retry(NoBackoff(), 0),
        )
        # A URL may ask for other shapes of reply than those that we parse.
        pool.connection_kwargs.update(protocol=2, decode_responses=False)
        pool.make_connection()
    except (ValueError, TypeError):
        # The parser's message may quote the password.
        raise FatalError(
            "wrong setting redis_url: should look like redis://[user:password@]host:port/db, "
            "with special characters percent-encoded"
        ) from None
    redis = Redis.from_pool(pool)
    streams = Streams(redis, Keys(settings.namespace))
    try:
        try:
            await _ping(redis)
        except (exceptions.RedisError, OSError) as error:
            raise FatalError(
                f"cannot reach Redis at {without_secrets(url)}: {first_line(error)}"
            ) from None
        yield streams
    finally:
        await streams.quick.aclose()
        await redis.aclose()


async def _ping(redis: Redis) -> None:
    """A server that is still reading its log is worth waiting for."""
    while True:
        with suppress(exceptions.BusyLoadingError):
            await redis.ping()
            return
        await asyncio.sleep(0.1)


def is_transient(error: Exception) -> bool:
    if not isinstance(error, exceptions.ResponseError) or isinstance(error, TRANSIENT):
        return isinstance(error, TRANSIENT)
    # In a pipeline, redis-py puts words of its own first.
    return str(error).rpartition("of pipeline caused error: ")[2].startswith(_TRANSIENT_REPLIES)


async def persist(operation: Callable[[], Awaitable[T]]) -> T:
    """Repeats `operation`, which must be safe to repeat, until Redis answers."""
    delay_s, task = 0.05, asyncio.current_task()
    num_cancels = task.cancelling() if task else 0
    while True:
        try:
            result = await operation()
        except exceptions.RedisError as error:
            if not is_transient(error):
                raise
            _warn_of_outage(first_line(error), int(time.monotonic() / _WARN_EVERY_S))
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, 0.5)
            continue
        # On Python 3.11, redis-py swallows a cancel that comes just as a write ends.
        if task and task.cancelling() > num_cancels:
            raise asyncio.CancelledError
        return result


@lru_cache(maxsize=16)
def _warn_of_outage(cause: str, period: int) -> None:
    """Once in a period, however many requests are waiting."""
    log.warning("waiting for Redis", cause=cause)


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    if url.count("@") > parts.netloc.count("@"):  # a password with a bare / ? or # in it
        return f"{parts.scheme}://(hidden)"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def parse_entries(reply: Any) -> list[Entry]:
    return [
        Entry(entry_id.decode(), list(zip(flat[::2], flat[1::2], strict=True)))
        for entry_id, flat in reply or ()
    ]
