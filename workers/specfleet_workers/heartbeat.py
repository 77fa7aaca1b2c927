"""Announces a worker from a thread of its own, so that a long pass is not taken for death."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from redis.exceptions import RedisError

from specfleet_common.errors import FatalError
from specfleet_common.protocol.member import Member
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import HEARTBEAT_S, Registry
from specfleet_common.settings import Settings


@contextmanager
def heartbeat(
    settings: Settings, describe: Callable[[], Member], is_stuck: Callable[[], bool]
) -> Iterator[None]:
    """Keeps the worker's record alive for the length of the block, then removes it.

    A worker that is stuck falls silent, and so loses its requests to others.
    """
    was_stopped = False
    stopped = threading.Event()
    period_s = min(HEARTBEAT_S, settings.member_ttl_s / 6)

    async def beat() -> None:
        async with connect(settings) as streams:
            registry = Registry(streams)
            while not stopped.is_set():
                if not is_stuck():
                    await registry.announce(describe(), settings.member_ttl_s)
                stopped.wait(period_s)  # this thread's loop has nothing else to do
            await registry.leave(describe().name, was_stopped=was_stopped)

    def run() -> None:
        while not stopped.is_set():
            # Not `with_retries`: a beat must outlive every error, and its pauses end at a stop.
            # The serving loop meets the same failure, and reports it.
            with suppress(FatalError, RedisError):
                asyncio.run(beat())
            stopped.wait(period_s / 4)

    thread = threading.Thread(target=run, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    except BaseException as ending:
        was_stopped = not isinstance(ending, Exception)  # by a signal, and not by a fault
        raise
    finally:
        stopped.set()
        thread.join(2 * HEARTBEAT_S)
