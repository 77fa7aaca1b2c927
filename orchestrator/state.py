"""A running request, and the one path by which tokens join its output."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from common.request import Request
from common.sampling import Sampling
from orchestrator.text import OutputText

FinishReason = Literal["stop", "length", "cancelled"]
Source = Literal["drafted", "forced", "bonus"]

# A character has at most four bytes, so at most three can be left open.
_OPEN_CHARACTER_TOKENS = 3


@dataclass
class Stats:
    target_passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    forced_tokens: int = 0


class RequestState:
    def __init__(
        self,
        request: Request,
        prompt: list[int],
        sampling: Sampling,
        max_tokens: int,
        stop_tokens: frozenset[int],
        spell: Callable[[int], bytes],
    ) -> None:
        self.request, self.sampling, self.max_tokens = request, sampling, max_tokens
        self.tokens = list(prompt)  # the prompt, then the output
        self.num_prompt_tokens = len(prompt)
        self.finish_reason: FinishReason | None = None
        self.stats = Stats()
        self.text = OutputText(request.stop, b"".join(map(spell, prompt[-_OPEN_CHARACTER_TOKENS:])))
        self._stop_tokens, self._spell = stop_tokens, spell
        self._num_taken = len(prompt)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.num_prompt_tokens :]

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_remaining(self) -> int:
        return self.max_tokens - self.num_output_tokens

    def commit(self, tokens: Iterable[int], source: Source) -> None:
        """A token at a time, so that whatever follows a stop leaves no trace."""
        for token in tokens:
            if self.finish_reason:
                return
            self.tokens.append(token)
            self.stats.accepted_tokens += source == "drafted"
            self.stats.forced_tokens += source == "forced"
            may_stop = self.num_output_tokens > self.request.min_tokens
            if token in self._stop_tokens or self.text.add(self._spell(token), may_stop=may_stop):
                self.finish_reason = "stop"
            elif not self.num_remaining:
                self.finish_reason = "length"

    def take(self) -> tuple[str, list[int]]:
        """The text and tokens that have not been sent."""
        tokens, self._num_taken = self.tokens[self._num_taken :], len(self.tokens)
        return self.text.take(final=self.finish_reason is not None), tokens
