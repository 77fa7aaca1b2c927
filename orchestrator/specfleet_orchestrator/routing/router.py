"""The workers that are alive, and which of them could serve a request."""

import asyncio
from collections.abc import Container

import structlog

from specfleet_common.model.card import ModelIdentity
from specfleet_common.protocol.member import Fingerprint, Member, RoleName
from specfleet_orchestrator.routing.worker import RemoteWorker

log = structlog.get_logger()


class Router:
    """The live workers that fit the served model."""

    def __init__(self, model: ModelIdentity) -> None:
        self._model = model
        self._workers: dict[str, RemoteWorker] = {}
        self.lost_targets: list[Member] = []  # which may have been only cut off
        self._unfit: set[str] = set()
        self._updated = asyncio.Event()

    def update(self, members: list[Member], lost: Container[str] = ()) -> None:
        """Takes the fleet's records. Members that have `lost` their lifelines get no jobs."""
        workers = [member for member in members if member.role != "orchestrator"]
        is_sole_orchestrator = len(members) - len(workers) <= 1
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
        self.lost_targets = [m for m in fit.values() if m.name in lost and m.role == "target"]
        fit = {name: member for name, member in fit.items() if name not in lost}
        for name in self._workers.keys() - fit.keys():
            self._workers.pop(name).alive = False
            log.info("worker left", worker=name)
        for name, member in fit.items():
            if name not in self._workers:
                self._workers[name] = RemoteWorker(member)
                log.info("worker joined", worker=name)
                if member.role == "target" and member.model.name != self._model.name:
                    log.warning(
                        "a target's model has another name; its weights are the ones served",
                        its_model=member.model.name,
                        served_model=self._model.name,
                    )
            worker = self._workers[name]
            worker.member = member
            worker.prefixes.num_tokens = member.prefix_tokens
            worker.others = (
                0 if is_sole_orchestrator else max(0, member.load - len(worker.requests))
            )
        self._updated.set()
        self._updated = asyncio.Event()

    def longest_target(self) -> Member | None:
        targets = (w.member for w in self._workers.values() if w.member.role == "target")
        return max([*targets, *self.lost_targets], key=lambda m: m.max_context, default=None)

    def able(
        self, role: RoleName, context: int, fingerprint: str | None = None
    ) -> list[RemoteWorker]:
        """Gives the workers of a role that hold `context` tokens, and fit this fingerprint."""
        began = None if fingerprint is None else Fingerprint.parse(fingerprint)
        return [
            worker
            for worker in self._workers.values()
            if worker.member.role == role
            and worker.member.max_context >= context
            and (began is None or worker.member.whole_fingerprint.can_follow(began))
            and not worker.is_resting
        ]

    async def next_update(self) -> None:
        await self._updated.wait()
