"""How many of a lane's requests run at once. The rest wait in the order they came."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

_POLL_S = 0.05


class Slots:
    """A limit on one lane's running requests."""

    def __init__(self, limit: int, must_wait: Callable[[], Awaitable[int]] | None = None) -> None:
        self._limit = limit
        self._must_wait = must_wait
        self._num_taken = 0
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def take(self, *, at_once: bool) -> AsyncIterator[None]:
        """Waits for a slot. `at_once` may pass the limit, for a stream that is being read."""
        if not at_once:
            await self._wait()
        self._num_taken += 1
        try:
            yield
        finally:
            self._num_taken -= 1
            self._freed.set()

    async def _wait(self) -> None:
        async with self._line:
            while self._num_taken >= self._limit:
                self._freed.clear()
                await self._freed.wait()
            while self._must_wait and await self._must_wait():
                await asyncio.sleep(_POLL_S)
