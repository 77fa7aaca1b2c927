"""Opens the connection to Redis, and checks that the server will do."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from redis import exceptions

from specfleet_common.errors import FatalError, first_line
from specfleet_common.protocol.keys import Keys
from specfleet_common.redis import MIN_REDIS_VERSION
from specfleet_common.redis.primary import Primary
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_common.redis.urls import RedisUrl
from specfleet_common.redis.urls import without_secrets as without_secrets
from specfleet_common.settings import LOCAL_REDIS_URL, RedisSettings

_FAILOVER_S = 10


class OldRedisError(FatalError):
    """The server answers, but lacks commands that the fleet needs."""


@asynccontextmanager
async def connect(settings: RedisSettings) -> AsyncIterator[Streams]:
    url = settings.redis_url or LOCAL_REDIS_URL
    primary = Primary(RedisUrl.parse(url))
    streams = Streams(primary, Keys(settings.namespace))
    deadline = time.monotonic() + _FAILOVER_S

    def will_pass(error: Exception) -> bool:
        """Picks out a server that is loading its log, or that the Sentinels are to replace."""
        is_away = type(error) in (exceptions.ConnectionError, exceptions.TimeoutError)
        is_failover = is_away and bool(primary.sentinels) and time.monotonic() < deadline
        return is_failover or isinstance(error, exceptions.BusyLoadingError)

    async with primary.following():
        try:
            try:
                await with_retries(
                    partial(_check_server, streams, without_secrets(url)),
                    when=will_pass,
                )
            except (exceptions.RedisError, OSError) as error:
                raise FatalError(
                    f"cannot reach Redis at {without_secrets(url)}: {first_line(error)}"
                ) from None
            yield streams
        finally:
            await streams.aclose()


async def _check_server(streams: Streams, where: str) -> None:
    too_old = f"specfleet needs Redis {MIN_REDIS_VERSION} or later, or Valkey, and {where} is"
    await streams.redis.ping()
    try:
        hello = await streams.quick.run("HELLO", 2)
    except exceptions.ResponseError:  # Redis 5, or a proxy that lacks the command
        try:
            await streams.redis.expiretime(streams.keys.fleet)  # new in Redis 7
        except exceptions.ResponseError as error:
            raise OldRedisError(f"{too_old} older: {first_line(error)}") from None
        return
    about = dict(zip(hello[::2], hello[1::2], strict=True))
    version = os.fsdecode(about[b"version"])
    if about[b"server"] == b"fakeredis":
        streams.has_script_flags = False
    elif int(version.partition(".")[0]) < MIN_REDIS_VERSION:
        raise OldRedisError(f"{too_old} Redis {version}")
    elif about[b"mode"] == b"sentinel":
        raise FatalError(f"{where} is a Sentinel; write redis+sentinel://HOST:PORT/NAME")
