"""How a client waits for a Redis that is away: for a time, and without printing to stdout."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import structlog
from redis.exceptions import RedisError

from specfleet_common.errors import RequestError, first_line
from specfleet_common.redis.retries import is_transient

T = TypeVar("T")


class Patience:
    """Waits out one absence of Redis."""

    _warned_at = -60.0  # shared, so that a thousand requests give one warning

    def __init__(self, limit_s: float | None) -> None:
        self._limit_s = limit_s
        self._since: float | None = None

    async def wait(self, cause: RedisError) -> None:
        """Raises a failure that will not pass by itself."""
        if not is_transient(cause):
            raise cause
        now = time.monotonic()
        self._since = self._since or now
        if self._limit_s is not None and now - self._since >= self._limit_s:
            raise RequestError("unavailable", f"cannot reach Redis: {first_line(cause)}")
        if now - Patience._warned_at >= 60:
            Patience._warned_at = now
            # Left to itself, structlog would print to the stdout of a program that imports us.
            log = (
                structlog.get_logger() if structlog.is_configured() else logging.getLogger(__name__)
            )
            log.warning(f"waiting for Redis: {first_line(cause)}")
        await asyncio.sleep(min(max(now - self._since, 0.05), 1.0))

    async def repeat(self, operation: Callable[[], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        num_cancels = task.cancelling() if task else 0
        while True:
            try:
                result = await operation()
            except RedisError as error:
                await self.wait(error)
                continue
            if task and task.cancelling() > num_cancels:  # see `with_retries`
                raise asyncio.CancelledError
            return result
