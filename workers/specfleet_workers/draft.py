"""The draft role: grows a tree of guesses, a few nodes a pass."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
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

_MAX_CHILDREN = 3
# Drafting ahead costs the request no time, so it takes any node with a chance of being of use.
_AHEAD_PRICES = (0.01,) * 96

TokenPath = tuple[int, ...]  # the tokens from the root to a node
Ranked = list[list[tuple[int, float]]]  # for each row, its best tokens and their chances


class Drafter:
    """The role that drafts trees. It learns how often its guesses come true, by kind of request."""

    jobs_wait: ClassVar[bool] = False

    def __init__(self, name: str, engine: Engine) -> None:
        self._name = name
        self._engine = engine
        self._calibrations: defaultdict[tuple[bool, ...], Calibration] = defaultdict(Calibration)

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        if not isinstance(job, DraftJob):
            raise ValueError("a drafter takes only draft jobs")
        setup = context.setup
        vocab_size = self._engine.vocab_size
        known: dict[TokenPath, list[Guess]] = {}
        if isinstance(previous, _Drafting) and job.base == len(context.tokens):
            previous.builder.learn(job.tokens)
            # A draw is made for one round, and is of no use in another.
            known = {} if setup.sampling.rejects else previous.known_after(job.tokens)
        if not context.commit(job.base, job.tokens, vocab_size, keep_tree=() in known):
            known = {}
        # Every node may be run, and so needs a position.
        room = max(0, self._engine.max_context - len(context.tokens))
        limits = replace(job.limits, max_depth=min(job.limits.max_depth, room))
        calibration = self._calibrations[setup.kind]
        builder = TreeBuilder(limits, setup, calibration, context.grammar, context.lookup)
        return _Drafting(self._name, job, context, builder, known, vocab_size, room)

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Deferred[Reply | None]]:
        drafts = cast(list[_Drafting], tasks)
        sampling = drafts[0].sampling
        requests = [task.rows() for task in drafts]
        processed = process(stacked(logits, requests), requests, sampling)
        if sampling.rejects:
            return [drafts[0].draw(processed, *requests).then(drafts[0].take)]
        # With the target's noise, the best scores are guesses at the target's sample.
        pairs = zip(drafts, requests, strict=True)
        places = [place for task, rows in pairs for place in rows.places(task.sampling.seed)]
        chances = score(processed, places, sampling).softmax(1)
        top = chances.topk(min(_MAX_CHILDREN, chances.shape[1]))
        return [
            Deferred((top.indices, top.values), _paired, span).then(task.take)
            for task, span in zip(drafts, spans(requests), strict=True)
        ]


@dataclass
class _Drafting(Task):
    """One draft job. It outlives its reply: to draft ahead, and to teach the next job."""

    worker: str
    job: DraftJob
    context: Context
    builder: TreeBuilder
    known: dict[TokenPath, list[Guess]]  # the guesses at each node that has been run
    vocab_size: int
    room: int  # the positions left in the context
    # The nodes of the next pass. The sequence's tree holds only these and the known.
    _running: list[TokenPath] = field(default_factory=list)
    _draws: dict[TokenPath, Draws] = field(default_factory=dict)
    _used_draws: list[Draws] = field(default_factory=list)
    _is_ahead: bool = False

    def known_after(self, tokens: list[int]) -> dict[TokenPath, list[Guess]]:
        """Gives the known guesses that lie below `tokens`, by their paths from there."""
        start, size = tuple(tokens), len(tokens)
        return {path[size:]: self.known[path] for path in self.known if path[:size] == start}

    def start(self) -> Reply | None:
        if not self.builder.limits.max_depth:
            self.context.sequence.evict()
            return self.without_room()
        if () in self.known:
            return self._go_on()
        self._running = [()]
        self._ask_for(self.builder.expected_end(ROOT))
        return None

    @property
    def sampling(self) -> Sampling:
        return self.context.setup.sampling

    def rows(self) -> Rows:
        return self.context.rows([list(path) for path in self._running])

    def draw(self, processed: Tensor, rows: Rows) -> Deferred[Ranked]:
        """Draws each row's children, for the `rejection` rule."""
        salt = f"{len(rows.context)} {len(self.known)}"
        return rejection.draw(processed, rows, self.sampling, _MAX_CHILDREN, salt).then(self._keep)

    def take(self, ranked: Ranked) -> Reply | None:
        """Takes a pass's guesses into the tree. Replies, unless it asks for another pass."""
        for path, pairs in zip(self._running, ranked, strict=True):
            self.known[path] = [
                Guess(token, rank, confidence)
                for rank, (token, confidence) in enumerate(pairs)
                if confidence > 0  # neither barred nor NaN
            ]
        self._running = []
        if not self._is_ahead:
            return self._go_on()
        self._use_known()
        return Ahead(**reply_to(self.job, self.worker), tree=self.builder.tree())

    def without_room(self) -> Drafted:
        """Replies with the tree as far as it has grown."""
        first = self.known.get((), [])[:1]
        return Drafted(
            **reply_to(self.job, self.worker),
            tree=self.builder.tree(),
            draws=self._used_draws,
            first_guess=first[0].token if first else None,
        )

    def draft_ahead(self) -> bool:
        """Goes on with the likeliest paths, one of which may hold the next root."""
        if not self._is_ahead:
            self._is_ahead = True
            limits = self.builder.limits
            depth = min(self.room, 3 * limits.max_depth + 1)
            self.builder.limits = TreeLimits(_AHEAD_PRICES, depth, 0.01, limits.step_nodes)
            self._use_known()
        return bool(self._running) or self._ask_for_step()

    def _go_on(self) -> Drafted | None:
        """Asks for the next step's rows, or replies if no step would pay."""
        self._use_known()
        if self._ask_for_step():
            return None
        # Lookup may know more than another step would pay for. Drafting ahead takes that step.
        if not (self.job.ahead or self.sampling.rejects):
            self.builder.extend_by_lookup()
        return self.without_room()

    def _use_known(self) -> None:
        """Extends every node whose guesses are known, with no pass."""
        builder = self.builder
        while nodes := [n for n in builder.frontier() if builder.path_tokens(n) in self.known]:
            # An extended node keeps its row under `rejection`, so there each is a decision.
            for node in nodes[: 1 if self._draws else None]:
                builder.extend(node, self.known[builder.path_tokens(node)])
                if draws := self._draws.get(builder.path_tokens(node)):
                    self._used_draws.append(draws)

    def _ask_for_step(self) -> bool:
        if nodes := self.builder.next_step():
            for node in (self.builder.expected_end(nodes[0]), *nodes[1:]):
                self._ask_for(node)
        return bool(self._running)

    def _ask_for(self, end: int) -> None:
        """Asks for a row for each node on the path to `end` that has none."""
        path = self.builder.path_tokens(end)
        tree = self.context.sequence.tree
        node = ROOT
        for size, token in enumerate(path, 1):
            if token >= self.vocab_size or (num_nodes := len(tree)) == MAX_TREE_NODES:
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
