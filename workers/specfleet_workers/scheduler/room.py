"""Shares out the KV cache: who outranks whom, and who gives way when it is full."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from specfleet_common.protocol.share import Share
from specfleet_workers.scheduler.demand import Demand


def by_right_to_kv(requests: Sequence[tuple[Share, bool]]) -> list[int]:
    """Orders a lane's requests, which come oldest first and say whether they are large.

    Every tenant's first comes before any second one. Within a tenant the same holds for the choices
    of calls; then priority decides, then small before large, then age. A request turns large only
    once, so two growing ones cannot evict each other in turn.
    """
    shares = [share for share, _ in requests]
    is_large = [is_large for _, is_large in requests]
    choices = _numbered((share.tenant, share.call) for share in shares)
    order = sorted(range(len(shares)), key=lambda n: (choices[n], shares[n].priority, is_large[n]))
    ranks = dict(zip(order, _numbered(shares[n].tenant for n in order), strict=True))
    return sorted(order, key=lambda n: (ranks[n], is_large[n], n))


def _numbered(names: Iterable[Hashable]) -> list[int]:
    """Says for each name how often it came before."""
    seen: dict[Hashable, int] = {}
    numbers = []
    for name in names:
        numbers.append(number := seen.get(name, 0))
        seen[name] = number + 1
    return numbers


class Room:
    """The cache's pages and recurrent states, as they would be after the claims so far."""

    def __init__(self, demands: Sequence[Demand], num_free: int, num_free_states: float) -> None:
        self._demands = demands
        self._num_free = num_free
        self._holders = {place for place, demand in enumerate(demands) if demand.holds_state}
        self._num_states = len(self._holders) + num_free_states
        self._num_kept: dict[int, int] = {}  # pages of those that were evicted, by place
        self._num_claimed: Counter[int] = Counter()  # new pages, by place
        self._users: Counter[int] = Counter()  # of each page, counted only when KV runs short

    def has_evicted(self, place: int) -> bool:
        return place in self._num_kept

    def claim(self, place: int) -> dict[int, int] | None:
        """Finds pages for all of a job's tokens and nodes, or gives None.

        Gives the requests that it evicts, each with the number of pages that is left to it.
        """
        demand = self._demands[place]
        num_wanted = max(0, demand.num_pages - len(demand.pages))
        victims: dict[int, int] = {}
        needs_state = place not in self._holders and len(self._holders) >= self._num_states
        if num_wanted > self._num_free or needs_state:
            victims, num_freed = self._victims(place, num_wanted - self._num_free, needs_state)
            if not victims:
                return None
            self._num_free += num_freed
        for victim, num_kept in victims.items():
            self._users.subtract(self._pages_of(victim)[num_kept:])
            self._num_kept[victim] = num_kept
            self._num_claimed[victim] = 0
            if not num_kept:
                self._holders.discard(victim)
        self._holders.add(place)
        self._num_free -= num_wanted
        self._num_claimed[place] = num_wanted
        return victims

    def _victims(self, place: int, num_short: int, needs_state: bool) -> tuple[dict[int, int], int]:
        """Finds whom to evict for `num_short` pages, and how many that frees. Nobody, if too few.

        Only stale and later requests give way, the last first, so that the first always finishes.
        They lose pages from their ends, and no more than it takes. A state goes with them all.
        """
        demands = self._demands
        self._users = self._users or Counter(page for other in demands for page in other.pages)
        stale = [other for other in range(place) if demands[other].is_stale]
        victims: dict[int, int] = {}
        given_up: Counter[int] = Counter()
        num_freed = 0
        for victim in (*stale, *range(len(demands) - 1, place, -1)):
            kept = list(self._pages_of(victim))
            gives_state = needs_state and victim in self._holders
            if not (kept or self._num_claimed[victim] or gives_state):
                continue
            num_freed += self._num_claimed[victim]
            while kept and (gives_state or num_freed < num_short):
                given_up[page := kept.pop()] += 1
                num_freed += given_up[page] == self._users[page]
            victims[victim] = len(kept)
            needs_state &= not gives_state
            if num_freed >= num_short and not needs_state:
                return victims, num_freed
        return {}, 0

    def _pages_of(self, place: int) -> Sequence[int]:
        return self._demands[place].pages[: self._num_kept.get(place)]
