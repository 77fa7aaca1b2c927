"""Keeps the requests that share a target in step."""

import asyncio

# Longer than drafting takes. A request that is later than this misses one pass.
MAX_HOLD_S = 1.0


class Lockstep:
    """Holds verify jobs until all are ready, so that they share a pass.

    Left alone, two requests take turns for ever: one drafts while the other is verified.
    A request joins after its prefill, so that a long prompt holds nobody up.
    """

    def __init__(self, max_hold_s: float = MAX_HOLD_S) -> None:
        self._max_hold_s = max_hold_s
        self._awaited: set[str] = set()
        self._arrived: set[str] = set()
        self._unanswered: set[str] = set()  # of those that were last let through
        self._some_answered = False
        self._gate = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def join(self, request: str) -> None:
        """Notes one of the target's replies. The next pass will wait for that request."""
        self._awaited.add(request)
        self._some_answered |= request in self._unanswered
        self._unanswered.discard(request)

    def leave(self, request: str) -> None:
        self._awaited.discard(request)
        self._arrived.discard(request)
        if not self._awaited:
            self._open()

    async def arrive(self, request: str, pass_s: float = 0.0) -> None:
        """Waits for the others. The hold outlasts a pass, or two groups would never meet."""
        if self._some_answered and self._unanswered:
            await asyncio.sleep(0)  # for the others whose replies came with its own
        if request not in self._awaited:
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
        self._awaited, self._arrived = self._arrived, set()
        self._unanswered = set(self._awaited)
        self._some_answered = False
