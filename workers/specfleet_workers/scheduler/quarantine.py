"""Jobs at which a worker has died. They run one at a time, so that a death names its cause."""

from collections.abc import Callable

from specfleet_common.protocol.messages import Job

Key = tuple[str, str]  # the owner and the request


class Suspects:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.waiting: dict[Key, Job] = {}
        self.current: Key | None = None
        self._clock = clock
        self._began_at = self._next_at = 0.0

    def begin_turn(self, *, others_run: bool) -> Job | None:
        """The next suspect's job, if its turn has come."""
        if not self.waiting or (others_run and self._clock() < self._next_at):
            return None
        self.current, self._began_at = next(iter(self.waiting)), self._clock()
        return self.waiting[self.current]

    def end_turn(self) -> None:
        """Other requests now get as long as it took."""
        self.current, self._next_at = None, 2 * self._clock() - self._began_at
