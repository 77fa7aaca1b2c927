"""Gives quarantined jobs their turns."""

from specfleet_common.protocol.messages import Job
from specfleet_workers.scheduler.records import RequestKey


class QuarantineQueue:
    """The jobs of requests at which a worker has died.

    Each gets the worker to itself for a turn, so that another death names its cause.
    """

    def __init__(self) -> None:
        self.waiting: dict[RequestKey, Job] = {}
        self.current: RequestKey | None = None  # whose turn it is
        self._began_at = self._next_at = 0.0

    def begin_turn(self, now: float, *, others_run: bool) -> Job | None:
        """Begins the first waiting job's turn and returns the job, if its time has come."""
        if others_run and now < self._next_at:
            return None
        self.current = next(iter(self.waiting))
        self._began_at = now
        return self.waiting[self.current]

    def end_turn(self, now: float) -> None:
        """Ends the turn. Other requests get as long as it took, before the next."""
        self.current = None
        self._next_at = 2 * now - self._began_at
