"""The target role: scores a whole tree in one pass and verifies it."""

from dataclasses import dataclass
from typing import ClassVar, cast

from torch import Tensor

from common.messages import Job, Reply, Verified, VerifyJob
from common.tree import MAX_NODES, ROOT
from workers.context import Context
from workers.engine.engine import Engine
from workers.engine.transfer import Later
from workers.role import Task, reply_to
from workers.sampling import stacked
from workers.verification import Claim, Verdict, verify


@dataclass(frozen=True)
class Target:
    requests_return_soon: ClassVar[bool] = True

    name: str
    engine: Engine

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        if not isinstance(job, VerifyJob):
            raise ValueError("a target takes only verify jobs")
        tree, length = job.tree, job.base + len(job.tokens)
        if max([*job.tokens, *tree.tokens], default=0) >= self.engine.vocab_size:
            raise ValueError(f"a token id is outside the vocabulary of {self.engine.vocab_size}")
        if length + max(map(tree.depth, range(len(tree))), default=0) > self.engine.max_context:
            raise ValueError(f"the context would pass {self.engine.max_context} tokens")
        context.commit(job.base, job.tokens, self.engine.vocab_size)
        # Any first part of a tree is a tree, with the same node numbers.
        room = self.engine.cache.capacity - length
        context.sequence.tree = tree.subtree(range(min(len(tree), room, MAX_NODES)))
        return _Verification(self.name, job, context)

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Later[Reply | None]]:
        own = cast(list[_Verification], tasks)
        claims = [task.claim() for task in own]
        verdicts = verify(claims, stacked(logits, [claim.rows for claim in claims]))
        return [verdict.then(task.reply) for task, verdict in zip(own, verdicts, strict=True)]


@dataclass(frozen=True)
class _Verification:
    worker: str
    job: VerifyJob
    context: Context

    def start(self) -> None:
        return None

    def claim(self) -> Claim:
        tree = self.context.sequence.tree
        rows = self.context.rows([tree.spell(node) for node in range(ROOT, len(tree))])
        return Claim(tree, rows, self.context.setup.sampling, self.job.draws)

    def reply(self, verdict: Verdict) -> Verified:
        num_cached = self.context.sequence.num_borrowed
        return Verified(
            **reply_to(self.job, self.worker), **vars(verdict), cached_tokens=num_cached
        )

    def without_room(self) -> None:
        return None

    def look_ahead(self) -> bool:
        return False
