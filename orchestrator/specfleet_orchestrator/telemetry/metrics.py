"""An orchestrator's Prometheus metrics."""

from itertools import chain
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from specfleet_common.drafting.sources import Source
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.telemetry.monitoring import SECONDS

STEPS = ("draft", "graft", "verify", "commit")
# Deeper nodes count with those at this depth.
MAX_DEPTH = 16


class Metrics:
    """The orchestrator's metrics. Labels are looked up once, as that costs more than counting."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"specfleet_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"specfleet_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            name = f"specfleet_{name}_seconds"
            return Histogram(name, text, labels, registry=registry, buckets=SECONDS)

        self.backlog = gauge("backlog", "The fleet's requests, queued or running.", "lane")
        self.queue_depth = gauge("queue_depth", "The fleet's requests that wait.", "lane")
        self.queue_age = gauge("queue_age_seconds", "How long the oldest has waited.", "lane")
        self.members = gauge("members", "The fleet's members.", "role")
        self.running = gauge("requests_running", "Requests that this orchestrator runs.")
        self.requests = counter("requests", "Requests ended.", "outcome")
        self.takeovers = counter("takeovers", "Requests taken over from another orchestrator.")
        self.queue_wait = seconds("queue_wait", "From XADD until a request starts.")
        self.first_token = seconds("time_to_first_token", "From XADD to the first token.")
        self.between_tokens = seconds("time_between_tokens", "A round's time over its tokens.")
        self.duration = seconds("request", "From XADD to the last event.")
        step = seconds("step", "Time of a round's step.", "step")
        self.steps = {name: step.labels(name) for name in STEPS}
        self.rounds = counter("rounds", "Rounds committed.")
        prompt = counter("prompt_tokens", "Prompt tokens of ended requests.", "source")
        self.cached = prompt.labels("cached")
        self.computed = prompt.labels("computed")
        tokens = counter("tokens", "Output tokens.", "source")
        self.tokens = [tokens.labels(source) for source in ("drafted", "forced", "bonus")]
        by_source = counter("accepted_tokens", "Drafted output tokens.", "source")
        self.accepted_by = [by_source.labels(source) for source in get_args(Source)]
        offered = counter("draft_offered", "Rounds that reached a guess at a depth.", "depth")
        accepted = counter("draft_accepted", "Rounds that accepted a guess at a depth.", "depth")
        self._offered = [offered.labels(depth + 1) for depth in range(MAX_DEPTH)]
        self._accepted = [accepted.labels(depth + 1) for depth in range(MAX_DEPTH)]

    def count_round(self, tree: TokenTree, path: list[int]) -> tuple[int, int]:
        """Counts a round, and returns how many guesses were offered on its path, and accepted."""
        self.rounds.inc()
        depths = [min(d, MAX_DEPTH - 1) for d, node in enumerate(path) if not tree.forced[node]]
        for depth in depths:
            self._offered[depth].inc()
            self._accepted[depth].inc()
        if has_refused := (path[-1] if path else ROOT) in tree.parents:
            self._offered[min(len(path), MAX_DEPTH - 1)].inc()
        return len(depths) + has_refused, len(depths)

    def totals(self) -> list[float]:
        """Gives tokens, rounds, and then for each depth the guesses offered and accepted."""
        by_depth = chain(*zip(self._offered, self._accepted, strict=True))
        return [sum(map(_value, self.tokens)), _value(self.rounds), *map(_value, by_depth)]


def _value(counter: Counter) -> float:
    return next(iter(counter.collect())).samples[0].value
