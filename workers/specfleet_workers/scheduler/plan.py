"""Decides which jobs get rows in the next pass, and whose KV they take. Values in, values out."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from math import inf
from typing import NamedTuple

from specfleet_common.drafting.costs import CostCurve
from specfleet_workers.scheduler.demand import Demand, PassLimits
from specfleet_workers.scheduler.room import Room
from specfleet_workers.scheduler.turns import Turns

# A newcomer waits out the pass under way, so a full pass takes only this many plain passes...
_PLAIN_PASSES = 4.0
# ...or more, if a row would then cost more than this many times what it does in a whole chunk.
_MAX_ROW_COST = 1.05
# A prompt's turn is this part of a full pass.
_TURNS = 8
# Bulk rows may make a pass of interactive ones take this many times as long.
_SPARE = 1.5
# A pass has room for this many of its dearest turn, so that others can get as much as that job.
_DEAREST_TURNS = 2
_MANY_ROWS = 2**14


class Decision(NamedTuple):
    """What one job gets. Requests are named by their places among the demands."""

    place: int
    num_rows: int = 0  # its uncached tokens first, then its new nodes
    is_prefill: bool = False
    evicted: Mapping[int, int] = {}  # those that give up KV for it, and the pages left to each
    has_room: bool = True  # it gets KV for all its tokens and nodes


def plan(demands: Sequence[Demand], limits: PassLimits) -> list[Decision]:
    """Plans one pass. `demands` come in the order of their right to KV.

    The decisions are to be applied in their order. A job without one just waits.
    """
    if not any(demand.is_runnable for demand in demands) or _awaits_rounds(demands, limits):
        return []
    full_rows = full_pass_rows(limits.costs, limits.prefill_chunk)
    planned = _PlannedPass(demands, limits, full_rows)
    interactive_jobs = _jobs(demands, is_bulk=False)
    bulk_jobs = _jobs(demands, is_bulk=True)
    answered = [demand.share for demand in demands if not demand.is_new]
    interactive = Turns(interactive_jobs, answered, limits.prefill_chunk, planned.give)
    bulk = Turns(bulk_jobs, answered, limits.prefill_chunk, planned.give)
    interactive.serve_the_oldest_prompt()
    bulk.serve_the_oldest_prompt()
    interactive.share(_budget(interactive_jobs.values(), limits, full_rows))
    if bulk_jobs and limits.jobs_wait and (interactive.served or _expects_interactive(demands)):
        bulk.share(_spare_rows(limits.costs, planned.load, full_rows))
    elif bulk_jobs:
        bulk.share(_budget(bulk_jobs.values(), limits, full_rows))
    return list(planned.decisions.values())


def full_pass_rows(costs: CostCurve, prefill_chunk: int) -> int:
    """Sizes a full pass: as short as it can be without wasting the worker's time."""
    fair_s = _MAX_ROW_COST * costs(prefill_chunk) / prefill_chunk
    sizes = range(1, prefill_chunk + 1)
    efficient = sizes[bisect_left(sizes, True, key=lambda rows: costs(rows) <= fair_s * rows)]
    return max(efficient, costs.rows_within(_PLAIN_PASSES, _MANY_ROWS))


def _jobs(demands: Sequence[Demand], *, is_bulk: bool) -> dict[int, Demand]:
    lane = ((place, one) for place, one in enumerate(demands) if one.is_bulk == is_bulk)
    return {place: one for place, one in lane if one.is_runnable}


def _awaits_rounds(demands: Sequence[Demand], limits: PassLimits) -> bool:
    """Prefills and jobs that were left over ride on the passes of running requests."""
    runnable = [demand for demand in demands if demand.is_runnable]
    chunk = limits.prefill_chunk
    if not limits.jobs_wait or any(
        not demand.is_prefill(chunk) and (demand.is_new or not demand.num_missed)
        for demand in runnable
    ):
        return False
    if all(demand.is_bulk for demand in runnable):
        return any(demand.is_expected for demand in demands)
    return _expects_interactive(demands)


def _expects_interactive(demands: Sequence[Demand]) -> bool:
    return any(demand.is_expected and not demand.is_bulk for demand in demands)


