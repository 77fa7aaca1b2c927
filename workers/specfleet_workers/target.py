"""The target role: scores a whole tree in one pass and verifies it."""

from dataclasses import dataclass
from typing import ClassVar, cast

from torch import Tensor

from specfleet_common.drafting.tree import ROOT
from specfleet_common.protocol.messages import Job, Reply, Verified, VerifyJob
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.context import Context
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.transfer import Deferred
from specfleet_workers.role import Task, reply_to
from specfleet_workers.sampling.logits import stacked
from specfleet_workers.sampling.verification import Proposal, Verdict, verify


@dataclass(frozen=True)
class Target:
    """The role that verifies trees. A tree too large for the cache loses its last nodes."""

    jobs_wait: ClassVar[bool] = True

    name: str
    engine: Engine

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        if not isinstance(job, VerifyJob):
            raise ValueError("a target takes only verify jobs")
        tree = job.tree
        length = job.base + len(job.tokens)
        if max([*job.tokens, *tree.tokens], default=0) >= self.engine.vocab_size:
            raise ValueError(f"a token id is outside the vocabulary of {self.engine.vocab_size}")
        if length + max(map(tree.depth, range(len(tree))), default=0) > self.engine.max_context:
            raise ValueError(f"the context would pass {self.engine.max_context} tokens")
        context.commit(job.base, job.tokens, self.engine.vocab_size)
        # Any first part of a tree is a tree, with the same node numbers.
        room = self.engine.cache.capacity - length
        context.sequence.tree = tree.subtree(range(min(len(tree), room, MAX_TREE_NODES)))
        return _Verification(self.name, job, context)

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Deferred[Reply | None]]:
        checks = cast(list[_Verification], tasks)
        proposals = [task.proposal() for task in checks]
        verdicts = verify(proposals, stacked(logits, [proposal.rows for proposal in proposals]))
        return [verdict.then(task.reply) for task, verdict in zip(checks, verdicts, strict=True)]


@dataclass(frozen=True)
class _Verification(Task):
    """One verify job. The pass that reaches its tree ends it."""

    worker: str
    job: VerifyJob
    context: Context

    def proposal(self) -> Proposal:
        tree = self.context.sequence.tree
        rows = self.context.rows([tree.path_tokens(node) for node in range(ROOT, len(tree))])
        return Proposal(tree, rows, self.context.setup.sampling, self.job.draws)

    def reply(self, verdict: Verdict) -> Verified:
        num_cached = self.context.sequence.num_borrowed
        return Verified(
            **reply_to(self.job, self.worker), **vars(verdict), cached_tokens=num_cached
        )
