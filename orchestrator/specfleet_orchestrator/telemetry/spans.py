"""One request's spans on the orchestrator.

A killed process never exports its open spans. So the request's span has ids that follow from its
entry, whichever orchestrator ends the request exports it, and all other spans that cross a process
hang directly under it.
"""

import copy
import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.util.types import AttributeValue

from specfleet_common.protocol.events import DoneEvent, ErrorEvent, LastEvent
from specfleet_common.protocol.request import Request
from specfleet_common.settings import Settings
from specfleet_common.telemetry.profile import PROFILE_PREFIX, SETUP_PREFIX, Profile, Setup
from specfleet_common.telemetry.tracing import context_of, trace_id_in, traceparent_of
from specfleet_orchestrator.state import RequestState

Attributes = Mapping[str, AttributeValue]

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_IN_SPANS = ("true", "span_only", "span_and_event")  # its values that ask for content there
# Collectors refuse a large export, and with it the other requests' spans.
_MAX_CONTENT = 16_384
# Past `trace_rounds`, a span sums up this many rounds, or a quarter of those before if it is more.
_MIN_STRETCH = 32


class _IdsOf(IdGenerator):
    """A generator of ids that follow from a request's entry, and are the same for every owner."""

    def __init__(self, identity: str) -> None:
        self._digest = hashlib.sha256(identity.encode()).digest()

    def generate_trace_id(self) -> int:
        return int.from_bytes(self._digest[:16])

    def generate_span_id(self) -> int:
        return int.from_bytes(self._digest[16:24])


class _Stretch:
    """Rounds that have no spans of their own."""

    def __init__(self, first: int, started_ns: int) -> None:
        self.first = self.last = first
        self.started_ns = self.ended_ns = started_ns
        self.sums: Counter[str] = Counter()
        self.step_ns: Counter[str] = Counter()
        self.slowest = (-1, 0, 0, "")  # its time, start, round and name


