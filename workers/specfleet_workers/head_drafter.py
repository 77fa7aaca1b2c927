"""Grows the next round's trees with a target's head, so that they ride on its verdicts."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

import structlog
import torch
from torch import Tensor

from specfleet_common.drafting.calibration import Calibration
from specfleet_common.drafting.growth import TreeBuilder
from specfleet_common.drafting.likely import LikelyTokens, frequent_tokens
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.shape import MAX_WIDTH, Shape, choose_shape, mean_step
from specfleet_common.drafting.tree import ROOT, TokenPath
from specfleet_common.errors import first_line
from specfleet_common.grammar.state import NotYetError
from specfleet_common.protocol.messages import Verified
from specfleet_common.sampling import Sampling
from specfleet_workers.context import Context
from specfleet_workers.cost_model import CostModel
from specfleet_workers.device_loop.parts import NO_PARTS, DeviceParts
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.engine import Engine, raise_if_fatal
from specfleet_workers.engine.head import Head, Stem, warn_of_head
from specfleet_workers.engine.transfer import Deferred, download
from specfleet_workers.sampling.device.reading import Guesses
from specfleet_workers.sampling.device.table import Wish
from specfleet_workers.sampling.guessing import (
    MAX_CHILDREN,
    Ranked,
    as_guesses,
    best_guesses,
    without_draws,
)
from specfleet_workers.sampling.logits import Rows

# Each forced token above a node takes a chained head a step, and its guesses fade with depth.
_MAX_DEPTH = 16
# Every verdict of the pass waits too, so a request whose mask is late goes without for a while.
_MASK_WAIT_S = 0.01
_ROUNDS_WITHOUT = 16
_PROBED_ROWS = (1, 2, 4, 8, 16)
# A growing tree holds a copy of its text's keys, even of a shared prefix, or else a block's logits.
# Trees grow together up to this part of the cache's tokens, or up to so many rows of blocks.
_MAX_COPIED_SHARE = 0.25
_MAX_BLOCK_ROWS = 256

log = structlog.get_logger()


@dataclass
class _Past:
    """What is kept of a request from one tree to the next."""

    likely: LikelyTokens
    builder: TreeBuilder | None = None
    length: int = 0  # of the text up to that tree's root
    rounds_without: int = 0


@dataclass
class _Growth:
    """One tree in the making."""

    context: Context
    past: _Past
    builder: TreeBuilder
    stem: Stem
    guessing: Sampling  # what its guesses are ranked under
    shape: Shape | None = None  # if the device grows all of it behind its first step
    is_by_depth: bool = False  # a node's guesses are the same, whatever the path to it
    nodes: list[int] = field(default_factory=list)  # of its next step
    rows: Rows | None = None  # likewise
    num_steps: int = 0
    first_guess: int | None = None

    @property
    def paths(self) -> list[TokenPath]:
        return [self.builder.path_tokens(node) for node in self.nodes]

    def plan_step(self) -> bool:
        """Chooses the nodes to extend, and fetches their masks. Returns whether there are any."""
        builder, context = self.builder, self.context
        # The orchestrator has found the first step worth its price.
        self.nodes = builder.next_step() if self.num_steps else builder.frontier()[:1]
        self.rows = context.rows([[*context.accepted, *path] for path in self.paths])
        return bool(self.nodes)

    def take(self, ranked: Ranked) -> bool:
        """Extends the step's nodes with their guesses, and plans the next step."""
        self.num_steps += 1
        for node, pairs in zip(self.nodes, ranked, strict=True):
            self._extend(node, pairs)
        return self.plan_step()

    def take_grown(self, guesses: Guesses) -> bool:
        """As `take`. Of a shape's nodes it keeps those that are worth a row, and ends there."""
        if self.shape is None:
            return self.take(list(guesses.values()))
        builder, start = self.builder, len(self.context.accepted)
        known = {self._key(path[start:]): pairs for path, pairs in guesses.items()}
        while True:
            keys = {node: self._key(builder.path_tokens(node)) for node in builder.frontier()}
            if not (nodes := [node for node, key in keys.items() if key in known]):
                return False
            for node in nodes:
                self._extend(node, known[keys[node]])

    def _key(self, path: TokenPath) -> TokenPath | int:
        return len(path) if self.is_by_depth else path

    def _extend(self, node: int, pairs: list[tuple[int, float]]) -> None:
        guesses = as_guesses(pairs)
        self.builder.extend(node, guesses)
        if node == ROOT and guesses:
            self.first_guess = guesses[0].token

    def unless_slow(self, work: Callable[..., bool], *args: object) -> bool:
        masks = self.context.masks
        try:
            with masks.impatient(_MASK_WAIT_S) if masks else nullcontext():
                return work(*args)
        except NotYetError:
            self.past.rounds_without = _ROUNDS_WITHOUT
            return False


