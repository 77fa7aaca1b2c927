"""The draft role: grows a tree of guesses, a few nodes a pass."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from common.drafting.calibration import Calibration, Guess
from common.drafting.growth import Growth
from common.messages import Drafted, DraftJob, Job
from common.sampling import Draws
from common.tree import ROOT, TokenTree
from workers import rejection
from workers.context import Context
from workers.engine.engine import Engine
from workers.role import Task, reply_to
from workers.sampling import process, score

MAX_CHILDREN = 3


class Drafter:
    def __init__(self, name: str, engine: Engine) -> None:
        self._name, self._engine = name, engine
        self._calibrations: defaultdict[tuple[bool, ...], Calibration] = defaultdict(Calibration)

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task | Drafted:
        if not isinstance(job, DraftJob):
            raise ValueError("a drafter takes only draft jobs")
        if isinstance(previous, _Drafting) and job.base == len(context.tokens):
            previous.growth.learn(job.tokens)
        context.commit(job.base, job.tokens, self._engine.vocab_size)
        # Every node may be run, and so needs a position.
        depth = min(job.limits.max_depth, self._engine.max_context - len(context.tokens))
        if depth < 1:
            context.sequence.evict()
            return Drafted(**reply_to(job, self._name), tree=TokenTree())
        setup = context.setup
        limits = replace(job.limits, max_depth=depth)
        growth = Growth(
            limits, setup, self._calibrations[setup.kind], context.grammar, context.lookup
        )
        return _Drafting(self._name, job, context, growth, self._engine.vocab_size)


class _Drafting:
    def __init__(
        self, worker: str, job: DraftJob, context: Context, growth: Growth, vocab_size: int
    ) -> None:
        self.growth = growth
        self._worker, self._job, self._context, self._vocab_size = worker, job, context, vocab_size
        # From a candidate to its node in the sequence's tree, which holds only those that are run.
        self._run_as = {ROOT: ROOT}
        self._running = [ROOT]
        self._guesses: dict[int, list[Guess]] = {}
        self._draws: dict[int, Draws] = {}
        self._used_draws: list[Draws] = []
        self._run(growth.ahead(ROOT))

    def advance(self, logits: Tensor) -> Drafted | None:
        growth = self.growth
        self._guess(logits)
        self._running = []
        while known := [node for node in growth.frontier() if node in self._guesses]:
            growth.extend(known[0], self._guesses[known[0]])
            if known[0] in self._draws:
                self._used_draws.append(self._draws[known[0]])
        if nodes := growth.next_step():
            for node in (growth.ahead(nodes[0]), *nodes[1:]):
                self._run(node)
        return None if self._running else self._reply()

    def without_room(self) -> Drafted:
        return self._reply()

    def _run(self, end: int) -> None:
        candidates, tree = self.growth.candidates, self._context.sequence.tree
        for node in candidates.path(end):
            if candidates.tokens[node] >= self._vocab_size:
                return
            if node not in self._run_as:
                parent = self._run_as[candidates.parents[node]]
                self._run_as[node] = tree.add(parent, candidates.tokens[node])
                self._running.append(node)

    def _guess(self, logits: Tensor) -> None:
        sampling = self._context.setup.sampling
        rows = self._context.rows([self.growth.candidates.spell(node) for node in self._running])
        processed = process(logits, rows, sampling)
        if sampling.rejects:
            salt = f"{len(rows.context)} {len(self._guesses)}"
            draws = rejection.draw(processed, rows, sampling, MAX_CHILDREN, salt)
            self._draws.update(zip(self._running, draws, strict=True))
            ranked = [_drawn_with_chances(node) for node in draws]
        else:
            # With the target's own noise, the best scores are guesses at the target's sample.
            scores = score(processed, rows.positions, sampling)
            top = scores.softmax(1).topk(min(MAX_CHILDREN, scores.shape[1]))
            both = zip(top.indices.tolist(), top.values.tolist(), strict=True)
            ranked = [list(zip(tokens, chances, strict=True)) for tokens, chances in both]
        for node, pairs in zip(self._running, ranked, strict=True):
            self._guesses[node] = [
                Guess(token, rank, confidence)
                for rank, (token, confidence) in enumerate(pairs)
                if confidence > 0  # neither barred nor NaN
            ]

    def _reply(self) -> Drafted:
        header = reply_to(self._job, self._worker)
        return Drafted(**header, tree=self.growth.tree(), draws=self._used_draws)


def _drawn_with_chances(draws: Draws) -> list[tuple[int, float]]:
    q = dict(zip(draws.tokens, torch.tensor(draws.logits).softmax(0).tolist(), strict=True))
    return [(token, q[token]) for token in draws.drawn]