def _budget(jobs: Collection[Demand], limits: PassLimits, full_rows: int) -> float:
    """Gives the load that one lane's jobs share, if they have the pass to themselves."""
    if not limits.jobs_wait or len(jobs) < 2:
        return inf  # a draft must not be late
    if sum(job.load(job.num_rows, limits.deep_tokens) for job in jobs) <= 2 * full_rows:
        return inf  # a small rest is not worth a pass
    least_rows = ((job, 1 if job.is_prompt(limits.prefill_chunk) else job.num_rows) for job in jobs)
    dearest = max(job.load(rows, limits.deep_tokens) for job, rows in least_rows)
    return max(full_rows, _DEAREST_TURNS * dearest)


def _spare_rows(costs: CostCurve, taken: float, full_rows: int) -> float:
    factor = _SPARE * costs(max(1, taken)) / costs(1)
    return costs.rows_within(factor, full_rows) - taken


class _PlannedPass:
    """A pass that is being filled."""

    def __init__(self, demands: Sequence[Demand], limits: PassLimits, full_rows: int) -> None:
        self.decisions: dict[int, Decision] = {}
        self.load = 0.0
        self._num_rows = 0
        self._demands = demands
        self._limits = limits
        self._room = Room(demands, limits.num_free_pages, limits.num_free_states)
        self._prefill_rows = _prefill_rows(demands, limits, full_rows)  # that are left
        self._scored_rows = limits.max_scored_rows  # likewise
        self._turn_rows = max(1, min(full_rows, self._prefill_rows) // _TURNS)

    def give(self, place: int) -> float:
        """Gives a job a turn, if it needs one and there are rows and KV. Returns the load."""
        demand, limits = self._demands[place], self._limits
        decision = self.decisions.get(place)
        num_had = decision.num_rows if decision else 0
        if self._room.has_evicted(place) or (decision and not 0 < num_had < demand.num_uncached):
            return 0
        is_prefill = demand.is_prefill(limits.prefill_chunk)
        num_tokens = min(demand.num_uncached, limits.max_rows) - num_had
        if demand.is_prompt(limits.prefill_chunk):
            num_tokens = min(num_tokens, self._turn_rows)
        if is_prefill:
            num_tokens = min(num_tokens, self._prefill_rows)
        if demand.is_scored:
            num_tokens = min(num_tokens, self._scored_rows)
        is_last = num_had + num_tokens == demand.num_uncached
        num_rows = demand.num_rows - num_had if is_last else num_tokens
        is_lone = self._num_rows == num_had
        if not num_rows or (self._num_rows + num_rows > limits.max_rows and not is_lone):
            return 0
        if not (decision := decision or self._admit(place, is_prefill)).has_room:
            return 0
        self.decisions[place] = decision._replace(num_rows=num_had + num_rows)
        self._num_rows += num_rows
        self._prefill_rows -= num_tokens * is_prefill
        self._scored_rows -= num_tokens * demand.is_scored
        load = self._load_of(place, num_had + num_rows) - self._load_of(place, num_had)
        self.load += load
        return load

    def _load_of(self, place: int, num_rows: int) -> float:
        return self._demands[place].load(num_rows, self._limits.deep_tokens)

    def _admit(self, place: int, is_prefill: bool) -> Decision:
        """Finds a job its KV. Those that it evicts sit this pass out."""
        if (evicted := self._room.claim(place)) is None:
            self.decisions[place] = Decision(place, has_room=False)
            return self.decisions[place]
        for victim in evicted:
            if undone := self.decisions.get(victim):
                self.decisions[victim] = undone._replace(num_rows=0)
                self._num_rows -= undone.num_rows
                self.load -= self._load_of(victim, undone.num_rows)
                self._prefill_rows += undone.num_rows * undone.is_prefill
        return Decision(place, 0, is_prefill, evicted)


def _prefill_rows(demands: Sequence[Demand], limits: PassLimits, full_rows: int) -> int:
    """Gives the most tokens of a pass's prefills. Beside rounds, a long pass is a pause."""
    chunk = limits.prefill_chunk
    runnable = [demand for demand in demands if demand.is_runnable]
    if rounds := [demand for demand in runnable if not demand.is_prompt(chunk)]:
        load = round(sum(demand.load(1, limits.deep_tokens) for demand in rounds))
        return min(chunk, max(load, limits.costs.rows_within(_PLAIN_PASSES, chunk)))
    num_wanted = sum(demand.num_uncached for demand in runnable)
    return min(chunk, num_wanted if num_wanted <= 2 * full_rows else full_rows)
