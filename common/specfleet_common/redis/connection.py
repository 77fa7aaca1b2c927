"""Opens the connection to Redis, and keeps its password out of messages."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from specfleet_common.errors import FatalError, first_line
from specfleet_common.protocol.keys import Keys
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import MAX_CONNECTIONS, SOCKET_TIMEOUT_S, Streams
from specfleet_common.settings import LOCAL_REDIS_URL, RedisSettings


@asynccontextmanager
async def connect(settings: RedisSettings) -> AsyncIterator[Streams]:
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
            # A server that is still loading its log is worth waiting for.
            await with_retries(
                redis.ping, when=lambda e: isinstance(e, exceptions.BusyLoadingError)
            )
        except (exceptions.RedisError, OSError) as error:
            raise FatalError(
                f"cannot reach Redis at {without_secrets(url)}: {first_line(error)}"
            ) from None
        yield streams
    finally:
        await streams.quick.aclose()
        await redis.aclose()


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    if url.count("@") > parts.netloc.count("@"):  # a password with a bare / ? or # in it
        return f"{parts.scheme}://(hidden)"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
