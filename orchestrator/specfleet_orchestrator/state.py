"""A running request, and the one path by which tokens join its output."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal, get_args

from specfleet_common.drafting.prediction import Prediction
from specfleet_common.drafting.sources import Source
from specfleet_common.grammar.state import GrammarState
from specfleet_common.protocol.request import Request
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Logprobs, PromptScore
from specfleet_orchestrator.output.origins import OriginLog, TokenOrigin
from specfleet_orchestrator.output.reasoning import Splitter
from specfleet_orchestrator.output.text import OutputText
from specfleet_orchestrator.output.tool_calls import ToolCallDelta, ToolCallParser

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]
Origin = Source | Literal["forced", "bonus"]  # of an output token

# A character has at most four bytes, so at most three can be left open.
_OPEN_CHARACTER_TOKENS = 3


@dataclass
class Stats:
    """The counters that `done` reports."""

    target_passes: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(Source), 0))
    forced_tokens: int = 0
    opening_tokens: int = 0  # of those, the ones that came before the first pass
    reasoning_tokens: int = 0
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
    scored: Sequence[tuple[int, PromptScore | None]] = ()  # tokens of the prompt
    origins: list[TokenOrigin] | None = None

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.tokens or self.tool_calls or self.scored)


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
        name_token: Callable[[int], bytes],
        reasoning: Splitter,
        grammar: GrammarState | None = None,
        calls: ToolCallParser | None = None,
        prediction: Prediction | None = None,
    ) -> None:
        self.request = request
        self.setup = setup
        self.max_tokens = max_tokens
        self.sampling = setup.sampling
        self.num_prompt_tokens = len(prompt)
        self.tokens = list(prompt)  # the prompt, then the output
        self.grammar = grammar
        self.prediction = prediction
        self.finish_reason: FinishReason | None = None
        self.stats = Stats()
        self.prompt_logprobs = None if request.tokenize_only else request.prompt_logprobs
        self.num_scored = 0  # tokens of the prompt
        self._stop_tokens = stop_tokens
        self._detokenize = detokenize
        self._name_token = name_token
        self._reasoning = reasoning
        # A grammar starts on a fresh character, whatever the prompt left open.
        prompt_end = b"" if grammar else b"".join(map(detokenize, prompt[-_OPEN_CHARACTER_TOKENS:]))
        self._text = OutputText(request.stop, prompt_end)
        self._reasoning_text = OutputText(())
        self._origins = OriginLog(prompt_end) if request.return_origins else None
        self._calls = calls
        self._logprobs: list[Logprobs] = []  # of the tokens that are not yet taken
        self._scored: list[tuple[int, PromptScore | None]] = []  # likewise
        self._last_source: Origin | None = None
        self._num_taken = 0

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_remaining(self) -> int:
        return self.max_tokens - self.num_output_tokens

    @property
    def num_unscored(self) -> int:
        """The prompt's tokens whose scores have to be sent before any output."""
        return 0 if self.prompt_logprobs is None else self.num_prompt_tokens - self.num_scored

    @property
    def num_logprobs(self) -> int:
        """How many its events hold, with the alternatives."""
        top = self.sampling.top_logprobs
        of_output = 0 if top is None else self.num_output_tokens * (1 + top)
        return of_output + self.num_scored * (1 + (self.prompt_logprobs or 0))

    @property
    def stop_string(self) -> str:
        return self._text.stop_string

    @property
    def max_depth(self) -> int:
        """The deepest that a tree may be. The bonus takes the last place."""
        return self.num_remaining - 1

    def commit_scores(self, scores: Sequence[PromptScore | None]) -> None:
        """Adds the scores of the prompt's next tokens. With no output to come, the last ends it."""
        start, self.num_scored = self.num_scored, self.num_scored + len(scores)
        self._scored += zip(self.tokens[start : self.num_scored], scores, strict=True)
        if not (self.num_unscored or self.max_tokens):
            self.finish_reason = "length"

    def commit(
        self, tokens: Iterable[int], source: Origin, logprobs: Sequence[Logprobs] = ()
    ) -> None:
        """Adds tokens to the output one at a time, so that what follows a stop leaves no trace."""
        for token, measured in zip_longest(tokens, logprobs):
            if self.finish_reason:
                return
            self.tokens.append(token)
            self._count(source)
            if self._origins:
                self._origins.add(source, self.stats.target_passes)
            if self.prediction:
                self.prediction.follow(self.tokens)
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
        logprobs, self._logprobs = self._logprobs, []
        scored, self._scored = self._scored, []
        return OutputDelta(
            text,
            reasoning,
            self.tokens[self.num_prompt_tokens + start :],
            None if self.sampling.top_logprobs is None else logprobs,
            self._calls.take() if self._calls else (),
            scored,
            self._origins.take() if self._origins else None,
        )

    def sent(self) -> OutputDelta:
        """Gives the whole output, but for log-probabilities and origins, which only events keep."""
        tokens = self.tokens[self.num_prompt_tokens :]
        calls = self._calls.sent if self._calls else ()
        return OutputDelta(self._text.sent, self._reasoning_text.sent, tokens, None, calls)

    def _count(self, source: Origin) -> None:
        if source not in ("forced", "bonus"):
            self.stats.accepted_tokens += 1
            self.stats.accepted_by[source] += 1
        self.stats.forced_tokens += source == "forced"
        self.stats.opening_tokens += source == "forced" and not self.stats.target_passes
        self.stats.jumps += source == "forced" and self._last_source != "forced"
        self._last_source = source

    def _add_text(self, token: int) -> bool:
        """Adds a token's text. Returns whether it ends a stop string. Only text is searched."""
        thought, data = self._reasoning.add(token, self._detokenize(token))
        self.stats.reasoning_tokens = self._reasoning.num_tokens
        if self._origins:
            self._origins.measure(thought, data or b"")
        if thought:
            self._reasoning_text.add(thought)
        if data is None:
            return False
        may_stop = self.num_output_tokens > self.request.min_tokens
        if not (data or self._calls) and (name := self._name_token(token)):
            return self._text.add_special(name.decode(), may_stop=may_stop)
        return self._text.add(
            self._calls.add(token, data) if self._calls else data, may_stop=may_stop
        )
