"""A worker's process: load the model, join the fleet, then take jobs, run a pass and reply."""

import asyncio
import time
from contextlib import closing
from dataclasses import replace
from typing import Literal

import structlog
from opentelemetry.trace import Tracer

from specfleet_common.drafting.costs import UNMEASURED
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.model.card import ModelCard
from specfleet_common.model.drafters import AUTO, choose_drafter
from specfleet_common.model.store import Store
from specfleet_common.model.stored_card import is_head, open_card
from specfleet_common.model.stored_costs import StoredCosts
from specfleet_common.protocol.member import (
    NUMERICS,
    Member,
    check_fit,
    must_outlast,
    new_name,
    served_model,
)
from specfleet_common.protocol.messages import Ahead, Started
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import HEARTBEAT_S, Registry
from specfleet_common.redis.retries import with_retries
from specfleet_common.redis.streams import Streams
from specfleet_common.settings import DraftSettings, Settings, WorkerSettings
from specfleet_common.telemetry.monitoring import Monitor, membership
from specfleet_workers.cost_model import CostModel, probe_costs
from specfleet_workers.device_loop.parts import NO_PARTS, choose_parts
from specfleet_workers.draft import Drafter
from specfleet_workers.engine.cache.memory import limit_prefixes
from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.fitting import check_gguf_fits
from specfleet_workers.engine.loading import load_engine
from specfleet_workers.head_drafter import try_head
from specfleet_workers.heartbeat import heartbeat
from specfleet_workers.mail import Mail
from specfleet_workers.role import Role
from specfleet_workers.sampling.verification import warm_up
from specfleet_workers.scheduler.runner import PassRunner
from specfleet_workers.scheduler.scheduler import Scheduler
from specfleet_workers.scheduler.table import JobTable
from specfleet_workers.target import Target
from specfleet_workers.telemetry.metrics import WorkerMetrics
from specfleet_workers.telemetry.spans import JobSpans
from specfleet_workers.translation.choosing import choose_translator
from specfleet_workers.translation.drafter import TranslatingDrafter
from specfleet_workers.translation.translator import Translator

WorkerRole = Literal["draft", "target"]

# A pass is stuck after this many times `member_ttl_s`, and this many of the longest expected.
_STUCK_TTLS, _STUCK_PASSES = 3, 10
# After Redis has restarted, an owner that is alive says so within this time.
_OWNER_GRACE_S = 3.0
_STAND_BY_POLL_S = 0.2

log = structlog.get_logger()


def load_worker(
    role: WorkerRole, settings: Settings, members: list[Member], target: ModelCard | None = None
) -> "Worker":
    """Loads a role's model. Refuses one that does not fit the fleet before it loads any weights.

    A drafter may be given its `target`, if that has been read.
    """
    role_settings: WorkerSettings = getattr(settings, role)
    check_gguf_fits(role_settings)
    store = Store.of(settings)
    card = open_card(role_settings, store)
    translator = None
    if role == "draft":
        translator = choose_translator(card, settings.target, served_model(members), target, store)
    check_fit(Member(name="", role=role, model=(translator or card).identity), members)
    grammars = _start_grammars(translator.target_card if translator else card)  # sets up meanwhile
    head = _choose_head(settings, card, store) if role == "target" else None
    engine = load_engine(card, role_settings, head, store)
    costs = None
    # A GPU's probe is quick, and loads its kernels too.
    if store and engine.device.type == "cpu" and not engine.followers:
        costs = StoredCosts(store, role_settings, engine.head.name if engine.head else "")
    try:
        return Worker(role, settings, card, engine, grammars, translator, costs)
    except BaseException:
        engine.close()
        raise


def _choose_head(
    settings: Settings, target: ModelCard, store: Store | None
) -> DraftSettings | None:
    """Gives the settings of the target's head, if what drafts is one."""
    draft = settings.draft
    name = choose_drafter(draft, target, settings.target.revision)
    if draft.model_name == AUTO and name == target.identity.name:
        return draft.model_copy(update={"model_name": name, "revision": settings.target.revision})
    chosen = draft.model_copy(update={"model_name": name})
    return chosen if name and is_head(chosen, store) else None


def _start_grammars(card: ModelCard) -> GrammarPool:
    return GrammarPool(card.tokenizer_json, card.vocab_size, card.eos_tokens)


