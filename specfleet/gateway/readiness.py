"""Whether the fleet would serve a call, and how long a call waits for it to come back."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from redis.exceptions import RedisError

from specfleet.client.session import Session
from specfleet_common.errors import RequestError, first_line
from specfleet_common.protocol.events import Json
from specfleet_common.protocol.member import is_ready
from specfleet_common.redis.registry import Registry

_READ_S = 5.0
_JOINING_POLLS, _POLL_S = 20, 0.1
_GRACE_S = 4.0
# Sentinels first wait for `down-after-milliseconds`, which is 30 s by default.
_FAILOVER_S = 45.0


class _RedisAwayError(RequestError):
    """The fleet's record could not be read, so nothing is known of the fleet."""


async def read_fleet(session: Session) -> Json:
    try:
        async with asyncio.timeout(_READ_S):
            fleet = await session.fleet()
    except (RedisError, TimeoutError) as error:
        raise _RedisAwayError("unavailable", f"cannot use Redis: {first_line(error)}") from None
    if fleet is None:
        raise RequestError("unavailable", "no orchestrator is running")
    return fleet


async def check_ready(session: Session) -> Json:
    """Raises unless a request would be served. It waits for a target that has just joined."""
    if (fleet := await read_fleet(session))["ready"]:
        return fleet
    for _ in range(_JOINING_POLLS):
        with suppress(RedisError):
            if not is_ready(await Registry(session.streams).members()):
                break
        await asyncio.sleep(_POLL_S)
        if (fleet := await read_fleet(session))["ready"]:
            return fleet
    raise RequestError("unavailable", "no target worker is ready")


class Readiness:
    """Holds new calls at the start of an outage, since most are a failover or a late heartbeat.

    The time counts from the first call that met the outage. After it, calls are refused at once.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._redis_wait_s = _FAILOVER_S if session.streams.primary.sentinels else _GRACE_S
        self._redis_due: float | None = None
        self._fleet_due: float | None = 0.0  # one that has never been ready is not waited for

    async def fleet(self) -> Json:
        return await self._patiently(read_fleet)

    async def check(self) -> Json:
        return await self._patiently(check_ready)

    async def _patiently(self, look: Callable[[Session], Awaitable[Json]]) -> Json:
        while True:
            try:
                fleet = await look(self._session)
            except RequestError as error:
                if self._waits_until(error) <= time.monotonic():
                    raise
                await asyncio.sleep(_POLL_S)
                continue
            self._redis_due = None
            if fleet["ready"]:
                self._fleet_due = None
            return fleet

    def _waits_until(self, error: RequestError) -> float:
        if isinstance(error, _RedisAwayError):
            self._fleet_due = None  # its records may expire while Redis is away
            self._redis_due = self._redis_due or time.monotonic() + self._redis_wait_s
            return self._redis_due
        self._redis_due = None
        if self._fleet_due is None:
            self._fleet_due = time.monotonic() + _GRACE_S
        return self._fleet_due
