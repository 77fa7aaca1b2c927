"""The draft role: grows a tree of guesses, a few nodes a pass."""

from collections import defaultdict
from dataclasses import replace
from typing import ClassVar, cast

import torch
from torch import Tensor

from specfleet_common.drafting.calibration import Calibration, Guess
from specfleet_common.drafting.growth import TreeBuilder
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT
from specfleet_common.protocol.messages import Ahead, Drafted, DraftJob, Job, Reply
from specfleet_common.sampling import Draws, Sampling
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.context import Context
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.transfer import Deferred
from specfleet_workers.role import Task, reply_to
from specfleet_workers.sampling import rejection
from specfleet_workers.sampling.logits import Rows, process, score, spans, stacked

MAX_CHILDREN = 3
# Drafting ahead costs the request no time, so it takes any node with a chance of being of use.
_AHEAD_PRICES = (0.01,) * 96

Path = tuple[int, ...]  # the tokens from the root to a node
Ranked = list[list[tuple[int, float]]]  # for each row, its best tokens and their chances


class Drafter:
    requests_return_soon: ClassVar[bool] = False

    def __init__(self, name: str, engine: Engine) -> None:
        self._name, self._engine = name, engine
        self._calibrations: defaultdict[tuple[bool, ...], Calibration] = defaultdict(Calibration)

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        if not isinstance(job, DraftJob):
            raise ValueError("a drafter takes only draft jobs")
        setup, vocab_size = context.setup, self._engine.vocab_size
        known: dict[Path, list[Guess]] = {}
        if isinstance(previous, _Drafting) and job.base == len(context.tokens):
            previous.growth.learn(job.tokens)
            # A draw is made for one round, and is of no use in another.
            known = {} if setup.sampling.rejects else previous.known_after(job.tokens)
        if not context.commit(job.base, job.tokens, vocab_size, keep_tree=() in known):
            known = {}
        # Every node may be run, and so needs a position.
        room = max(0, self._engine.max_context - len(context.tokens))
        limits = replace(job.limits, max_depth=min(job.limits.max_depth, room))
        calibration = self._calibrations[setup.kind]
        growth = TreeBuilder(limits, setup, calibration, context.grammar, context.lookup)
        return _Drafting(self._name, job, context, growth, known, vocab_size, room)

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Deferred[Reply | None]]:
        own = cast(list[_Drafting], tasks)
        sampling, requests = own[0].sampling, [task.rows() for task in own]
        processed = process(stacked(logits, requests), requests, sampling)
        if sampling.rejects:
            return [own[0].draw(processed, *requests).then(own[0].take)]
        # With the target's own noise, the best scores are guesses at the target's sample.
        pairs = zip(own, requests, strict=True)
        places = [place for task, rows in pairs for place in rows.places(task.sampling.seed)]
        chances = score(processed, places, sampling).softmax(1)
        top = chances.topk(min(MAX_CHILDREN, chances.shape[1]))
        best = top.indices, top.values
        return [
            Deferred(best, _paired, span).then(task.take)
            for task, span in zip(own, spans(requests), strict=True)
        ]


