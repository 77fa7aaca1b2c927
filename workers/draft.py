"""The draft role: grows a tree of guesses, a few nodes a pass."""

from dataclasses import dataclass, field

from torch import Tensor

from common.messages import Drafted, DraftJob, Job
from common.tree import ROOT, TokenTree
from workers.calibration import Calibration, Guess
from workers.engine.engine import Engine
from workers.engine.sequence import Sequence
from workers.growth import Growth
from workers.role import Task, reply_to
from workers.sampling import score

MAX_CHILDREN = 3


@dataclass(frozen=True)
class Drafter:
    name: str
    engine: Engine
    calibration: Calibration = field(default_factory=Calibration)

    def begin(self, job: Job, sequence: Sequence, previous: Task | None) -> Task | Drafted:
        if not isinstance(job, DraftJob):
            raise ValueError("a drafter takes only draft jobs")
        if isinstance(previous, _Drafting) and job.base == len(sequence.tokens):
            previous.growth.learn(job.tokens)
        # The target may have tokens that this model lacks. Any stand-in only costs a guess.
        sequence.commit(job.base, [t if t < self.engine.vocab_size else 0 for t in job.tokens])
        # The deepest nodes are guessed and never run, so they need no position.
        room = self.engine.max_context - len(sequence.tokens) + 1
        if room < 1:
            sequence.evict()
            return Drafted(**reply_to(job, self.name), tree=TokenTree())
        depth = min(job.max_depth, room)
        max_nodes = job.max_nodes if depth else 0
        growth = Growth(max_nodes, depth, job.sampling.end_tokens, self.calibration)
        return _Drafting(self.name, job, sequence, growth)


@dataclass
class _Drafting:
    worker: str
    job: DraftJob
    sequence: Sequence
    growth: Growth
    frontier: list[int] = field(default_factory=lambda: [ROOT])
    # From a candidate to its node in the sequence's tree, which holds only those that were run.
    run_as: dict[int, int] = field(default_factory=lambda: {ROOT: ROOT})

    def advance(self, logits: Tensor) -> Drafted | None:
        candidates = self.growth.candidates
        for node, guesses in zip(self.frontier, self._guess(logits), strict=True):
            self.growth.extend(node, guesses)
        self.frontier = self.growth.frontier()
        for node in self.frontier:
            parent = self.run_as[candidates.parents[node]]
            self.run_as[node] = self.sequence.tree.add(parent, candidates.tokens[node])
        return None if self.frontier else self._reply()

    def without_room(self) -> Drafted:
        return self._reply()

    def _guess(self, logits: Tensor) -> list[list[Guess]]:
        """With the target's own noise, the best scores are guesses at the target's sample."""
        sampling = self.job.sampling
        position = len(self.sequence.tokens) - self.job.num_prompt_tokens
        positions = [position + self.growth.candidates.depth(node) for node in self.frontier]
        scores = score(logits, positions, sampling)
        top = scores.softmax(1).topk(min(MAX_CHILDREN, scores.shape[1]))
        return [
            [
                Guess(token, rank, confidence, sampling.greedy)
                for rank, (token, confidence) in enumerate(zip(tokens, confidences, strict=True))
                if confidence > 0  # neither barred nor NaN
            ]
            for tokens, confidences in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]

    def _reply(self) -> Drafted:
        return Drafted(**reply_to(self.job, self.worker), tree=self.growth.tree())