class Worker:
    """A draft or target member of the fleet.

    Making one times the engine's passes, unless their costs are stored.
    """

    def __init__(
        self,
        role: WorkerRole,
        settings: Settings,
        card: ModelCard,
        engine: Engine,
        grammars: GrammarPool | None = None,
        translator: Translator | None = None,
        stored_costs: StoredCosts | None = None,
    ) -> None:
        self.name = new_name(role)
        self._role = role
        self._settings = settings
        self._identity = (translator or card).identity
        self._placement = engine.placement
        self._gpu = engine.gpu_name
        self._grammars = grammars or _start_grammars(translator.target_card if translator else card)
        self._grammars.wait_until_ready()  # before passes are timed
        special = card.added_tokens
        parts = NO_PARTS
        if not translator:
            engine, parts = choose_parts(engine, is_drafter=role == "draft")
        self._head = try_head(engine, special, parts)
        self._engine = engine = engine if self._head else replace(engine, head=None)
        self._stored_costs = stored_costs
        if stored_costs and (points := stored_costs.read()):
            self._cost_model = CostModel(points, engine.expert_rows)
        else:
            self._cost_model = probe_costs(engine)
            self._keep_costs()
        warm_up(engine.vocab_size, engine.device)
        self._prefill_chunk: int = getattr(settings, role).prefill_chunk
        self._table = JobTable(self.name, engine.cache, self._grammars.start, time.monotonic)
        work: Role
        if role == "target":
            work = Target(self.name, engine, parts)
        elif translator:
            work = TranslatingDrafter(self.name, engine, translator)
        else:
            work = Drafter(self.name, engine, special, parts)
        runner = PassRunner(
            self._table, engine, work, self._cost_model, engine.max_rows, self._head
        )
        self._scheduler = Scheduler(self._table, runner, self._prefill_chunk, card.hidden_size)
        self._monitor = Monitor(settings, role)
        self._metrics = WorkerMetrics(role, self._monitor.registry, self.describe)
        self._turned_at = time.monotonic()  # when the serving loop last came round

    def describe(self) -> Member:
        """Gives its record for the registry. Other threads call this too."""
        engine = self._engine
        return Member(
            name=self.name,
            role=self._role,
            model=self._identity,
            load=len(self._table.requests),
            metrics_url=self._monitor.url,
            fingerprint=engine.fingerprint,
            numerics=NUMERICS,
            details=engine.details if self._role == "target" else {},
            device=str(engine.device),
            gpu=self._gpu,
            dtype=str(engine.dtype).removeprefix("torch."),
            kernel=engine.kernel,
            tuning=engine.tuning,
            max_context=engine.max_context,
            kv_tokens=engine.cache.capacity,
            free_kv_tokens=engine.cache.pages.num_free * PAGE_SIZE,
            prefix_tokens=engine.cache.pages.max_idle * PAGE_SIZE,
            scores_prompts=self._role == "target",
            placement=self._placement,
            costs=self._cost_model.costs,
            head=engine.head.name if engine.head else "",
            head_costs=self._head.cost_model.costs if self._head else UNMEASURED,
            head_block=engine.head.block if engine.head else 0,
            tree_rows=self._settings.target.tree_rows or 0,
        )

    async def serve(self, tracer: Tracer) -> None:
        with (
            closing(self._engine),
            closing(self._grammars),
            self._monitor.serving(membership(self.name)),
        ):
            async with connect(self._settings) as streams:
                await self._wait_to_join(Registry(streams))
                try:
                    await self._serve(streams, JobSpans(tracer, self._role, self.name))
                finally:
                    self._keep_costs()  # the first probe may have met a busy machine

    def _keep_costs(self) -> None:
        if self._stored_costs:
            self._stored_costs.write(self._cost_model.points)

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
        """Checks the other ranks, the memory and the fleet. Forgets dead owners' requests."""
        since: dict[str, float] = {}  # when each owner of our requests was first missed
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._engine.check_ranks()
            limit_prefixes(self._engine.cache)
            owners = self._table.owners
            members = await with_retries(registry.members)
            if self._role == "draft":
                check_fit(me, members)  # it may have started before anyone who knows the target
                self._keep_no_more_than_targets(members)
                self._cost_model.probe_again_if_unused(self._engine)
            now = time.monotonic()
            since = {owner: since.get(owner, now) for owner in owners - {m.name for m in members}}
            self._table.tidy({owner for owner in since if now - since[owner] > _OWNER_GRACE_S})

    def _keep_no_more_than_targets(self, members: list[Member]) -> None:
        """Spares a CPU the memory of prefixes that the targets have long lost.

        A drafter's cache may hold many times their tokens. A given `prefix_cache` stands.
        """
        num_tokens = sum(member.kv_tokens for member in members if member.role == "target")
        is_given = "prefix_cache" in self._settings.draft.model_fields_set
        if num_tokens and not is_given and self._engine.device.type == "cpu":
            pages = self._engine.cache.pages
            pages.max_idle = min(len(pages), num_tokens // PAGE_SIZE)

    def _is_stuck(self) -> bool:
        if self._engine.has_lost_a_rank:
            return True
        longest_s = self._cost_model.costs(self._prefill_chunk + len(self._table.requests))
        patience_s = _STUCK_TTLS * self._settings.member_ttl_s + _STUCK_PASSES * longest_s
        return time.monotonic() - self._turned_at > patience_s
