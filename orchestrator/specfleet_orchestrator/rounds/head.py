"""The orchestrator's side of a target's drafting head, whose tree rides on the verdict before."""

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.messages import Verified
from specfleet_orchestrator.rounds.budget import Guesser
from specfleet_orchestrator.rounds.first_guesses import FirstGuesses
from specfleet_orchestrator.rounds.policy import Policy
from specfleet_orchestrator.routing.worker import RemoteWorker
from specfleet_orchestrator.state import RequestState


class HeadStep:
    """Asks a head for the next round's tree while that pays, and keeps the tree until then."""

    def __init__(self, state: RequestState, policy: Policy) -> None:
        self.guesses = FirstGuesses(state)
        self._state = state
        self._policy = policy
        self._asked: RemoteWorker | None = None  # with the latest job
        self._verdict: Verified | None = None  # to that job
        self._position = 0  # the context's length with that verdict's bonus

    def limits(self, target: RemoteWorker, rival: Guesser | None) -> TreeLimits | None:
        """Gives the `head_limits` of this round's job. `rival` is the drafter, if it is in use."""
        self.forget()
        limits = self._policy.head_limits(target)
        if not (limits.max_nodes and self._policy.head_pays(self._guesser(target), target, rival)):
            return None
        self._asked = target
        return limits

    def forget(self) -> None:
        self._asked = self._verdict = None

    def seconds(self, verdict: Verified, waited_s: float) -> float:
        """Gives the head's part of the wait for a verdict."""
        return min(verdict.head_s, waited_s) if self._asked and verdict.head_s > 0 else 0.0

    def keep(self, verdict: Verified) -> None:
        """Takes the head's answer from a verdict whose bonus has just been committed."""
        self._verdict = verdict
        self._position = len(self._state.tokens)

    def as_rival(self) -> Guesser | None:
        """Describes the head, if it was asked for this round."""
        return self._guesser(self._asked) if self._asked else None

    def take(self) -> TokenTree | None:
        """Gives the part of its tree that lies under the present root. It is not yet checked."""
        verdict, self._verdict = self._verdict, None
        if not (verdict and self._asked):
            return None
        tree = verdict.next_tree
        if not (forced := self._state.tokens[self._position :]):
            self.guesses.expect(self._asked, verdict.first_guess)
            return tree
        if tree and len(path := tree.follow(forced)) == len(forced):
            return tree.under(path[-1])[0]
        return None

    def _guesser(self, target: RemoteWorker) -> Guesser:
        return Guesser(target.head_load(), self.guesses.hit_rate(target), target.member.head_block)
