"""The one loop that waits out an absence of Redis."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import TypeVar

import structlog
from redis import exceptions

from specfleet_common.errors import RequestError, first_line

_WARN_EVERY_S = 30

# Failures that pass without our doing: Redis is away, full, busy or failing over.
TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.OutOfMemoryError,
)
# The same, among the errors that redis-py has no class for.
_TRANSIENT_REPLIES = ("BUSY ", "MISCONF ", "NOREPLICAS ", "UNBLOCKED ")

log = structlog.get_logger()

T = TypeVar("T")


def is_transient(error: Exception) -> bool:
    if not isinstance(error, exceptions.ResponseError) or isinstance(error, TRANSIENT):
        return isinstance(error, TRANSIENT)
    # In a pipeline, redis-py puts words of its own first.
    return str(error).rpartition("of pipeline caused error: ")[2].startswith(_TRANSIENT_REPLIES)


async def with_retries(
    operation: Callable[[], Awaitable[T]],
    patience_s: float | None = None,
    *,
    when: Callable[[Exception], bool] = is_transient,
) -> T:
    """Repeats `operation`, which must be safe to repeat, until Redis answers.

    After `patience_s` of failures it raises `unavailable`. With None it goes on for ever.
    """
    delay_s = 0.05
    failing_since = None
    while True:
        try:
            return await operation()
        except exceptions.RedisError as error:
            if not when(error):
                raise
            failing_since = failing_since or time.monotonic()
            if patience_s is not None and time.monotonic() - failing_since >= patience_s:
                cause = f"cannot reach Redis: {first_line(error)}"
                raise RequestError("unavailable", cause) from error
            _warn_of_outage(first_line(error), int(time.monotonic() / _WARN_EVERY_S))
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, 0.5)


@lru_cache(maxsize=16)
def _warn_of_outage(cause: str, period: int) -> None:
    """Warns once in a period, however many requests are waiting."""
    if structlog.is_configured():
        log.warning("waiting for Redis", cause=cause)
    else:  # structlog would print to the stdout of a program that imports the client
        logging.getLogger("specfleet").warning("waiting for Redis: %s", cause)
