"""Follows one request, for its spans, the metrics and the live view."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from opentelemetry.trace import Span, StatusCode

from specfleet_common.drafting.sources import Source
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol.events import ErrorEvent, LastEvent
from specfleet_common.protocol.request import Request
from specfleet_common.telemetry.live import LiveRequest
from specfleet_orchestrator.state import RequestState
from specfleet_orchestrator.telemetry.metrics import Metrics
from specfleet_orchestrator.telemetry.profiler import RequestProfiler
from specfleet_orchestrator.telemetry.spans import RequestSpans

# As a `Profile` names all but the first of `_by_source`.
_SOURCES = ("forced", "target", *get_args(Source))
_REFUSALS = ("invalid_request", "too_large", "model_not_found")


class RequestTrace:
    """What a request reports its steps to. It feeds the spans, the metrics and the live view."""

    def __init__(
        self,
        live: LiveRequest,
        request: Request | None,
        spans: RequestSpans,
        metrics: Metrics,
        profiler: RequestProfiler,
    ) -> None:
        self.live = live
        self.profiler = profiler
        self.span = spans.root
        self.trace_id = spans.trace_id
        self.traceparent = spans.traceparent
        self._request = request
        self._spans = spans
        self._metrics = metrics
        self._state: RequestState | None = None
        self._counted: tuple[int, ...] = ()  # as `_by_source` gives them
        self._sent_at = 0.0  # of the latest tokens
        self._commit_span: Span | None = None
        self._active_ns = 0

    def started(self, state: RequestState) -> None:
        """Notes that the wait is over. Tokens that `state` holds by now are an earlier owner's."""
        self._state = state
        self.profiler.enter("other_s")
        self._counted = _by_source(state)
        self.live.is_running = True
        self.live.prompt_tokens = state.num_prompt_tokens
        self.live.tokens = state.num_output_tokens
        if state.num_output_tokens:
            self._sent_at = time.time()
        else:
            self._metrics.queue_wait.observe(time.time() - self.live.sent_at)
            if self._spans.is_recording:
                self._spans.waited(time.time_ns())

    @contextmanager
    def step(self, name: str, round_number: int = 0) -> Iterator[tuple[Span, str]]:
        """Times a step. Yields its span, which may not be recording, and its job's traceparent."""
        span, traceparent = self._spans.begin_step(name, round_number)
        if name == "commit":
            self._commit_span = span
        started_ns = time.time_ns()
        try:
            with self.profiler.step(name):
                yield span, traceparent
        except Exception as error:
            span.set_status(StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            ended_ns = self._active_ns = time.time_ns()
            if histogram := self._metrics.steps.get(name):
                histogram.observe((ended_ns - started_ns) / 1e9)
            if span.is_recording():
                span.end(ended_ns)
            elif self._spans.is_recording:
                self._spans.sum_step(name, round_number, started_ns, ended_ns)

    def prefilled(self) -> None:
        """Notes that the target has read the prompt."""
        assert self._state
        num_tokens, num_cached = self._state.num_prompt_tokens, self._state.stats.cached_tokens
        self.profiler.add({"prompt_tokens": num_tokens, "cached_tokens": num_cached})

    def committed(self, tree: TokenTree, path: list[int]) -> None:
        """Counts a round's accepted path. Call it within the `commit` step."""
        num_offered, num_accepted = self._metrics.count_round(tree, path)
        self.live.rounds += 1
        self.live.offered += num_offered
        self.live.accepted += num_accepted
        if self._spans.is_recording:
            counts = {
                "specfleet.nodes": len(tree),
                "specfleet.accepted": num_accepted,
                "specfleet.forced": len(path) - num_accepted,
            }
            sources = Counter(tree.sources[node] for node in path if not tree.forced[node])
            counts |= {f"specfleet.accepted_by.{name}": n for name, n in sources.items()}
            if self._commit_span and self._commit_span.is_recording():
                self._commit_span.set_attributes(counts)
            else:
                self._spans.sum_counts(counts)

    def sent(self) -> None:
        """Notes that new tokens are in the result stream."""
        if not self._state or not (num_new := self._state.num_output_tokens - self.live.tokens):
            return
        self._active_ns = time.time_ns()
        metrics = self._metrics
        now = self._active_ns / 1e9
        counts = _by_source(self._state)
        gains = [count - before for count, before in zip(counts, self._counted, strict=True)]
        for counter, gain in zip((*metrics.tokens, *metrics.accepted_by), gains, strict=True):
            if gain > 0:
                counter.inc(gain)
        self.profiler.sent(dict(zip(_SOURCES, gains[1:], strict=True)))
        if self._sent_at:
            for _ in range(num_new):
                metrics.between_tokens.observe((now - self._sent_at) / num_new)
        else:
            metrics.first_token.observe(now - self.live.sent_at)
            self.span.add_event("first token", timestamp=self._active_ns)
        self._counted = counts
        self._sent_at = now
        self.live.tokens = self._state.num_output_tokens

    def ended(self, last: LastEvent) -> None:
        """Notes that we wrote the last event. If not, the request's span is its next owner's."""
        self.sent()
        metrics = self._metrics
        metrics.requests.labels(outcome_of(last)).inc()
        metrics.duration.observe(time.time() - self.live.sent_at)
        if state := self._state:
            num_cached = min(state.stats.cached_tokens, state.num_prompt_tokens)
            metrics.cached.inc(num_cached)
            metrics.computed.inc(state.num_prompt_tokens - num_cached)
        elif outcome_of(last) in _REFUSALS:
            self.profiler.add({"refusals": 1})
        if self._spans.is_recording:
            if not state:  # refused, cancelled or timed out while it waited
                self._spans.waited(time.time_ns())
            # The caller has read the last event by now. A span that outlasts its parent's looks
            # like clock skew to Jaeger, so this one ends with the work before that event.
            ended_ns = self._active_ns if self.live.rounds else time.time_ns()
            self.profiler.flush()
            self._spans.describe(self.profiler.profile, self.profiler.setup)
            self._spans.end(self._request, state, last, ended_ns)


def outcome_of(last: LastEvent) -> str:
    return last.code if isinstance(last, ErrorEvent) else last.finish_reason


def _by_source(state: RequestState) -> tuple[int, ...]:
    """Counts the drafted, forced and bonus tokens, and then the drafted ones of each source."""
    drafted, forced = state.stats.accepted_tokens, state.stats.forced_tokens
    accepted_by = (state.stats.accepted_by[source] for source in get_args(Source))
    return drafted, forced, state.num_output_tokens - drafted - forced, *accepted_by
