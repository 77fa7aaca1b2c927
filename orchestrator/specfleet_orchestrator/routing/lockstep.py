"""Keeps the requests that share a target in step."""

import asyncio
import time
from collections.abc import Callable

# Longer than drafting takes. A request that is later than this misses one pass.
MAX_HOLD_S = 1.0
# One that takes longer than this, and this many passes, to send its job is not awaited next time.
_SLOW_S, _SLOW_PASSES = 0.1, 4


class Lockstep:
    """Holds verify jobs until all are ready, so that they share a pass.

    Left alone, two requests take turns for ever: one drafts while the other is verified.
    A request joins after its prefill, so that a long prompt holds nobody up.
    """

    def __init__(
        self, max_hold_s: float = MAX_HOLD_S, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._max_hold_s = max_hold_s
        self._clock = clock
        self._answered_at: dict[str, float] = {}
        self._slow: set[str] = set()
        self._awaited: set[str] = set()
        self._arrived: set[str] = set()
        self._unanswered: set[str] = set()  # of those that were last let through
        self._some_answered = False
        self._gate = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def join(self, request: str, *, left_jobs: bool = False) -> None:
        """Notes one of the target's replies. The next pass will wait for that request.

        With `left_jobs`, the target serves the jobs that it left together with the next ones.
        """
        self._answered_at[request] = self._clock()
        if left_jobs:
            self._awaited -= self._unanswered
        if request not in self._slow:
            self._awaited.add(request)
        self._some_answered |= left_jobs or request in self._unanswered
        self._unanswered.discard(request)

    def leave(self, request: str) -> None:
        self._awaited.discard(request)
        self._arrived.discard(request)
        self._slow.discard(request)
        self._answered_at.pop(request, None)
        if not self._awaited:
            self._open()

    async def arrive(self, request: str, pass_s: float = 0.0) -> None:
        """Waits for the others. The hold outlasts a pass, or two groups would never meet."""
        if self._some_answered and self._unanswered:
            await asyncio.sleep(0)  # for the others whose replies came with its own
        gap_s = self._clock() - self._answered_at.get(request, self._clock())
        if gap_s > _SLOW_S + _SLOW_PASSES * pass_s:
            self._slow.add(request)
        else:
            self._slow.discard(request)
        if request not in self._awaited:
            if self._arrived and not self._awaited:
                self._open()
            return
        if self._some_answered:
            # A pass answers all its jobs at once, so the rest are waiting for room in the cache.
            self._awaited -= self._unanswered
        self._awaited.discard(request)
        self._arrived.add(request)
        gate = self._gate
        if not self._awaited:
            self._open()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(
                self._max_hold_s + pass_s, self._open
            )
        await gate.wait()

    def _open(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._gate.set()
        self._gate = asyncio.Event()
        self._timer = None
        self._awaited = self._arrived - self._slow
        self._arrived = set()
        self._unanswered = set(self._awaited)
        self._some_answered = False