class RequestSpans:
    """A request's root span, and those of its steps."""

    def __init__(
        self, tracer: Tracer, settings: Settings, identity: str, caller: str | None, sent_ns: int
    ) -> None:
        self._tracer = tracer
        self._settings = settings
        self._sent_ns = sent_ns
        ids, fixed = _IdsOf(identity), copy.copy(tracer)
        fixed.id_generator = ids  # type: ignore[attr-defined]
        self.root = fixed.start_span(
            "request", context_of(caller), SpanKind.SERVER, start_time=sent_ns
        )
        self.is_recording = self.root.is_recording()
        self.traceparent = traceparent_of(self.root)
        self.trace_id = trace_id_in(self.traceparent) or f"{ids.generate_trace_id():032x}"
        self._unsampled = self.traceparent and self.traceparent[:-2] + "00"
        self._parent = trace.set_span_in_context(self.root)
        self._stretch: _Stretch | None = None

    def waited(self, until_ns: int) -> None:
        self._tracer.start_span("queue", self._parent, start_time=self._sent_ns).end(until_ns)

    def begin_step(self, name: str, number: int) -> tuple[Span, str]:
        """Gives a step's span, and a traceparent that tells workers whether to make theirs."""
        if not self.is_recording:
            return trace.INVALID_SPAN, self.traceparent
        if number > self._settings.trace_rounds:
            return trace.INVALID_SPAN, self._unsampled
        attributes = {"specfleet.round": number} if number else None
        return self._tracer.start_span(name, self._parent, attributes=attributes), self.traceparent

    def sum_step(self, name: str, number: int, started_ns: int, ended_ns: int) -> None:
        """Adds a step that has no span to a stretch. Stretches grow, so there are few of them."""
        stretch = self._stretch
        if not stretch or number - stretch.first >= max(_MIN_STRETCH, stretch.first // 4):
            self.end_stretch()
            stretch = self._stretch = _Stretch(number, started_ns)
        stretch.last = max(number, stretch.last)
        stretch.ended_ns = ended_ns
        stretch.step_ns[name] += ended_ns - started_ns
        stretch.slowest = max(stretch.slowest, (ended_ns - started_ns, started_ns, number, name))

    def sum_counts(self, counts: Mapping[str, int]) -> None:
        if self._stretch:
            self._stretch.sums.update(counts)

    def end_stretch(self) -> None:
        stretch, self._stretch = self._stretch, None
        if not stretch:
            return
        start = self._tracer.start_span
        span = start("rounds", self._parent, start_time=stretch.started_ns)
        span.set_attribute("specfleet.first_round", stretch.first)
        span.set_attribute("specfleet.last_round", stretch.last)
        span.set_attributes({f"specfleet.{k}_ms": ns / 1e6 for k, ns in stretch.step_ns.items()})
        span.set_attributes(stretch.sums)
        span.end(stretch.ended_ns)
        took_ns, started_ns, number, name = stretch.slowest
        slowest = start(f"slowest {name}", trace.set_span_in_context(span), start_time=started_ns)
        slowest.set_attribute("specfleet.round", number)
        slowest.end(started_ns + took_ns)

    def describe(self, profile: Profile, setup: Setup) -> None:
        """Records what `specfleet trace` explains a request from. Zeros go without saying."""
        sums = {PROFILE_PREFIX + name: round(n, 6) for name, n in vars(profile).items() if n}
        facts = {SETUP_PREFIX + name: fact for name, fact in vars(setup).items() if fact}
        self.root.set_attributes(sums | facts)

    def end(
        self, request: Request | None, state: RequestState | None, last: LastEvent, ended_ns: int
    ) -> None:
        root = self.root
        self.end_stretch()
        if request:
            root.set_attributes(_asked(request))
        if state:
            root.set_attributes(_served(state))
        if isinstance(last, ErrorEvent):
            root.set_attribute("error.type", last.code)
            root.set_status(StatusCode.ERROR, last.code)  # its message may quote the request
        else:
            root.set_attribute("gen_ai.response.finish_reasons", [last.finish_reason])
        is_asked = os.environ.get(_CONTENT_VARIABLE, "").strip().lower() in _IN_SPANS
        if request and (is_asked or self._settings.trace_content):
            root.set_attributes(_content(request, last))
        root.end(ended_ns)


def _asked(request: Request) -> Attributes:
    return {
        "gen_ai.operation.name": "chat" if request.messages else "text_completion",
        "gen_ai.output.type": "json" if request.constraint_field == "response_format" else "text",
        "specfleet.speculation": request.speculation,
        "specfleet.jump_forward": request.jump_forward,
    }


def _served(state: RequestState) -> Attributes:
    sampling = state.sampling
    stats = {k: v for k, v in vars(state.stats).items() if isinstance(v, int | float)}
    stats |= {f"accepted_by.{source}": n for source, n in state.stats.accepted_by.items()}
    return {
        "gen_ai.request.max_tokens": state.max_tokens,
        "gen_ai.request.temperature": sampling.temperature,
        "gen_ai.request.top_p": sampling.top_p,
        "gen_ai.request.top_k": sampling.top_k,
        # OTLP's integers have a sign.
        "gen_ai.request.seed": sampling.seed if sampling.seed < 2**63 else str(sampling.seed),
        "gen_ai.usage.input_tokens": state.num_prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": state.stats.cached_tokens,
        "gen_ai.usage.output_tokens": state.num_output_tokens,
        **{f"specfleet.{name}": value for name, value in stats.items()},
    }


def _content(request: Request, last: LastEvent) -> Attributes:
    """Writes the prompt and answer in the shape that the GenAI conventions give messages."""

    def message(role: str, text: str) -> dict[str, object]:
        return {"role": role, "parts": [{"type": "text", "content": text}]}

    turns = [(turn.role, str(turn.content or "")) for turn in request.messages or ()]
    turns = turns[-100:] or [("user", request.prompt or str(request.prompt_token_ids))]
    asked = [message(role, text[: _MAX_CONTENT // len(turns)]) for role, text in turns]
    text, reason = (last.text, last.finish_reason) if isinstance(last, DoneEvent) else ("", "error")
    answer = message("assistant", text[:_MAX_CONTENT]) | {"finish_reason": reason}
    return {
        "gen_ai.input.messages": json.dumps(asked),
        "gen_ai.output.messages": json.dumps([answer]),
    }