class _Drafting:
    def __init__(
        self,
        worker: str,
        job: DraftJob,
        context: Context,
        growth: TreeBuilder,
        known: dict[Path, list[Guess]],
        vocab_size: int,
        room: int,
    ) -> None:
        self.growth = growth
        self._worker, self._job, self._context = worker, job, context
        self._vocab_size, self._room = vocab_size, room
        self._known = known  # the guesses at each node that has been run
        self._running: list[Path] = []  # the sequence's tree holds only these and the known
        self._draws: dict[Path, Draws] = {}
        self._used_draws: list[Draws] = []
        self._is_ahead = False

    def known_after(self, tokens: list[int]) -> dict[Path, list[Guess]]:
        start, size = tuple(tokens), len(tokens)
        return {path[size:]: own for path, own in self._known.items() if path[:size] == start}

    def start(self) -> Reply | None:
        if not self.growth.limits.max_depth:
            self._context.sequence.evict()
            return self.without_room()
        if () in self._known:
            return self._go_on()
        self._running = [()]
        self._run(self.growth.expected_end(ROOT))
        return None

    @property
    def sampling(self) -> Sampling:
        return self._context.setup.sampling

    def rows(self) -> Rows:
        return self._context.rows([list(path) for path in self._running])

    def draw(self, processed: Tensor, rows: Rows) -> Deferred[Ranked]:
        salt = f"{len(rows.context)} {len(self._known)}"
        return rejection.draw(processed, rows, self.sampling, MAX_CHILDREN, salt).then(self._keep)

    def take(self, ranked: Ranked) -> Reply | None:
        for path, pairs in zip(self._running, ranked, strict=True):
            self._known[path] = [
                Guess(token, rank, confidence)
                for rank, (token, confidence) in enumerate(pairs)
                if confidence > 0  # neither barred nor NaN
            ]
        self._running = []
        if not self._is_ahead:
            return self._go_on()
        self._use_known()
        return Ahead(**reply_to(self._job, self._worker), tree=self.growth.tree())

    def without_room(self) -> Drafted:
        first = self._known.get((), [])[:1]
        return Drafted(
            **reply_to(self._job, self._worker),
            tree=self.growth.tree(),
            draws=self._used_draws,
            first_guess=first[0].token if first else None,
        )

    def look_ahead(self) -> bool:
        """Goes on with the likeliest paths, one of which may hold the next root."""
        if not self._is_ahead:
            self._is_ahead, limits = True, self.growth.limits
            depth = min(self._room, 3 * limits.max_depth + 1)
            self.growth.limits = TreeLimits(_AHEAD_PRICES, depth, 0.01, limits.step_nodes)
            self._use_known()
        return bool(self._running) or self._plan_step()

    def _go_on(self) -> Drafted | None:
        self._use_known()
        if self._plan_step():
            return None
        # Lookup may know more than another step would pay for. Drafting ahead takes that step.
        if not (self._job.ahead or self.sampling.rejects):
            self.growth.extend_by_lookup()
        return self.without_room()

    def _use_known(self) -> None:
        growth = self.growth
        while nodes := [
            node for node in growth.frontier() if growth.path_tokens(node) in self._known
        ]:
            # An extended node keeps its row under `rejection`, so there each is a decision.
            for node in nodes[: 1 if self._draws else None]:
                growth.extend(node, self._known[growth.path_tokens(node)])
                if draws := self._draws.get(growth.path_tokens(node)):
                    self._used_draws.append(draws)

    def _plan_step(self) -> bool:
        if nodes := self.growth.next_step():
            for node in (self.growth.expected_end(nodes[0]), *nodes[1:]):
                self._run(node)
        return bool(self._running)

    def _run(self, end: int) -> None:
        path, tree, node = self.growth.path_tokens(end), self._context.sequence.tree, ROOT
        for size, token in enumerate(path, 1):
            if token >= self._vocab_size or (num_nodes := len(tree)) == MAX_TREE_NODES:
                return
            if (node := tree.add(node, token)) == num_nodes:
                self._running.append(path[:size])

    def _keep(self, draws: list[Draws]) -> Ranked:
        self._draws.update(zip(self._running, draws, strict=True))
        return [_drawn_with_chances(node) for node in draws]


def _paired(tokens: list[list[int]], chances: list[list[float]]) -> Ranked:
    return [list(zip(*row, strict=True)) for row in zip(tokens, chances, strict=True)]


def _drawn_with_chances(draws: Draws) -> list[tuple[int, float]]:
    q = dict(zip(draws.tokens, torch.tensor(draws.logits).softmax(0).tolist(), strict=True))
    return [(token, q[token]) for token in draws.drawn]
