"""The one loop that waits out an absence of Redis."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import TypeVar

import structlog
from redis import exceptions

from specfleet_common.errors import first_line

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


def is_transient(error: Exception) -> bool:
    if not isinstance(error, exceptions.ResponseError) or isinstance(error, TRANSIENT):
        return isinstance(error, TRANSIENT)
    # In a pipeline, redis-py puts words of its own first.
    return str(error).rpartition("of pipeline caused error: ")[2].startswith(_TRANSIENT_REPLIES)


async def with_retries(operation: Callable[[], Awaitable[T]]) -> T:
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
