"""Decides which jobs get rows in the next pass, and whose KV they take. Values in, values out."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from specfleet_common.drafting.costs import CostCurve

# A round's few new tokens are no prefill, and never wait for one.
_MAX_ROUND_TOKENS = 32
# Beside running requests, a prefill's chunk may take as long as this many plain passes.
_PREFILL_PASSES = 4.0


class Demand(NamedTuple):
    """What one request holds and asks for. One that cannot run may still lose its KV."""

    pages: Sequence[int]  # that it holds, perhaps with others
    num_pages: int  # that its tokens and tree need in all
    num_tokens: int
    num_cached: int
    num_nodes: int
    num_cached_nodes: int
    is_new: bool  # it has had no reply yet
    is_runnable: bool
    is_stale: bool  # so long without a job that even later requests may take its KV

    def is_prefill(self, prefill_chunk: int) -> bool:
        """Counts a prompt's last chunk too, or it would start a pass just before running jobs."""
        is_partly_done = self.is_new and 0 < self.num_cached < self.num_tokens
        num_uncached = self.num_tokens - self.num_cached
        return is_partly_done or num_uncached > min(_MAX_ROUND_TOKENS, prefill_chunk)


class PassLimits(NamedTuple):
    """What the jobs of one pass have to share."""

    max_rows: int  # the first job's tree may pass it
    prefill_chunk: int  # the most tokens of all prefills together
    num_free_pages: int
    costs: CostCurve  # read only if there is a prefill
    jobs_wait: bool  # see `Role`
    expects_rounds: bool  # a running request is about to send its next job


class Decision(NamedTuple):
    """What one job gets. Requests are named by their places among the demands."""

    place: int
    num_rows: int = 0  # its uncached tokens first, then its new nodes
    is_prefill: bool = False
    evicted: Sequence[int] = ()  # those that give up their KV for it
    has_room: bool = True  # it gets KV for all its tokens and nodes, even with no rows


def plan(demands: Sequence[Demand], limits: PassLimits) -> list[Decision]:
    """Plans one pass, serving `demands` in their order. The decisions are to be applied in theirs.

    A job without a decision just waits.
    """
    demands = list(demands)  # this copy follows the evictions
    decisions: list[Decision] = []
    prefill_rows = _prefill_rows(demands, limits)
    num_free = limits.num_free_pages
    total_rows = 0
    users: Counter[int] = Counter()  # of each page, counted only when KV runs short
    for place, demand in enumerate(demands):
        is_prefill = demand.is_runnable and demand.is_prefill(limits.prefill_chunk)
        if not demand.is_runnable or (is_prefill and not prefill_rows):
            continue

        evicted: list[int] = []
        num_wanted = max(0, demand.num_pages - len(demand.pages))
        if num_wanted > num_free:
            users = users or Counter(page for other in demands for page in other.pages)
            evicted, num_freed = _victims(demands, place, num_wanted - num_free, users)
            if not evicted:
                decisions.append(Decision(place, has_room=False))
                continue
            num_free += num_freed
        num_free -= num_wanted
        for victim in evicted:
            users.subtract(demands[victim].pages)
            goes_on = demands[victim].is_runnable and limits.jobs_wait
            demands[victim] = demands[victim]._replace(
                pages=(), num_cached=0, num_cached_nodes=0, is_runnable=goes_on
            )

        num_uncached = demand.num_tokens - demand.num_cached
        num_tokens = min(num_uncached, prefill_rows) if is_prefill else num_uncached
        num_tokens = min(num_tokens, limits.max_rows)
        num_nodes = demand.num_nodes - demand.num_cached_nodes if num_tokens == num_uncached else 0
        if total_rows and total_rows + num_tokens + num_nodes > limits.max_rows:
            return [*decisions, Decision(place, evicted=evicted)]
        decisions.append(Decision(place, num_tokens + num_nodes, is_prefill, evicted))
        total_rows += num_tokens + num_nodes
        prefill_rows -= num_tokens * is_prefill
    return decisions


def _prefill_rows(demands: list[Demand], limits: PassLimits) -> int:
    """Sizes the pass's prefill. It rides on the passes of running requests, which never queue."""
    chunk = limits.prefill_chunk
    prefills = [demand.is_prefill(chunk) for demand in demands if demand.is_runnable]
    if all(prefills):
        return 0 if limits.jobs_wait and limits.expects_rounds else chunk
    gentle = limits.costs.rows_within(_PREFILL_PASSES, chunk) if any(prefills) else chunk
    return min(chunk, max(gentle, prefills.count(False)))


def _victims(
    demands: list[Demand], place: int, num_short: int, users: Counter[int]
) -> tuple[list[int], int]:
    """Finds whom to evict for `num_short` pages, and how many that frees. Nobody, if too few.

    Only stale and later requests give way, the last first, so that the first always finishes.
    """
    stale = [other for other in range(place) if demands[other].is_stale]
    victims: list[int] = []
    given_up: Counter[int] = Counter()
    num_freed = 0
    for victim in (*stale, *range(len(demands) - 1, place, -1)):
        if pages := demands[victim].pages:
            victims.append(victim)
            given_up.update(pages)
            num_freed += sum(given_up[page] == users[page] for page in pages)
            if num_freed >= num_short:
                return victims, num_freed
    return [], 0
