"""What an orchestrator knows of one worker."""

import time
from collections import defaultdict

from specfleet_common.protocol.member import Member
from specfleet_orchestrator.routing.exchange import PendingJob
from specfleet_orchestrator.routing.load import Average, Load
from specfleet_orchestrator.routing.lockstep import Lockstep
from specfleet_orchestrator.routing.prefixes import Prefixes
from specfleet_orchestrator.state import RequestState

# Trials of a drafter that does not pay, and waits for a late one, take this part of the time.
_TRIAL_SHARE, _LATE_SHARE = 0.01, 0.04
_MAX_REST_S = 10.0


def _good_hit_rate() -> Average:
    """A source is thought well of until it has shown otherwise."""
    return Average(0.9, weight=2, decay=0.95)


class RemoteWorker:
    """A worker's latest record, and what we have learned of its load, distance and guesses."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.alive = True
        self.requests: set[str] = set()  # those of this orchestrator
        self.others = 0  # those of other orchestrators, as of its last heartbeat
        self.lockstep = Lockstep()
        self.prefixes = Prefixes(member.prefix_tokens)
        self.hop_s = 0.001
        # By kind of request: a drafter's or a head's, and a head's together with a drafter.
        self.hit_rates = defaultdict[tuple[bool, ...], Average](_good_hit_rate)
        self.joint_hit_rates = defaultdict[tuple[bool, ...], Average](_good_hit_rate)
        self._late: PendingJob | None = None
        self._rests_until = self._next_trial_at = self._hop_at = 0.0

    @property
    def load(self) -> int:
        return len(self.requests) + self.others

    @property
    def is_resting(self) -> bool:
        return bool(self._late and not self._late.reply and time.monotonic() < self._rests_until)

    def as_load(self, at_least: int = 1) -> Load:
        return Load(self.member.costs, max(at_least, self.load), self.hop_s)

    def head_load(self) -> Load:
        """Gives the load of a target's head, whose trees need no trip of their own."""
        return Load(self.member.head_costs, max(1, self.load), 0.0)

    def num_uncached(self, state: RequestState) -> int:
        """Estimates how many of a request's tokens are not in this worker's prefix cache."""
        return self.prefixes.num_missing(state.tokens, state.setup.cache_salt)

    def competes_with(self, other: "RemoteWorker") -> bool:
        here, there = self.member.placement, other.member.placement
        return not (here and there) or here.competes_with(there)

    def record_hop(self, seconds: float) -> None:
        """Follows the median, since some jobs wait out a pass that was under way."""
        if (now := time.monotonic()) - self._hop_at < self.hop_s:
            return  # the replies of one batch are one hop
        self._hop_at = now
        self.hop_s = max(1e-5, self.hop_s * (1.1 if seconds > self.hop_s else 1 / 1.1))

    def rest(self, waited_s: float, late: PendingJob) -> None:
        """Gives a late drafter no jobs for a while, or it would hold up request after request."""
        self._rests_until = time.monotonic() + min(_MAX_REST_S, waited_s / _LATE_SHARE)
        self._late = late

    def take_trial(self, cost_s: float) -> bool:
        if (now := time.monotonic()) < self._next_trial_at:
            return False
        self._next_trial_at = now + cost_s / _TRIAL_SHARE
        return True
