"""Reads requests' profiles from their spans."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from specfleet.trace.reading import REQUEST_ID
from specfleet_common.drafting.sources import Source
from specfleet_common.errors import FatalError, cause, field_path, quote
from specfleet_common.telemetry.profile import PROFILE_PREFIX, SETUP_PREFIX, Profile, Setup
from specfleet_common.telemetry.span_file import SpanRecord

_profile, _setup = TypeAdapter(Profile), TypeAdapter(Setup)

T = TypeVar("T")


def profile_of(spans: Iterable[SpanRecord]) -> tuple[Profile, Setup]:
    """Sums the requests that have ended, and gives the setup that the last one ran under.

    A request of an earlier release has no profile, and needs its `queue` and `prepare` spans.
    """
    requests = []
    waits: dict[tuple[str | None, str], float] = {}
    for span in spans:
        if REQUEST_ID in span.attributes:
            requests.append(span)
        elif span.name in ("queue", "prepare"):
            waits[span.parent_id, span.name] = span.duration_ms / 1000
    profiles = (
        _read(_profile, span, PROFILE_PREFIX) or _from_counters(span, waits) for span in requests
    )
    by_use = sorted(requests, key=lambda s: (f"{SETUP_PREFIX}device" in s.attributes, s.end_ns))
    setup = _read(_setup, by_use[-1], SETUP_PREFIX) if requests else None
    return Profile.total(profiles), setup or Setup()


def _read(adapter: TypeAdapter[T], request: SpanRecord, prefix: str) -> T | None:
    attributes = request.attributes.items()
    values = {key.removeprefix(prefix): v for key, v in attributes if key.startswith(prefix)}
    try:
        return adapter.validate_python(values) if values else None
    except ValidationError as error:
        detail = error.errors()[0]
        where = f"request {quote(request.attributes[REQUEST_ID])}"
        raise FatalError(f"{where}: {prefix}{field_path(detail)}: {cause(detail)}") from None


def _from_counters(request: SpanRecord, waits: Mapping[tuple[str | None, str], float]) -> Profile:
    """Makes what it can of `stats`. They do not say what a plain pass costs, so it has no gain."""

    def number(name: str, prefix: str = "specfleet.") -> float:
        value: Any = request.attributes.get(prefix + name)
        return value if isinstance(value, int | float) else 0

    queue_s = waits.get((request.span_id, "queue"), 0.0)
    prepare_s = min(queue_s, waits.get((request.span_id, "prepare"), 0.0))
    draft_s, verify_s, pass_s = (
        number(f"{part}_ms") / 1000 for part in ("draft", "verify", "pass")
    )
    by_source = {f"{name}_tokens": number(f"accepted_by.{name}") for name in get_args(Source)}
    num_accepted, num_forced = number("accepted_tokens"), number("forced_tokens")
    # With the orchestrator's work between rounds, which is not counted apart.
    rest_s = max(0.0, request.duration_ms / 1000 - queue_s - draft_s - verify_s)
    was_taken_over = any(event.name == "takeover" for event in request.events)
    return Profile(
        slot_s=queue_s - prepare_s,
        prepare_s=prepare_s,
        prompt_s=0.0 if was_taken_over else rest_s,
        takeover_s=rest_s if was_taken_over else 0.0,
        draft_s=draft_s,
        verify_s=verify_s,
        hop_s=verify_s - pass_s,
        pass_s=pass_s,
        rounds=number("timed_rounds"),
        passes=number("target_passes"),
        prompt_tokens=number("input_tokens", "gen_ai.usage."),
        cached_tokens=number("cached_tokens"),
        target_tokens=number("output_tokens", "gen_ai.usage.") - num_accepted - num_forced,
        guessed_tokens=num_accepted - sum(by_source.values()),
        forced_tokens=num_forced,
        **by_source,
    )
