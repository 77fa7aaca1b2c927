"""A worker's Prometheus metrics."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from specfleet_common.protocol.member import Member
from specfleet_common.protocol.messages import Reply
from specfleet_common.telemetry.monitoring import SECONDS
from specfleet_workers.scheduler.records import Pass

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class WorkerMetrics:
    """Counts of a worker's passes and replies. The gauges call `describe` at each scrape."""

    def __init__(
        self, role: str, registry: CollectorRegistry, describe: Callable[[], Member]
    ) -> None:
        def histogram(name: str, text: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(name, text, ["role"], registry=registry, buckets=buckets).labels(role)

        def gauge(name: str, text: str, read: Callable[[Member], int]) -> None:
            metric = Gauge(name, text, ["role"], registry=registry)
            metric.labels(role).set_function(lambda: read(describe()))

        self._pass_s = histogram("specfleet_pass_seconds", "Time of a pass.", SECONDS)
        self._batch_size = histogram("specfleet_batch_size", "Requests in a pass.", _SIZES)
        self._rows = histogram("specfleet_batch_rows", "Tokens and nodes in a pass.", _SIZES)
        gauge("specfleet_worker_requests", "Requests that the worker holds.", lambda me: me.load)
        gauge("specfleet_kv_capacity_tokens", "Size of the KV cache.", lambda me: me.kv_tokens)
        gauge(
            "specfleet_kv_used_tokens",
            "KV that requests hold.",
            lambda me: me.kv_tokens - me.free_kv_tokens,
        )
        jobs = Counter("specfleet_jobs", "Jobs answered.", ["role", "outcome"], registry=registry)
        self._jobs_by_outcome = cache(partial(jobs.labels, role))

    def passed(self, done: Pass) -> None:
        self._pass_s.observe((done.ended_ns - done.started_ns) / 1e9)
        self._batch_size.observe(len(done.parts))
        self._rows.observe(done.num_rows)

    def replied(self, reply: Reply) -> None:
        self._jobs_by_outcome(type(reply).__name__.lower()).inc()