class HeadDrafter:
    """Drafts for all requests of a pass at once, a step for each level of their trees.

    Making one tries the head out and times it. Later faults cost a round its trees.
    """

    def __init__(
        self,
        engine: Engine,
        head: Head,
        special_tokens: Iterable[int] = (),
        parts: DeviceParts = NO_PARTS,
    ) -> None:
        self.head = head
        self._engine = engine
        self._parts = parts
        self._frequent = frequent_tokens(engine.vocab_size, special_tokens)
        self._calibrations: defaultdict[tuple[bool, ...], Calibration] = defaultdict(Calibration)
        self._pasts: WeakKeyDictionary[Context, _Past] = WeakKeyDictionary()
        self.cost_model = self._probe()

    @torch.no_grad()
    def add_trees(
        self, verdicts: dict[Context, tuple[Verified, TreeLimits]]
    ) -> dict[Context, Verified]:
        """Gives the verdicts that got a tree. It must come straight after their pass."""
        started = time.perf_counter()
        try:
            begun = (self._begin(context, *verdict) for context, verdict in verdicts.items())
            growths = [growth for growth in begun if growth]
            for group in self._groups(growths):
                self._grow([growth for growth in group if growth.unless_slow(growth.plan_step)])
                for growth in group:
                    growth.stem.memo = None
        except Exception as error:
            raise_if_fatal(error)
            log.warning("the head failed", head=self.head.name, cause=first_line(error))
            return {}
        head_s = time.perf_counter() - started
        return {
            growth.context: verdicts[growth.context][0].model_copy(
                update={
                    "next_tree": growth.builder.tree(),
                    "first_guess": growth.first_guess,
                    "head_s": head_s,
                }
            )
            for growth in growths
        }

    def _begin(self, context: Context, verdict: Verified, limits: TreeLimits) -> _Growth | None:
        setup = context.setup
        calibration = self._calibrations[setup.kind]
        setup = without_draws(setup)
        past = self._pasts.get(context) or _Past(LikelyTokens(self._frequent))
        self._pasts[context] = past
        if past.builder:
            past.builder.learn([*context.tokens[past.length - 1 :], *context.accepted][1:])
        past.builder = None
        past.length = len(context.tokens) + len(context.accepted)
        room = min(limits.max_depth, self._engine.max_context - past.length)
        past.rounds_without = max(0, past.rounds_without - 1)
        has_ended = any(token in setup.sampling.end_tokens for token in context.accepted)
        if room < 1 or past.rounds_without or has_ended:
            return None
        limits = replace(limits, max_depth=min(room, self.head.block or _MAX_DEPTH))
        if self.head.block:  # whose later steps only read what the first has worked out
            limits = replace(limits, step_price=0.0, step_nodes=_PROBED_ROWS[-1])
        past.likely.follow(context.tokens, setup.num_prompt_tokens)
        grammar = context.grammar and context.grammar.after_all(context.accepted)
        past.builder = TreeBuilder(limits, setup, calibration, grammar)
        stem = Stem.of(self._engine.cache, context.sequence, verdict.path, verdict.bonus)
        growth = _Growth(context, past, past.builder, stem, setup.sampling)
        if self._parts.head_loop and not grammar:  # a mask needs the host to know the token before
            growth.is_by_depth = bool(self.head.block) and not setup.sampling.penalises
            growth.shape = choose_shape(limits, calibration, 1 if growth.is_by_depth else MAX_WIDTH)
        return growth

    def _groups(self, growths: list[_Growth]) -> Iterator[list[_Growth]]:
        """Parts the trees into those that may be in memory at once."""
        block = self.head.block
        most = _MAX_BLOCK_ROWS if block else _MAX_COPIED_SHARE * self._engine.cache.capacity
        group: list[_Growth] = []
        total = 0
        for growth in growths:
            size = block or growth.stem.position
            if group and total + size > most:
                yield group
                group = []
                total = 0
            group.append(growth)
            total += size
        yield group

    def _grow(self, growths: list[_Growth]) -> None:
        is_timed = True
        while growths:
            started = time.perf_counter()
            asked = {growth.stem: growth.paths for growth in growths}
            logits = self.head.step(asked, self._wanted(growths))
            steps = self._guess(growths, list(logits.split([*map(len, asked.values())])))
            shapes = [growth.shape or () for growth in growths if not self.head.block]
            pairs = zip(growths, download(steps, self._engine.device), strict=True)
            growths = [growth for growth, goes_on in pairs if goes_on()]
            if is_timed:
                seconds = time.perf_counter() - started
                self.cost_model.record(*mean_step(len(logits), shapes, seconds))
            is_timed = not self.head.block

    def _guess(self, growths: list[_Growth], logits: list[Tensor]) -> list[Deferred[bool]]:
        """Queues the sampling of a step. Finishing gives whether each tree takes another."""
        wishes = [
            Wish(growth.rows, growth.guessing, growth.shape or (), growth.context.listed)
            for growth in growths
            if growth.rows
        ]
        if loop := self._parts.head_loop:
            guesses = loop.guess([growth.stem for growth in growths], wishes, logits)
        elif sampler := self._parts.sampler:
            guesses = sampler.guess(wishes, logits)
        else:
            return [
                best_guesses([part], [wish.rows], [wish.sampling], MAX_CHILDREN)[0].then(
                    partial(growth.unless_slow, growth.take)
                )
                for growth, wish, part in zip(growths, wishes, logits, strict=True)
            ]
        pairs = zip(growths, guesses, strict=True)
        return [one.then(partial(growth.unless_slow, growth.take_grown)) for growth, one in pairs]

    def _wanted(self, growths: list[_Growth]) -> int | None:
        wanted = 0
        for growth in growths:
            assert growth.rows
            masks, closers = growth.rows.masks or (), growth.rows.closers
            tokens = growth.past.likely.for_rows(masks, has_closers=any(closers))
            # A block's logits serve its later steps, whose masks are not known yet.
            if tokens is None or (masks and self.head.block):
                return None
            wanted |= tokens
        return wanted

    @torch.no_grad()
    def _probe(self) -> CostModel:
        """Times first steps for more and more trees, twice, since a busy moment may spoil one."""
        engine = self._engine
        sequence = Sequence(engine.cache)
        sequence.commit(0, [0, 0])
        sequence.reserve(0)
        seconds: defaultdict[int, list[float]] = defaultdict(list)
        try:
            engine.run([Chunk(sequence, 2)])
            if self.head.fault:
                raise RuntimeError(self.head.fault)
            for rows in 2 * _PROBED_ROWS[: 2 if self.head.block else None]:
                stems = [Stem.of(engine.cache, sequence, [], 0) for _ in range(rows)]
                started = time.perf_counter()
                logits = self.head.step({stem: [()] for stem in stems}, self._frequent)
                logits.argmax(1).tolist()  # which waits for the device
                seconds[rows].append(time.perf_counter() - started)
        finally:
            sequence.evict()
        return CostModel({rows: min(times) for rows, times in seconds.items()})


def try_head(
    engine: Engine, special_tokens: Iterable[int], parts: DeviceParts = NO_PARTS
) -> HeadDrafter | None:
    """Gives the drafter for the engine's head, if it has one that runs."""
    if not (head := engine.head):
        return None
    try:
        return HeadDrafter(engine, head, special_tokens, parts)
    except Exception as error:
        raise_if_fatal(error)
        warn_of_head(head.name, first_line(error))
        return None
