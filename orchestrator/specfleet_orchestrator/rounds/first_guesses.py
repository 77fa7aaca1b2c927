"""How often a drafter's or a head's first guess is right, which decides whether it is asked."""

from specfleet_orchestrator.routing.load import Average
from specfleet_orchestrator.routing.worker import RemoteWorker
from specfleet_orchestrator.state import RequestState


class FirstGuesses:
    """One source's hit rate on one request. It starts from the worker's, and adds to that."""

    def __init__(self, state: RequestState) -> None:
        self._kind = state.setup.kind
        self._rate: Average | None = None
        self._expected: tuple[RemoteWorker, int | None] | None = None  # this round's

    def hit_rate(self, worker: RemoteWorker) -> float:
        return (self._rate or worker.hit_rates[self._kind]).value

    def expect(self, worker: RemoteWorker, token: int | None) -> None:
        """Notes its guess at the root. To have none is a miss."""
        self._expected = worker, token

    def score(self, committed: list[int]) -> bool | None:
        """Says whether its guess was right. None if it was not asked, or the round was lost."""
        expected, self._expected = self._expected, None
        if not (expected and committed):
            return None
        worker, token = expected
        shared = worker.hit_rates[self._kind]
        self._rate = self._rate or Average(shared.value, weight=4, decay=0.95)
        for average in (shared, self._rate):
            average.add(token == committed[0])
        return token == committed[0]
