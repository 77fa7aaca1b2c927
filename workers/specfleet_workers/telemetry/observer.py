"""What a worker shows of itself: metrics, health and spans."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from opentelemetry.trace import NoOpTracer, Tracer
from prometheus_client import Counter, Gauge, Histogram

from specfleet_common.protocol.member import Member
from specfleet_common.protocol.messages import Header, Reply
from specfleet_common.settings import Settings
from specfleet_common.telemetry.monitoring import SECONDS, Monitor, membership
from specfleet_workers.telemetry.spans import JobSpans, Part

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class WorkerObserver:
    def __init__(
        self, role: str, name: str, settings: Settings, describe: Callable[[], Member]
    ) -> None:
        self.monitor = Monitor(settings, role)
        self._role, self._name = role, name
        self._spans = JobSpans(NoOpTracer(), role, name)
        registry = self.monitor.registry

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
        self._jobs = Counter(
            "specfleet_jobs", "Jobs answered.", ["role", "outcome"], registry=registry
        )
        self._jobs_by_reply: dict[type[Reply], Counter] = {}

    @contextmanager
    def running(self, tracer: Tracer) -> Iterator[None]:
        self._spans = JobSpans(tracer, self._role, self._name)
        with self.monitor.serving(membership(self._name)):
            yield

    def received(self, message: Header) -> None:
        self._spans.received(message)

    def passed(self, parts: Sequence[Part], started_ns: int, ended_ns: int) -> None:
        """The times are those of `time.time_ns`."""
        self._pass_s.observe((ended_ns - started_ns) / 1e9)
        self._batch_size.observe(len(parts))
        self._rows.observe(sum(num_rows for _, num_rows, _ in parts))
        self._spans.passed(parts, started_ns, ended_ns)

    def replied(self, reply: Reply) -> None:
        if (kind := type(reply)) not in self._jobs_by_reply:
            self._jobs_by_reply[kind] = self._jobs.labels(self._role, kind.__name__.lower())
        self._jobs_by_reply[kind].inc()
        self._spans.replied(reply)
