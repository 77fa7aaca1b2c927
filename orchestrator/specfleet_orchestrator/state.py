"""A running request, and the one path by which tokens join its output."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

from specfleet_common.grammar.state import GrammarState
from specfleet_common.model.reasoning import Reasoning
from specfleet_common.protocol.request import Request
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Logprobs
from specfleet_orchestrator.output.text import OutputText
from specfleet_orchestrator.output.tool_calls import ToolCallDelta, ToolCallParser

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
Source = Literal["drafted", "forced", "bonus"]

# A character has at most four bytes, so at most three can be left open.
_OPEN_CHARACTER_TOKENS = 3


@dataclass
class Stats:
    """The counters that `done` reports."""

    target_passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    forced_tokens: int = 0
    opening_tokens: int = 0  # of those, the ones that came before the first pass
    jumps: int = 0
    rolled_back_tokens: int = 0
    grafting_rounds: int = 0
    cached_tokens: int = 0  # of the prompt, that the target found in its prefix cache
    # The rounds after the first, which is the prefill, and where their time went.
    timed_rounds: int = 0
    draft_ms: float = 0.0  # waiting for trees
    verify_ms: float = 0.0  # waiting for verdicts
    pass_ms: float = 0.0  # the part of that in the target's passes
    skips: dict[str, int] = field(default_factory=dict)

    def skip(self, reasons: Mapping[Any, int]) -> None:
        for reason, count in reasons.items():
            self.skips[reason] = self.skips.get(reason, 0) + count


@dataclass(frozen=True)
class OutputDelta:
    """A part of the output, or all of it."""

    text: str
    reasoning: str
    tokens: list[int]
    logprobs: list[Logprobs] | None
    tool_calls: Sequence[ToolCallDelta] = ()

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.tokens or self.tool_calls)


class RequestState:
    """A running request: its tokens, text, grammar and counters."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        setup: RequestSetup,
        *,
        max_tokens: int,
        stop_tokens: frozenset[int],
        detokenize: Callable[[int], bytes],
        grammar: GrammarState | None = None,
        reasoning: Reasoning | None = None,
        calls: ToolCallParser | None = None,
    ) -> None:
        self.request = request
        self.setup = setup
        self.max_tokens = max_tokens
        self.sampling = setup.sampling
        self.num_prompt_tokens = len(prompt)
        self.tokens = list(prompt)  # the prompt, then the output
        self.grammar = grammar
        self.finish_reason: FinishReason | None = None
        self.stats = Stats()
        self._stop_tokens = stop_tokens
        self._detokenize = detokenize
        self._reasoning = reasoning
        # A grammar starts on a fresh character, whatever the prompt left open.
        prompt_end = b"" if grammar else b"".join(map(detokenize, prompt[-_OPEN_CHARACTER_TOKENS:]))
        self._text = OutputText(request.stop, prompt_end)
        self._reasoning_text = OutputText(())
        self._calls = calls
        self._logprobs: list[Logprobs] = []
        self._last_source: Source | None = None
        self._num_taken = 0

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_remaining(self) -> int:
        return self.max_tokens - self.num_output_tokens

    @property
    def max_depth(self) -> int:
        """The deepest that a tree may be. The bonus takes the last place."""
        return self.num_remaining - 1

    def commit(
        self, tokens: Iterable[int], source: Source, logprobs: Sequence[Logprobs] = ()
    ) -> None:
        """Adds tokens to the output one at a time, so that what follows a stop leaves no trace."""
        for token, measured in zip_longest(tokens, logprobs):
            if self.finish_reason:
                return
            self.tokens.append(token)
            self._count(source)
            if (count := self.sampling.top_logprobs) is not None:
                is_forced = source == "forced"
                self._logprobs.append(
                    Logprobs(0.0, [(token, 0.0)][:count]) if is_forced else measured
                )
            if token in self._stop_tokens or self._add_text(token):
                has_called = self._calls and self._calls.is_complete
                self.finish_reason = "tool_calls" if has_called else "stop"
            elif not self.num_remaining:
                self.finish_reason = "length"
            elif self.grammar:
                self.grammar = self.grammar.after(token)

    def take(self) -> OutputDelta:
        """Gives what has not been sent, and counts it as sent."""
        final = self.finish_reason is not None
        start, self._num_taken = self._num_taken, self.num_output_tokens
        if final and self._calls and not self._text.has_stopped:
            self._text.add(self._calls.release(), may_stop=False)
        text, reasoning = self._text.take(final=final), self._reasoning_text.take(final=final)
        return self._piece(text, reasoning, self._calls.take() if self._calls else (), start)

    def sent(self) -> OutputDelta:
        calls = self._calls.sent if self._calls else ()
        return self._piece(self._text.sent, self._reasoning_text.sent, calls, 0)

    def _piece(
        self, text: str, reasoning: str, calls: Sequence[ToolCallDelta], start: int
    ) -> OutputDelta:
        logprobs = None if self.sampling.top_logprobs is None else self._logprobs[start:]
        tokens = self.tokens[self.num_prompt_tokens + start :]
        return OutputDelta(text, reasoning, tokens, logprobs, calls)

    def _count(self, source: Source) -> None:
        self.stats.accepted_tokens += source == "drafted"
        self.stats.forced_tokens += source == "forced"
        self.stats.opening_tokens += source == "forced" and not self.stats.target_passes
        self.stats.jumps += source == "forced" and self._last_source != "forced"
        self._last_source = source

    def _add_text(self, token: int) -> bool:
        """Adds a token's text. Returns whether it ends a stop string. Only text is searched."""
        if block := self._reasoning:
            self._reasoning = block.after(token)
            if block.holds(token):
                if token not in (block.start, block.end):
                    self._reasoning_text.add(self._detokenize(token))
                return False
        may_stop = self.num_output_tokens > self.request.min_tokens
        data = self._detokenize(token)
        return self._text.add(
            self._calls.add(token, data) if self._calls else data, may_stop=may_stop
        )
