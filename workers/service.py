"""A worker's process: load the model, join the fleet, then read, run a pass and reply."""

import time
from collections import defaultdict
from typing import Literal

import structlog
from opentelemetry.trace import Tracer

from common import inbox
from common.grammar.compiler import GrammarCompiler
from common.messages import Reply
from common.model_card import ModelCard, load_card
from common.registry import HEARTBEAT_S, Member, Registry, check_drafter, check_fit, new_name
from common.settings import Settings, WorkerSettings
from common.streams import connect, persist
from workers.draft import Drafter
from workers.engine.engine import Engine
from workers.engine.loading import load_engine
from workers.engine.pages import PAGE_SIZE
from workers.heartbeat import heartbeat
from workers.scheduler import Scheduler
from workers.spans import JobSpans
from workers.target import Target

WorkerRole = Literal["draft", "target"]

log = structlog.get_logger()


def load_worker(role: WorkerRole, settings: Settings, members: list[Member]) -> "Worker":
    """Refuses a model that does not fit the fleet before it loads any weights."""
    own: WorkerSettings = getattr(settings, role)
    card = load_card(own)
    check_fit(Member(name="", role=role, model=card.identity), members)
    alone = all(member.role == "draft" for member in members)
    if role == "draft" and alone and "model_name" in settings.target.model_fields_set:
        check_drafter(card.identity, load_card(settings.target).identity)
    return Worker(role, settings, card, load_engine(card, own, drafter=role == "draft"))


class Worker:
    def __init__(
        self, role: WorkerRole, settings: Settings, card: ModelCard, engine: Engine
    ) -> None:
        self.name = new_name(role)
        self._role, self._settings, self._card, self._engine = role, settings, card, engine
        self._scheduler = Scheduler(
            self.name,
            engine,
            Drafter(self.name, engine) if role == "draft" else Target(self.name, engine),
            GrammarCompiler(card.tokenizer, card.vocab_size, card.eos_tokens).start,
            getattr(settings, role).prefill_chunk,
        )

    def describe(self) -> Member:
        engine = self._engine
        return Member(
            name=self.name,
            role=self._role,
            model=self._card.identity,
            load=len(self._scheduler),
            fingerprint=engine.fingerprint,
            device=str(engine.device),
            kernel=engine.kernel,
            max_context=engine.max_context,
            kv_tokens=engine.cache.capacity,
            free_kv_tokens=engine.cache.pages.num_free * PAGE_SIZE,
            tree_rows=self._settings.target.tree_rows or 8,
        )

    async def serve(self, tracer: Tracer) -> None:
        """Passes block the event loop. It has nothing else to do, and a thread would cost time."""
        spans = JobSpans(tracer, self._role, self.name)
        async with connect(self._settings) as streams:
            registry, mail = Registry(streams), inbox.Inbox(streams, self.name)
            check_fit(me := self.describe(), await persist(registry.members))
            log.info("ready", name=me.name, kernel=me.kernel, max_context=me.max_context)
            with heartbeat(self._settings, self.describe):
                busy, checked_at = False, time.monotonic()
                while True:
                    for message in await mail.receive(block=not busy):
                        spans.received(message)
                        self._scheduler.receive(message)
                    busy = self._scheduler.step()
                    by_owner: defaultdict[str, list[Reply]] = defaultdict(list)
                    for reply in self._scheduler.take_replies():
                        spans.replied(reply)
                        by_owner[reply.owner].append(reply)
                    for owner, replies in by_owner.items():
                        await inbox.send(streams, owner, replies)
                    if self._role == "draft" and time.monotonic() - checked_at > HEARTBEAT_S:
                        # A drafter may have started before anyone who knows the target.
                        check_fit(me, await persist(registry.members))
                        checked_at = time.monotonic()
