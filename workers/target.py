"""The target role: scores a whole tree in one pass and verifies it."""

from dataclasses import dataclass

from torch import Tensor

from common.messages import Job, Verified, VerifyJob
from workers.engine.engine import Engine
from workers.engine.sequence import Sequence
from workers.role import Task, reply_to
from workers.verification import verify


@dataclass(frozen=True)
class Target:
    name: str
    engine: Engine

    def begin(self, job: Job, sequence: Sequence, previous: Task | None) -> Task:
        if not isinstance(job, VerifyJob):
            raise ValueError("a target takes only verify jobs")
        tree, length = job.tree, job.base + len(job.tokens)
        if max([*job.tokens, *tree.tokens], default=0) >= self.engine.vocab_size:
            raise ValueError(f"a token id is outside the vocabulary of {self.engine.vocab_size}")
        if length + max(map(tree.depth, range(len(tree))), default=0) > self.engine.max_context:
            raise ValueError(f"the context would pass {self.engine.max_context} tokens")
        sequence.commit(job.base, job.tokens)
        # Any first part of a tree is a tree, with the same node numbers.
        sequence.tree = tree.subtree(range(min(len(tree), self.engine.cache.capacity - length)))
        return _Verification(self.name, job, sequence)


@dataclass(frozen=True)
class _Verification:
    worker: str
    job: VerifyJob
    sequence: Sequence

    def advance(self, logits: Tensor) -> Verified:
        position = len(self.sequence.tokens) - self.job.num_prompt_tokens
        verdict = verify(self.sequence.tree, logits, position, self.job.sampling)
        return Verified(**reply_to(self.job, self.worker), path=verdict.path, bonus=verdict.bonus)

    def without_room(self) -> None:
        return None
