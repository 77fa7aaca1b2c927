"""What the plan of a pass is made from."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from specfleet_common.drafting.costs import CostCurve
from specfleet_common.protocol.share import Share

# A round's few new tokens are no prefill, and never wait for one.
_MAX_ROUND_TOKENS = 32
# Reading a context's KV takes as long for one row as for this many.
_MIN_ATTENDING_ROWS = 4
# A pass scores at most this many rows, whatever the `prefill_chunk`.
MAX_SCORED_ROWS = 256


class Demand(NamedTuple):
    """What one request holds and asks for. One that cannot run may still lose its KV."""

    pages: Sequence[int]  # that it holds, perhaps with others
    num_pages: int  # that its tokens and tree need in all
    num_tokens: int
    num_cached: int
    num_nodes: int
    num_cached_nodes: int
    is_new: bool  # it has had no reply yet, but for its prompt's scores
    is_runnable: bool
    is_stale: bool  # so long without a job that even later requests may take its KV
    is_expected: bool  # it was answered, and is about to send its next job
    is_bulk: bool
    share: Share
    came_at: float
    num_missed: int  # passes that its job has sat out since it last had rows
    is_scored: bool = False  # each of its rows may give logits
    holds_state: bool = False  # for recurrent layers

    @property
    def num_uncached(self) -> int:
        return self.num_tokens - self.num_cached

    @property
    def num_rows(self) -> int:
        return self.num_uncached + self.num_nodes - self.num_cached_nodes

    def load(self, num_rows: int, deep_tokens: int) -> float:
        """Weighs some of its rows, in rows at the start of a context."""
        attending = num_rows and max(num_rows, _MIN_ATTENDING_ROWS)
        return num_rows + attending * self.num_cached / deep_tokens

    def is_prefill(self, prefill_chunk: int) -> bool:
        """Counts a prompt's last chunk too, or it would start a pass just before running jobs."""
        is_partly_done = self.is_new and 0 < self.num_cached < self.num_tokens
        return is_partly_done or self.num_uncached > min(_MAX_ROUND_TOKENS, prefill_chunk)

    def is_prompt(self, prefill_chunk: int) -> bool:
        """Whether its tokens may be spread over passes. If not, it is a round, and runs whole."""
        return (self.is_new and self.num_uncached > 0) or self.is_prefill(prefill_chunk)


class PassLimits(NamedTuple):
    """What the jobs of one pass have to share."""

    max_rows: int  # a lone job's tree may pass it
    prefill_chunk: int  # the most tokens of all prefills together
    num_free_pages: int
    costs: CostCurve
    deep_tokens: int  # a row costs twice as much with this many tokens before it
    jobs_wait: bool  # see `Role`
    max_scored_rows: int = MAX_SCORED_ROWS  # of all prompts that are scored
    num_free_states: float = inf  # for recurrent layers; each job needs one
