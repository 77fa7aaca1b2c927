"""Announces a worker from a thread of its own, so that a long pass is not taken for death."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from redis.exceptions import RedisError

from specfleet_common.errors import FatalError
from specfleet_common.protocol.member import Member
from specfleet_common.redis.connection import connect
from specfleet_common.redis.lifeline.holder import lifeline
from specfleet_common.redis.registry import HEARTBEAT_S, Registry
from specfleet_common.settings import Settings


@contextmanager
def heartbeat(
    settings: Settings, describe: Callable[[], Member], is_stuck: Callable[[], bool]
) -> Iterator[None]:
    """Keeps the worker's record and lifeline alive for the length of the block, then leaves.

    A worker that is stuck falls silent, and so loses its requests to others.
    """
    ended: Future[bool] = Future()  # whether by a signal, and not by a fault
    period_s = min(HEARTBEAT_S, settings.member_ttl_s / 6)

    async def beat(registry: Registry, ending: asyncio.Future[bool]) -> None:
        while not ending.done():
            pause_s = period_s / 4
            # Not `with_retries`: a beat must outlive every error, and its pauses end at a stop.
            # The serving loop meets the same failure, and reports it.
            with suppress(RedisError):
                if not is_stuck():
                    await registry.announce(describe(), settings.member_ttl_s)
                pause_s = period_s
            await asyncio.wait([ending], timeout=pause_s)
        await registry.leave(describe().name, was_stopped=ending.result())

    async def run() -> None:
        ending = asyncio.wrap_future(ended)
        while not ending.done():
            with suppress(FatalError, RedisError):
                async with connect(settings) as streams, lifeline(streams, describe().name):
                    await beat(Registry(streams), ending)
            await asyncio.wait([ending], timeout=period_s / 4)

    thread = threading.Thread(target=asyncio.run, args=(run(),), name="heartbeat", daemon=True)
    thread.start()
    was_stopped = False
    try:
        yield
    except BaseException as error:
        was_stopped = not isinstance(error, Exception)
        raise
    finally:
        ended.set_result(was_stopped)
        thread.join(2 * HEARTBEAT_S)
