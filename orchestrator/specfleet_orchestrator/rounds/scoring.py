"""The rounds that come before a request's first token, if it asks for `prompt_logprobs`."""

import asyncio

from specfleet_common.sampling import PromptScore
from specfleet_orchestrator.rounds.verifying import VerifyStep
from specfleet_orchestrator.state import RequestState

# An event has at most this many log-probabilities: about 100 kB, and 2 ms of the event loop.
_EVENT_SCORES = 1024


class ScoreStep:
    """Gets a prompt's scores from the target a piece at a time, and commits them event by event."""

    def __init__(self, state: RequestState, verifying: VerifyStep) -> None:
        self._state = state
        self._verifying = verifying
        # Nothing comes before the first token, so it has no score.
        self._received: list[PromptScore | None] = [] if state.num_scored else [None]

    @property
    def needs_target(self) -> bool:
        """Whether the next event has to wait for more scores."""
        return not any(self._received) and len(self._received) < self._state.num_unscored

    async def fetch(self, number: int, traceparent: str) -> None:
        """Asks for the next piece. It gets none if the target left or lost the context."""
        state = self._state
        start = state.num_scored + len(self._received)
        if reply := await self._verifying.score(start, number, traceparent):
            self._received += reply.scores
            state.stats.cached_tokens = min(reply.cached_tokens, state.num_prompt_tokens)

    async def commit(self) -> None:
        """Commits one event's worth, after other requests have had a turn of the event loop."""
        await asyncio.sleep(0)
        count = _EVENT_SCORES // (1 + (self._state.prompt_logprobs or 0))
        self._state.commit_scores(self._received[:count])
        del self._received[:count]
