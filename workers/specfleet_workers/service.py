"""A worker's process: load the model, join the fleet, then take jobs, run a pass and reply."""

import asyncio
import time
from contextlib import closing
from typing import Literal

import structlog
from opentelemetry.trace import Tracer

from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.model.card import ModelCard, load_card
from specfleet_common.protocol.member import (
    NUMERICS,
    Member,
    check_drafter,
    check_fit,
    must_outlast,
    new_name,
)
from specfleet_common.protocol.messages import Ahead, Started
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import HEARTBEAT_S, Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import Settings, WorkerSettings
from specfleet_common.telemetry.monitoring import Monitor, membership
from specfleet_workers.cost_model import probe_costs
from specfleet_workers.draft import Drafter
from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.loading import load_engine
from specfleet_workers.heartbeat import heartbeat
from specfleet_workers.mail import Mail
from specfleet_workers.sampling.verification import warm_up
from specfleet_workers.scheduler.runner import PassRunner
from specfleet_workers.scheduler.scheduler import Scheduler
from specfleet_workers.scheduler.table import JobTable
from specfleet_workers.target import Target
from specfleet_workers.telemetry.metrics import WorkerMetrics
from specfleet_workers.telemetry.spans import JobSpans

WorkerRole = Literal["draft", "target"]

# A pass is stuck after this many times `member_ttl_s`, and this many of the longest expected.
_STUCK_TTLS, _STUCK_PASSES = 3, 10
# After Redis has restarted, an owner that is alive says so within this time.
_OWNER_GRACE_S = 3.0
_STAND_BY_POLL_S = 0.2

log = structlog.get_logger()


def load_worker(role: WorkerRole, settings: Settings, members: list[Member]) -> "Worker":
    """Loads a role's model. Refuses one that does not fit the fleet before it loads any weights."""
    role_settings: WorkerSettings = getattr(settings, role)
    card = load_card(role_settings)
    check_fit(Member(name="", role=role, model=card.identity), members)
    only_drafters = all(member.role == "draft" for member in members)
    if role == "draft" and only_drafters and "model_name" in settings.target.model_fields_set:
        check_drafter(card.identity, load_card(settings.target).identity)
    engine = load_engine(card, role_settings)
    try:
        return Worker(role, settings, card, engine)
    except BaseException:
        engine.close()
        raise


class Worker:
    """A draft or target member of the fleet. Making one times the engine's passes."""

    def __init__(
        self, role: WorkerRole, settings: Settings, card: ModelCard, engine: Engine
    ) -> None:
        self.name = new_name(role)
        self._role = role
        self._settings = settings
        self._card = card
        self._engine = engine
        self._placement = engine.placement
        self._gpu = engine.gpu_name
        self._cost_model = probe_costs(engine)
        warm_up(engine.vocab_size, engine.device)
        self._prefill_chunk: int = getattr(settings, role).prefill_chunk
        compiler = GrammarCompiler(card.tokenizer, card.vocab_size, card.eos_tokens)
        self._table = JobTable(self.name, engine.cache, compiler.start, time.monotonic)
        work = Drafter(self.name, engine) if role == "draft" else Target(self.name, engine)
        runner = PassRunner(self._table, engine, work, self._cost_model, engine.max_rows)
        self._scheduler = Scheduler(self._table, runner, self._prefill_chunk)
        self._monitor = Monitor(settings, role)
        self._metrics = WorkerMetrics(role, self._monitor.registry, self.describe)
        self._turned_at = time.monotonic()  # when the serving loop last came round

    def describe(self) -> Member:
        """Gives its record for the registry. Other threads call this too."""
        engine = self._engine
        return Member(
            name=self.name,
            role=self._role,
            model=self._card.identity,
            load=len(self._table.requests),
            metrics_url=self._monitor.url,
            fingerprint=engine.fingerprint,
            numerics=NUMERICS,
            device=str(engine.device),
            gpu=self._gpu,
            dtype=str(engine.cache.shape.dtype).removeprefix("torch."),
            kernel=engine.kernel,
            tuning=engine.tuning,
            max_context=engine.max_context,
            kv_tokens=engine.cache.capacity,
            free_kv_tokens=engine.cache.pages.num_free * PAGE_SIZE,
            prefix_tokens=engine.cache.pages.max_idle * PAGE_SIZE,
            placement=self._placement,
            costs=self._cost_model.costs,
            tree_rows=self._settings.target.tree_rows or 0,
        )

    async def serve(self, tracer: Tracer) -> None:
        with closing(self._engine), self._monitor.serving(membership(self.name)):
            async with connect(self._settings) as streams:
                await self._wait_to_join(Registry(streams))
                await self._serve(streams, JobSpans(tracer, self._role, self.name))

    async def _wait_to_join(self, registry: Registry) -> None:
        """Refuses a fleet of another model, and stands by while another release's targets serve."""
        me = self.describe()
        while True:
            check_fit(me, members := await with_retries(registry.members))
            if (others := must_outlast(me, members)) and not self._monitor.is_standing_by:
                log.info("waiting for the targets of another release to leave", targets=others)
            self._monitor.is_standing_by = bool(others)
            if not others:
                return
            await asyncio.sleep(_STAND_BY_POLL_S)

    async def _serve(self, streams: Streams, spans: JobSpans) -> None:
        me = self.describe()
        tuned = {"tuned": str(me.tuning)} if str(me.tuning) else {}
        log.info("ready", name=me.name, kernel=me.kernel, max_context=me.max_context, **tuned)
        self._turned_at = time.monotonic()
        with heartbeat(self._settings, self.describe, self._is_stuck):
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._look_around_forever(me, Registry(streams)))
                    await self._work_forever(Mail(streams, self.name, tasks), spans)
            except* Exception as failures:
                raise failures.exceptions[0] from None

    async def _work_forever(self, mail: Mail, spans: JobSpans) -> None:
        """Takes jobs, runs passes and replies.

        Passes block the event loop. It has little else to do, and a thread would cost time.
        """
        is_busy = False
        while True:
            for message in await mail.take(wait=not is_busy):
                spans.received(message)
                self._scheduler.receive(message)
            self._turned_at = time.monotonic()
            is_busy = self._scheduler.step()
            if done := self._scheduler.last_pass:
                self._metrics.passed(done)
                spans.passed(done)
            for reply in (replies := self._scheduler.take_replies()):
                if not isinstance(reply, Ahead | Started):
                    self._metrics.replied(reply)
                    spans.replied(reply)
            await mail.send(replies)

    async def _look_around_forever(self, me: Member, registry: Registry) -> None:
        """Checks the other ranks and the fleet, and forgets the requests of dead owners."""
        since: dict[str, float] = {}  # when each owner of our requests was first missed
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._engine.check_ranks()
            owners = self._table.owners
            members = await with_retries(registry.members)
            if self._role == "draft":
                check_fit(me, members)  # it may have started before anyone who knows the target
                self._cost_model.probe_again_if_unused(self._engine)
            now = time.monotonic()
            since = {owner: since.get(owner, now) for owner in owners - {m.name for m in members}}
            self._table.tidy({owner for owner in since if now - since[owner] > _OWNER_GRACE_S})

    def _is_stuck(self) -> bool:
        if self._engine.has_lost_a_rank:
            return True
        longest_s = self._cost_model.costs(self._prefill_chunk + len(self._table.requests))
        patience_s = _STUCK_TTLS * self._settings.member_ttl_s + _STUCK_PASSES * longest_s
        return time.monotonic() - self._turned_at > patience_s
