"""The workers that are alive, and which of them a request should use."""

import asyncio
from dataclasses import dataclass, field

import structlog

from common.model_card import ModelIdentity
from common.registry import Member, Role
from orchestrator.lockstep import Lockstep

log = structlog.get_logger()


@dataclass
class Worker:
    member: Member
    alive: bool = True
    requests: set[str] = field(default_factory=set)  # those of this orchestrator
    others: int = 0  # those of other orchestrators, as of its last heartbeat
    lockstep: Lockstep = field(default_factory=Lockstep)

    @property
    def load(self) -> int:
        return len(self.requests) + self.others


class Router:
    def __init__(self, model: ModelIdentity) -> None:
        self._model = model
        self._workers: dict[str, Worker] = {}
        self._unfit: set[str] = set()
        self._updated = asyncio.Event()

    def update(self, members: list[Member]) -> None:
        workers = [member for member in members if member.role != "orchestrator"]
        alone = len(members) - len(workers) <= 1
        fit = {member.name: member for member in workers if member.serves(self._model)}
        for member in workers:
            if member.name not in fit and member.name not in self._unfit:
                log.warning(
                    "ignoring a worker of another model or release",
                    worker=member.name,
                    its_model=member.model.name,
                    served_model=self._model.name,
                )
        self._unfit = {member.name for member in workers} - fit.keys()
        for name in self._workers.keys() - fit.keys():
            self._workers.pop(name).alive = False
            log.info("worker left", worker=name)
        for name, member in fit.items():
            if name not in self._workers:
                self._workers[name] = Worker(member)
                log.info("worker joined", worker=name)
                if member.role == "target" and member.model.name != self._model.name:
                    log.warning(
                        "a target's model has another name; its weights are the ones served",
                        its_model=member.model.name,
                        served_model=self._model.name,
                    )
            worker = self._workers[name]
            worker.member = member
            worker.others = 0 if alone else max(0, member.load - len(worker.requests))
        self._updated.set()
        self._updated = asyncio.Event()

    def longest_target(self) -> Member | None:
        targets = (w.member for w in self._workers.values() if w.member.role == "target")
        return max(targets, key=lambda member: member.max_context, default=None)

    def choose(self, role: Role, context: int, fingerprint: str | None = None) -> Worker | None:
        """The least loaded worker that can hold `context` tokens."""
        able = (
            worker
            for worker in self._workers.values()
            if worker.member.role == role
            and worker.member.max_context >= context
            and fingerprint in (None, worker.member.fingerprint)
        )
        return min(able, key=lambda worker: worker.load, default=None)

    async def next_update(self) -> None:
        await self._updated.wait()
