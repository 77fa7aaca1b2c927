"""A draft model's loop: one graph takes a level's tokens, runs the model and ranks the next.

The host knows a level's place in the tree, though not its tokens. So it lays each level out while
the device still works on the one before.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specfleet_common.drafting.shape import Ranks, Shape
from specfleet_common.drafting.tree import ROOT, TokenPath
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.engine.backends.cuda.graphs import Capture, Forward
from specfleet_workers.engine.backends.cuda.tiers import Tier
from specfleet_workers.engine.batch import Batch, Chunk
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.transfer import Deferred
from specfleet_workers.sampling.device.reading import Guesses
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.device.table import Wish

if TYPE_CHECKING:
    from specfleet_workers.sampling.device.buffers import Buffers


class ModelLoop:
    """Grows shapes behind a drafter's pass. It captures a step for each of the model's tiers."""

    def __init__(
        self, cache: KVCache, tiers: list[Tier], sampler: DeviceSampler, capture: Capture
    ) -> None:
        self.widths = [tier.layout.width for tier in tiers]
        self._cache = cache
        self._sampler = sampler
        self._steps: list[tuple[Tier, Forward]] = []
        sampler.fixed.numbers.zero_()  # a table with no rows, since capturing runs the step
        for tier in reversed(tiers):  # the others then fit in the memory of the widest
            tier.fill(Batch(cache))
            self._steps.insert(0, (tier, capture(partial(_step, tier, tier.run, sampler.fixed))))

    @staticmethod
    def reserve(sequence: Sequence, shape: Shape) -> Shape:
        """Takes free pages for as many of the levels as it can, and gives those levels."""
        while shape:
            size = len(sequence.tree) + sum(map(len, shape))
            if size <= MAX_TREE_NODES and sequence.reserve(size):
                break
            shape = shape[:-1]
        return shape

    @torch.no_grad()
    def guess(
        self, sequences: list[Sequence], wishes: list[Wish], logits: list[Tensor]
    ) -> list[Deferred[Guesses]]:
        """As `DeviceSampler.guess`. A wish's first row must be a leaf, and its shape reserved.

        A sequence gets the new nodes, with their KV, only when its guesses are finished.
        """
        pairs = list(zip(sequences, wishes, strict=True))
        stand_ins = [_StandIn.of(sequence, wish) for sequence, wish in pairs if wish.shape]
        guesses = self._sampler.guess(wishes, logits, partial(self._run_level, stand_ins))
        return [one.then(partial(_keep, *pair)) for one, pair in zip(guesses, pairs, strict=True)]

    def _run_level(self, stand_ins: list["_StandIn"], buffers: "Buffers", level: int) -> None:
        batch = Batch(self._cache)
        for stand_in in stand_ins:
            stand_in.add_level(level, batch)
        tier, graph = next(one for one in self._steps if len(batch.tokens) <= one[0].layout.width)
        tier.fill(batch)
        if buffers is self._sampler.fixed:
            graph()
        else:
            _step(tier, tier.forward, buffers)


@dataclass(frozen=True)
class _StandIn:
    """A copy of a sequence, on the same pages, whose new nodes carry ranks in place of tokens."""

    sequence: Sequence
    shape: Shape
    nodes: dict[Ranks, int]

    @classmethod
    def of(cls, sequence: Sequence, wish: Wish) -> "_StandIn":
        twin = copy(sequence)
        twin.tree = sequence.tree.subtree(range(len(sequence.tree)))
        return cls(twin, wish.shape, {(): _find_node(sequence, tuple(wish.rows.paths[0]))})

    def add_level(self, level: int, batch: Batch) -> None:
        if level < len(self.shape):
            tree = self.sequence.tree
            for ranks in self.shape[level]:
                self.nodes[ranks] = tree.add(self.nodes[ranks[:-1]], ranks[-1])
            batch.add(Chunk(self.sequence, 0))
            self.sequence.num_cached_nodes = len(tree)


def _step(tier: Tier, forward: Callable[[], Tensor], buffers: "Buffers") -> Tensor:
    buffers.next_step(tier.layout.tensors(tier.numbers).tokens)
    return buffers.sample(forward().float().contiguous())


def _keep(sequence: Sequence, wish: Wish, guesses: Guesses) -> Guesses:
    """Adds the nodes that the device has run to the sequence, in the order of their slots."""
    paths = list(guesses)[len(wish.rows.paths) :]
    if paths:
        first = tuple(wish.rows.paths[0])
        nodes = {first: _find_node(sequence, first)}
        for path in paths:
            nodes[path] = sequence.tree.add(nodes[path[:-1]], path[-1])
        sequence.advance(0, len(paths))
    return guesses


def _find_node(sequence: Sequence, path: TokenPath) -> int:
    return sequence.tree.follow(path)[-1] if path else ROOT
