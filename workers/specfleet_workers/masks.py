"""A worker's waits for one request's masks, which are short, since others share its passes."""

from contextlib import AbstractContextManager, suppress

from specfleet_common.grammar.state import GrammarState, GrammarUse, NotYetError

# A mask that is slow shows by its CPU time. These are for a child that gets none.
_DRAFT_WAIT_S = 1.0
_VERIFY_WAIT_S = 0.25
# A job begins once its grammar is compiled, or has taken this much CPU time.
_LONG_COMPILE_S = 0.2
# After a job whose masks were late or took this much CPU time, so many jobs get theirs first.
_SLOW_S = 0.01
_NUM_WARY_JOBS = 16
_WARY_WAIT_S = 0.002


class Masks:
    """One request's masks on a worker.

    A target's are computed during its pass. If they are late, the job's last rows run again, and
    for a while its jobs sit out the passes until their masks have come.
    """

    def __init__(self, use: GrammarUse) -> None:
        self.use = use
        self._awaited: list[GrammarState] = []  # of the job's rows, the root's first
        self._spent_before_job_s = 0.0
        self._num_wary_jobs = 0

    @property
    def is_ready(self) -> bool:
        """Whether the job may begin, or have rows."""
        grammar = self.use.grammar
        if not grammar.get_ready(0.0) and grammar.is_compiling and grammar.busy_s < _LONG_COMPILE_S:
            return False
        return not self._num_wary_jobs or self._fetch(_WARY_WAIT_S)

    @property
    def has_failed_below_root(self) -> bool:
        return self.use.has_ended_a_child or not all(state.mask for state in self._awaited[1:])

    def begin_job(self) -> None:
        was_slow = self.use.spent_s - self._spent_before_job_s > _SLOW_S
        self._num_wary_jobs = _NUM_WARY_JOBS if was_slow else max(0, self._num_wary_jobs - 1)
        self._spent_before_job_s = self.use.spent_s
        self._awaited = []

    def ask_for(self, states: list[GrammarState]) -> None:
        """Has the child begin on the masks of a pass's rows."""
        self._awaited = states
        self._fetch(0.0)

    def collect(self) -> bool:
        """Waits a moment for the masks that were asked for, and returns whether they came."""
        if not (have_come := self._fetch(_VERIFY_WAIT_S)):
            self._num_wary_jobs = _NUM_WARY_JOBS
        return have_come

    def impatient(self, wait_s: float = _DRAFT_WAIT_S) -> AbstractContextManager[None]:
        """Within this, a mask raises `NotYetError` if it is slow, or the job's are in all."""
        return self.use.impatient(wait_s, self._spent_before_job_s)

    def _fetch(self, wait_s: float) -> bool:
        # Once a limit is passed, only the root is sure to be worth the work.
        states = self._awaited[:1] if self.use.has_ended_a_child else self._awaited
        with suppress(NotYetError), self.impatient(wait_s):
            if states:
                states[0].fetch(states, follows_forced=False)
            return True
        return False
