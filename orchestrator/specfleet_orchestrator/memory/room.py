"""Shares the memory's room among tenants."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from specfleet_orchestrator.memory.scope import Answer


class Room:
    """Every answer that is held. When they are too many, the largest tenant's oldest goes."""

    def __init__(self, max_size: int) -> None:
        self.size = 0
        self._max_size = max_size
        self._answers: dict[str, OrderedDict[Answer, None]] = {}  # by tenant
        self._sizes: Counter[str] = Counter()
        self._largest: list[tuple[int, str]] = []  # a heap, with sizes that are out of date too

    def __iter__(self) -> Iterator[Answer]:
        return (answer for answers in self._answers.values() for answer in answers)

    def add(self, answer: Answer) -> None:
        self._answers.setdefault(answer.scope.tenant, OrderedDict())[answer] = None
        self._count(answer.scope.tenant, answer.size)

    def remove(self, answer: Answer) -> None:
        del self._answers[answer.scope.tenant][answer]
        self._count(answer.scope.tenant, -answer.size)

    def excess(self) -> Answer | None:
        """Gives the answer to remove next, if one has to go."""
        while self.size > self._max_size:
            negated_size, tenant = self._largest[0]
            if self._sizes[tenant] == -negated_size:
                return next(iter(self._answers[tenant]))
            heappop(self._largest)
        return None

    def _count(self, tenant: str, change: int) -> None:
        self.size += change
        self._sizes[tenant] += change
        if self._sizes[tenant]:
            heappush(self._largest, (-self._sizes[tenant], tenant))
        else:
            del self._sizes[tenant], self._answers[tenant]
        if len(self._largest) > 2 * len(self._sizes):
            self._largest = [(-size, name) for name, size in self._sizes.items()]
            heapify(self._largest)
