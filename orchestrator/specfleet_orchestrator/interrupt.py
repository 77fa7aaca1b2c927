"""Ends a request's waiting from outside, but never in the middle of writing an event."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class CancelledByUserError(Exception):
    """The reason for an interrupt when the user has cancelled the request."""


class Interrupt:
    """A reason to end a request, which is raised only where the request allows it."""

    def __init__(self) -> None:
        self._reason: Exception | None = None
        self._scope: asyncio.Timeout | None = None

    def set(self, reason: Exception) -> None:
        """Gives the reason. Only the first counts."""
        if self._reason is None:
            self._reason = reason
            if self._scope:
                self._scope.reschedule(0)

    @property
    def is_cancel(self) -> bool:
        return isinstance(self._reason, CancelledByUserError)

    def check(self) -> None:
        if self._reason:
            raise self._reason

    @asynccontextmanager
    async def allowed(self) -> AsyncIterator[None]:
        """Raises the reason from this block, whether it was set before or during it."""
        self.check()
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError as error:
            raise self._reason or error from None
        finally:
            self._scope = None
