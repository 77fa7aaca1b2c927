"""The draft role: grows a tree of guesses, a few nodes a pass, or on a GPU all behind one pass."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, TypeVar, cast

import torch
from torch import Tensor

from specfleet_common.drafting.calibration import Calibration, Guess
from specfleet_common.drafting.growth import TreeBuilder
from specfleet_common.drafting.likely import LikelyTokens, frequent_tokens
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.shape import Shape, choose_shape
from specfleet_common.drafting.tree import ROOT, TokenPath
from specfleet_common.grammar.state import NotYetError
from specfleet_common.protocol.messages import Ahead, Drafted, DraftJob, Failed, Job, Reply
from specfleet_common.sampling import Draws, Sampling
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.context import Context
from specfleet_workers.device_loop.parts import NO_PARTS, DeviceParts
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.transfer import Deferred
from specfleet_workers.role import Task, reply_to
from specfleet_workers.sampling import rejection
from specfleet_workers.sampling.device.reading import Guesses
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.device.table import Wish
from specfleet_workers.sampling.guessing import MAX_CHILDREN, Ranked, as_guesses, best_guesses
from specfleet_workers.sampling.logits import Rows, process, stacked

# Drafting ahead costs the request no time, so it takes any node with a chance of being of use.
_AHEAD_PRICES = (0.01,) * 96

T = TypeVar("T")


class Drafter:
    """The role that drafts trees. It learns how often its guesses come true, by kind of request."""

    jobs_wait: ClassVar[bool] = False

    def __init__(
        self,
        name: str,
        engine: Engine,
        special_tokens: Iterable[int] = (),
        parts: DeviceParts = NO_PARTS,
    ) -> None:
        self.sampler = parts.sampler
        self._loop = parts.model_loop
        self._name = name
        self._engine = engine
        self._frequent = frequent_tokens(engine.vocab_size, special_tokens)
        self._calibrations: defaultdict[tuple[bool, ...], Calibration] = defaultdict(Calibration)

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        if not isinstance(job, DraftJob):
            raise ValueError("a drafter takes only draft jobs")
        setup = context.setup
        vocab_size = self._engine.vocab_size
        known: dict[TokenPath, list[Guess]] = {}
        if isinstance(previous, Drafting) and job.base == len(context.tokens):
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
        likely = previous.likely if isinstance(previous, Drafting) else LikelyTokens(self._frequent)
        likely.follow(context.tokens, setup.num_prompt_tokens)
        # A mask needs the host to know the token before it, and so do draws.
        loops = bool(self._loop) and not (context.grammar or setup.sampling.rejects)
        return Drafting(self._name, job, context, builder, known, likely, vocab_size, room, loops)

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Deferred[Reply | None]]:
        drafts = cast(list[Drafting], tasks)
        sampling = drafts[0].sampling
        requests = [task.rows() for task in drafts]
        if sampling.rejects:
            processed = process(stacked(logits, requests), requests, sampling)
            return [drafts[0].draw(processed, *requests).then(drafts[0].take)]
        if self.sampler:
            return self._guess_on_device(self.sampler, drafts, requests, logits)
        guesses = best_guesses(logits, requests, [task.sampling for task in drafts], MAX_CHILDREN)
        return [ranked.then(task.take) for task, ranked in zip(drafts, guesses, strict=True)]

    def _guess_on_device(
        self,
        sampler: DeviceSampler,
        drafts: list["Drafting"],
        requests: list[Rows],
        logits: list[Tensor],
    ) -> list[Deferred[Reply | None]]:
        """Gives each task that loops an equal part of the widest step, if there is any."""
        loop = self._loop
        width = loop.widths[-1] // max(1, sum(task.loops for task in drafts)) if loop else 0
        sequences = [task.context.sequence for task in drafts]
        wishes = []
        for task, rows, sequence in zip(drafts, requests, sequences, strict=True):
            shape = loop.reserve(sequence, task.shape(width)) if loop and task.loops else ()
            wishes.append(Wish(rows, task.sampling, shape, task.context.listed))
        guesses = loop.guess(sequences, wishes, logits) if loop else sampler.guess(wishes, logits)
        return [
            one.then(partial(task.take_grown, wish.shape, is_whole=task.loops and width > 0))
            for task, wish, one in zip(drafts, wishes, guesses, strict=True)
        ]


@dataclass
class Drafting(Task):
    """One draft job. It outlives its reply: to draft ahead, and to teach the next job."""

    worker: str
    job: DraftJob
    context: Context
    builder: TreeBuilder
    known: dict[TokenPath, list[Guess]]  # the guesses at each node that has been run
    likely: LikelyTokens
    vocab_size: int
    room: int  # the positions left in the context
    loops: bool = False  # the device grows the rest of its tree behind its next pass
    # The nodes of the next pass. The sequence's tree holds only these and the known.
    _running: list[TokenPath] = field(default_factory=list)
    _draws: dict[TokenPath, Draws] = field(default_factory=dict)
    _used_draws: list[Draws] = field(default_factory=list)
    _is_ahead: bool = False
    _is_cut_short: bool = False  # by a slow mask
    _is_whole: bool = False

    def known_after(self, tokens: list[int]) -> dict[TokenPath, list[Guess]]:
        """Gives the known guesses that lie below `tokens`, by their paths from there."""
        start, size = tuple(tokens), len(tokens)
        return {path[size:]: self.known[path] for path in self.known if path[:size] == start}

    def start(self) -> Reply | None:
        if not self.builder.limits.max_depth:
            self.context.sequence.evict()
            return self.without_room()
        reply = self._unless_slow(self._start)
        return self._what_it_has() if self._is_cut_short else reply

    @property
    def sampling(self) -> Sampling:
        return self.context.setup.sampling

    def rows(self) -> Rows:
        return self.context.rows([list(path) for path in self._running])

    def draw(self, processed: Tensor, rows: Rows) -> Deferred[Ranked]:
        """Draws each row's children, for the `rejection` rule."""
        salt = f"{len(rows.context)} {len(self.known)}"
        return rejection.draw(processed, rows, self.sampling, MAX_CHILDREN, salt).then(self._keep)

    def take(self, ranked: Ranked) -> Reply | None:
        """Takes a pass's guesses into the tree. Replies, unless it asks for another pass."""
        self.known.update(zip(self._running, map(as_guesses, ranked), strict=True))
        self._running = []
        return self._after_pass()

    def shape(self, max_width: int) -> Shape:
        """Chooses the levels for the device to grow below the pass's first row."""
        builder, path = self.builder, self._running[0]
        node = [ROOT, *builder.candidates.follow(path)][-1]
        return choose_shape(
            builder.limits, builder.calibration, max_width, len(path), builder.reach(node)
        )

    def take_grown(self, shape: Shape, guesses: Guesses, *, is_whole: bool) -> Reply | None:
        """As `take`, with the nodes of a shape. A whole tree is pruned, and takes no more steps."""
        self.levels = shape
        self._running = list(guesses)
        self._is_whole = is_whole
        return self.take(list(guesses.values()))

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
        return bool(self._unless_slow(self._draft_ahead))

    def _after_pass(self) -> Reply | None:
        if not self._is_ahead:
            reply = self._unless_slow(self._go_on)
            return self._what_it_has() if self._is_cut_short else reply
        self._unless_slow(self._use_known)
        return Ahead(**reply_to(self.job, self.worker), tree=self.builder.tree())

    def _unless_slow(self, step: Callable[[], T]) -> T | None:
        """Takes a step that may need masks. If one is slow, the job asks for no more rows."""
        if not self._is_cut_short:
            try:
                with self.context.masks.impatient() if self.context.masks else nullcontext():
                    return step()
            except NotYetError:
                self._is_cut_short = True
                self._running = []
        return None

    def _what_it_has(self) -> Reply:
        if () in self.known:
            return self.without_room()
        return Failed(**reply_to(self.job, self.worker), reason="its mask is slow", code="timeout")

    def _start(self) -> Reply | None:
        if self.context.grammar and (error := self.context.grammar.error):
            raise error
        if () not in self.known:
            self._ask_for_root()
        return None if self._running else self._go_on()

    def _ask_for_root(self) -> None:
        self._running = [()]
        self._ask_for(self._expected_end(ROOT))
        self._ask_for_likely_tokens()

    def _draft_ahead(self) -> bool:
        if not self._is_ahead:
            self._is_ahead = True
            self.loops = False  # each step's tree is sent, since the verdict may come at any time
            limits = self.builder.limits
            depth = min(self.room, 3 * limits.max_depth + 1)
            self.builder.limits = TreeLimits(_AHEAD_PRICES, depth, 0.01, limits.step_nodes)
            self._use_known()
        return bool(self._running) or self._ask_for_step()

    def _go_on(self) -> Drafted | None:
        """Asks for the next step's rows, or replies if no step would pay."""
        self._use_known()
        if not self._is_whole and self._ask_for_step():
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
            for node in (self._expected_end(nodes[0]), *nodes[1:]):
                self._ask_for(node)
            self._ask_for_likely_tokens()
        return bool(self._running)

    def _expected_end(self, node: int) -> int:
        """The device's nodes could repeat the expected text, and siblings must differ."""
        return node if self.loops else self.builder.expected_end(node)

    def _ask_for_likely_tokens(self) -> None:
        rows = self.rows()
        wanted = self.likely.for_rows(rows.masks or (), has_closers=any(rows.closers))
        self.context.sequence.wanted_tokens = wanted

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


def _drawn_with_chances(draws: Draws) -> list[tuple[int, float]]:
    q = dict(zip(draws.tokens, torch.tensor(draws.logits).softmax(0).tolist(), strict=True))
    return [(token, q[token]) for token in draws.drawn]
