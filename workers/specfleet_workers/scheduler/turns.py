"""The order in which one lane's jobs get rows. docs/sharing.md has a worked example."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import chain

from specfleet_common.protocol.share import Share
from specfleet_workers.scheduler.demand import Demand

# Within a tenant, prompts get this many times the load that rounds do.
_PROMPT_SHARE = 3.0
# A tenant that has nothing but one short prompt gets this many times another's load.
_NEWCOMER_SHARE = 3.0

# Each step of one gives a job a turn, and yields the load of that turn.
Queue = Iterator[float]


class Turns:
    """Hands out a lane's rows a turn at a time.

    `give` gives the job at a place one turn, and says how much load that was. A job is done at 0.
    `answered` has the shares of the requests that have had a token.
    """

    def __init__(
        self,
        jobs: dict[int, Demand],
        answered: Collection[Share],
        prefill_chunk: int,
        give: Callable[[int], float],
    ) -> None:
        self.served: set[int] = set()
        self._jobs = jobs
        self._give = give
        self._prefill_chunk = prefill_chunk
        self._answered_tenants = {share.tenant for share in answered}
        self._answered_calls = {share.call for share in answered}
        self._by_wait = sorted(jobs, key=lambda place: -jobs[place].num_missed)
        self._prompts = {place for place, job in jobs.items() if job.is_prompt(prefill_chunk)}

    def serve_the_oldest_prompt(self) -> None:
        """Gives it a turn, so that shorter ones cannot overtake it for ever."""
        any(map(self._turn, sorted(self._prompts, key=lambda one: (self._jobs[one].came_at, one))))

    def share(self, budget: float) -> None:
        """Shares a load among the tenants. The last turn may go past it.

        The round that has waited longest runs in any case, whatever its priority.
        """
        tenants = _grouped(self._by_wait, lambda place: self._jobs[place].share.tenant)
        shares = [_NEWCOMER_SHARE if self._is_newcomer(places) else 1.0 for places in tenants]
        turns = _evenly([self._within_tenant(places) for places in tenants], shares)
        while budget > 0 and (load := next(turns, 0)):
            budget -= load
        rounds = (place for place in self._by_wait if place not in self._prompts)
        any(place in self.served or self._turn(place) for place in rounds)

    def _is_newcomer(self, places: list[int]) -> bool:
        job = self._jobs[places[0]]
        is_short = len(places) == 1 and job.num_tokens <= self._prefill_chunk
        return is_short and job.share.tenant not in self._answered_tenants

    def _within_tenant(self, places: list[int]) -> Queue:
        rounds = self._rounds_in_turn([place for place in places if place not in self._prompts])
        prompts = self._shortest_first([place for place in places if place in self._prompts])
        return _evenly([rounds, prompts], shares=(1.0, _PROMPT_SHARE))

    def _rounds_in_turn(self, places: list[int]) -> Queue:
        for equals in _grouped(sorted(places, key=self._priority), self._priority):
            calls = _grouped(equals, lambda place: self._jobs[place].share.call)
            yield from _evenly([filter(None, map(self._turn, choices)) for choices in calls])

    def _shortest_first(self, places: list[int]) -> Queue:
        """Finishes the call with the fewest tokens left first. Even shares would delay them all.

        A call's further choices wait for the calls that have had no token yet.
        """
        num_left: Counter[str] = Counter()
        for place in places:
            num_left[self._jobs[place].share.call] += self._jobs[place].num_uncached

        def order(place: int) -> tuple[int, bool, int, int]:
            call = self._jobs[place].share.call
            return self._priority(place), call in self._answered_calls, num_left[call], place

        return chain.from_iterable(map(self._until_done, sorted(places, key=order)))

    def _until_done(self, place: int) -> Queue:
        while load := self._turn(place):
            yield load

    def _turn(self, place: int) -> float:
        if load := self._give(place):
            self.served.add(place)
        return load

    def _priority(self, place: int) -> int:
        return self._jobs[place].share.priority


def _grouped(places: Iterable[int], key: Callable[[int], Hashable]) -> Collection[list[int]]:
    groups = defaultdict(list)
    for place in places:
        groups[key(place)].append(place)
    return groups.values()


def _evenly(queues: Sequence[Queue], shares: Sequence[float] = ()) -> Queue:
    """Gives each turn to the queue that has had least for its share, or the first of equals."""
    heap = [(0.0, number) for number in range(len(queues))]
    while heap:
        had, number = heapq.heappop(heap)
        if load := next(queues[number], 0):
            heapq.heappush(heap, (had + load / (shares[number] if shares else 1), number))
            yield load
