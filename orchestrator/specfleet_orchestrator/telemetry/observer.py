"""What an orchestrator shows of itself: metrics, health, spans and the live view."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import get_args

import structlog
from opentelemetry.trace import Tracer
from redis.exceptions import RedisError, ResponseError

from specfleet_common.model.gguf.listing import names_quantised
from specfleet_common.model.gguf.names import is_gguf
from specfleet_common.protocol.entry import Submission
from specfleet_common.protocol.keys import GROUP, Lane
from specfleet_common.protocol.member import RoleName
from specfleet_common.protocol.request import Request
from specfleet_common.redis.registry import Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams, entry_time
from specfleet_common.settings import Settings, TargetSettings
from specfleet_common.telemetry import live
from specfleet_common.telemetry.live import LiveRequest, LiveView
from specfleet_common.telemetry.monitoring import Monitor, membership
from specfleet_common.telemetry.profile import Setup
from specfleet_orchestrator.queue.leases import Lease
from specfleet_orchestrator.telemetry.metrics import Metrics
from specfleet_orchestrator.telemetry.profiler import RecentProfile, RequestProfiler
from specfleet_orchestrator.telemetry.request_trace import RequestTrace
from specfleet_orchestrator.telemetry.spans import RequestSpans

_TICK_S = 1.0
_RATE_TICKS = 10
_MAX_LISTED = 100


class OrchestratorObserver:
    """Keeps the metrics and the live view current, and gives each request its trace."""

    def __init__(
        self, name: str, model: str, settings: Settings, streams: Streams, tracer: Tracer
    ) -> None:
        self.monitor = Monitor(settings, "orchestrator")
        self._name = name
        self._model = model
        self._settings = settings
        self._streams = streams
        self._tracer = tracer
        self._metrics = Metrics(self.monitor.registry)
        self._metrics.running.set_function(lambda: sum(self._count_running().values()))
        self._traces: set[RequestTrace] = set()
        self._history: deque[tuple[float, list[float]]] = deque(maxlen=_RATE_TICKS)
        setup = Setup(settings.orchestrator.max_running, is_quantised(settings.target))
        self._recent = RecentProfile(setup, _RATE_TICKS)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with self.monitor.serving(membership(self._name)):
            ticks = asyncio.create_task(self._tick_forever())
            try:
                yield
            finally:
                ticks.cancel()
                await asyncio.wait([ticks])
                with suppress(RedisError, TimeoutError):
                    async with asyncio.timeout(_TICK_S):
                        await live.withdraw(self._streams, self._name)

    @contextmanager
    def request(
        self, lease: Lease, request_id: str, submission: Submission
    ) -> Iterator[RequestTrace]:
        """Follows a request while this owner has it. Log lines get its id and its trace's."""
        # Redis's clock may be ahead of ours, and a client may have chosen the entry id.
        sent_ns = min(entry_time(lease.key.id) * 10**6, time.time_ns())
        valid = submission.request if isinstance(submission.request, Request) else None
        identity = f"{self._settings.namespace} {lease.key} {submission.digest}"
        caller = valid.traceparent if valid else None
        spans = RequestSpans(self._tracer, self._settings, identity, caller, sent_ns)
        shown = LiveRequest(request_id, spans.trace_id, lease.key.lane, sent_ns / 1e9)
        if spans.is_recording:
            spans.root.set_attributes(
                {
                    "specfleet.request": request_id,
                    "specfleet.lane": shown.lane.value,
                    "specfleet.orchestrator": self._name,
                    "gen_ai.provider.name": "specfleet",
                    "gen_ai.request.model": self._model,
                    "gen_ai.response.model": self._model,
                    "gen_ai.response.id": request_id,
                }
            )
        profiler = RequestProfiler(self._recent)
        waited_s = max(0.0, time.time() - shown.sent_at)
        if not lease.is_takeover:  # bulk entries stay in the stream until a slot is near
            profiler.add({"slot_s" if shown.lane is Lane.BULK else "intake_s": waited_s})
        else:
            profiler.profile.takeover_s = waited_s  # its earlier owner has shown that time
            self._metrics.takeovers.inc()
            spans.root.add_event("takeover", {"specfleet.orchestrator": self._name})
        self._traces.add(trace := RequestTrace(shown, valid, spans, self._metrics, profiler))
        try:
            with structlog.contextvars.bound_contextvars(id=request_id, trace=spans.trace_id):
                yield trace
        finally:
            self._traces.remove(trace)
            profiler.flush()
            spans.end_stretch()

    def _count_running(self) -> Counter[str]:
        # A copy, because a scrape counts from another thread.
        return Counter(trace.live.lane for trace in self._traces.copy() if trace.live.is_running)

    async def _tick_forever(self) -> None:
        while True:
            with suppress(RedisError):  # the loops that serve requests meet it too, and report it
                await with_retries(self._tick)
            await asyncio.sleep(_TICK_S)

    async def _tick(self) -> None:
        ttl_s = max(self._settings.member_ttl_s, 3 * _TICK_S)
        await live.publish(self._streams, self._view(), ttl_s)
        if self.monitor.url:
            await self._measure_fleet()

    def _view(self) -> LiveView:
        now, totals = time.monotonic(), self._metrics.totals()
        self._history.append((now, totals))
        then, before = self._history[0]
        tokens, rounds, *by_depth = (a - b for a, b in zip(totals, before, strict=True))
        for trace in self._traces:
            trace.profiler.flush()
        profile = self._recent.tick()
        requests = [trace.live for trace in self._traces]
        requests.sort(key=lambda request: (not request.is_running, request.sent_at))
        return LiveView(
            self._name,
            self._count_running(),
            requests[:_MAX_LISTED],
            tokens / (now - then or 1),
            rounds / (now - then or 1),
            offered=[round(count) for count in by_depth[0::2]],
            accepted=[round(count) for count in by_depth[1::2]],
            profile=profile,
            setup=self._recent.setup,
            idle_s=time.time() - self._recent.busy_at if self._recent.is_idle else 0.0,
        )

    async def _measure_fleet(self) -> None:
        streams, metrics = self._streams, self._metrics
        members = await Registry(streams).members()
        for role in get_args(RoleName):
            metrics.members.labels(role).set(sum(member.role == role for member in members))
        views = await live.read_views(streams, members)
        for lane in Lane:
            key = streams.keys.lane(lane)
            backlog = await streams.redis.xlen(key)
            num_running = sum(view.running.get(lane, 0) for view in views)
            waiting = (trace.live for trace in self._traces if not trace.live.is_running)
            times = [request.sent_at for request in waiting if request.lane == lane]
            if backlog and (unread := await self._first_unread(key)):
                times.append(entry_time(unread) / 1000)
            metrics.backlog.labels(lane).set(backlog)
            metrics.queue_depth.labels(lane).set(max(0, backlog - num_running))
            metrics.queue_age.labels(lane).set(max(0, time.time() - min(times)) if times else 0)

    async def _first_unread(self, key: str) -> str | None:
        last = b"0-0"
        with suppress(ResponseError):  # the stream is gone
            for group in await self._streams.redis.xinfo_groups(key):
                if group["name"] == GROUP.encode():
                    last = group["last-delivered-id"]
        return await self._streams.first_id(key, f"({last.decode()}")


def is_quantised(target: TargetSettings) -> bool:
    """Tells what the settings show. A checkpoint's own quantisation is in a target's record."""
    name = target.model_name
    return bool(target.quantize) or (is_gguf(name) and names_quantised(name))
