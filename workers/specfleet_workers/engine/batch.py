"""The input of a pass, with many sequences as one row of tokens, and the types that take it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from specfleet_common.model.layer_states import PagedState
from specfleet_workers.engine.cache.kv_cache import KVCache, Moves
from specfleet_workers.engine.cache.pages import runs_of, slot_of
from specfleet_workers.engine.cache.recurrence import Walk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.transfer import upload


@dataclass(frozen=True)
class Chunk:
    """A sequence's part in a pass: its next uncached tokens and, after the last, its new nodes."""

    sequence: Sequence
    num_tokens: int

    @property
    def reaches_end(self) -> bool:
        return self.num_tokens == self.sequence.num_uncached

    @property
    def nodes(self) -> range:
        uncached = range(self.sequence.num_cached_nodes, len(self.sequence.tree))
        return uncached if self.reaches_end else range(0)

    @property
    def num_rows(self) -> int:
        return self.num_tokens + len(self.nodes)

    @property
    def num_logit_rows(self) -> int:
        """Its last rows: those that are scored, or the root's if it is here and each node's."""
        if (first := self.sequence.first_scored) is not None:
            return max(0, self.sequence.num_cached + self.num_tokens - first)
        return (self.reaches_end and self.num_tokens > 0) + len(self.nodes)


@dataclass
class Segment:
    """One chunk's rows, and its keys: `num_tokens` tokens, then nodes. The rows are the last."""

    rows: slice
    num_keys: int
    num_tokens: int
    pages: list[int]
    parents: list[int]  # of its nodes
    masks: dict[PagedState, Tensor | None] = field(default_factory=dict)  # by the kind of layer

    @property
    def num_rows(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @cached_property
    def runs(self) -> list[slice]:
        return runs_of(self.pages, self.num_keys)


@dataclass(frozen=True)
class Taps:
    """The hidden states that a pass gives besides its logits, as `HeadCard.taps` numbers them."""

    layers: tuple[int, ...] = ()
    all_rows: bool = True  # or only those with logits, which lets the others leave a pass early
    norms_last: bool = True  # or the state after the last layer is taken before the final norm


@dataclass(frozen=True)
class Tensors:
    """A batch's lists of numbers, on the device, and the walks of its recurrent layers."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    walks: list[Walk] = field(default_factory=list)
    tapped: list[Tensor] = field(default_factory=list)  # which the model sets: [rows, width] each


@dataclass
class Batch:
    """The input of one pass: the rows of all its chunks, end to end, on the host."""

    cache: KVCache
    moves: Moves = field(default_factory=lambda: ([], []))  # made in the cache just before it
    segments: list[Segment] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)
    walks: list[Walk] = field(default_factory=list)  # one a segment, or none
    wanted_tokens: int | None = None  # by any of its sequences; None is all
    hidden: Tensor | None = None  # which the decoder sets: the tapped states, side by side

    @cached_property
    def tensors(self) -> Tensors:
        parts = self.tokens, self.positions, self.slots, self.logit_rows
        joined = upload([number for part in parts for number in part], self.cache.device)
        tokens, positions, slots, logit_rows = joined.split([len(part) for part in parts])
        return Tensors(tokens, positions, slots, logit_rows, self.walks)

    def add(self, chunk: Chunk) -> None:
        sequence, nodes = chunk.sequence, chunk.nodes
        tree = sequence.tree
        start, end = sequence.num_cached, sequence.num_cached + chunk.num_tokens
        rows = slice(len(self.tokens), len(self.tokens) + chunk.num_rows)
        self.tokens += sequence.tokens[start:end] + tree.tokens[nodes.start : nodes.stop]
        depths = tree.depths()[nodes.start : nodes.stop]
        self.positions += [*range(start, end), *(end - 1 + depth for depth in depths)]
        keys = range(end + nodes.stop)
        self.slots += (slot_of(sequence.pages, key) for key in keys[-chunk.num_rows :])
        self.logit_rows += range(rows.stop - chunk.num_logit_rows, rows.stop)
        before = self.wanted_tokens if self.segments else 0
        wanted = sequence.wanted_tokens
        self.wanted_tokens = None if before is None or wanted is None else before | wanted
        parents = tree.parents[: nodes.stop]
        self.segments.append(Segment(rows, len(keys), end, sequence.pages, parents))
        if sequence.recurrence:
            self.walks.append(sequence.recurrence.walk(end, parents, rows))

    def keep_hidden(self, tapped: list[Tensor]) -> None:
        """Copies the states that a model has tapped, but for any rows of padding."""
        if tapped:
            self.hidden = torch.cat([states[: len(self.tokens)] for states in tapped], 1)

    def to_message(self) -> list[Any]:
        """Gives the batch as plain lists, for another rank."""
        segments = [
            (s.rows.start, s.rows.stop, s.num_keys, s.num_tokens, s.pages, s.parents)
            for s in self.segments
        ]
        return [self.moves, segments, self.tokens, self.positions, self.slots, self.logit_rows]

    @classmethod
    def from_message(cls, message: list[Any], cache: KVCache) -> "Batch":
        """Rebuilds the leader's batch, and makes its moves in this rank's cache."""
        moves, described, *rows = message
        cache.move(*moves)
        segments = [Segment(slice(start, stop), *rest) for start, stop, *rest in described]
        return cls(cache, cache.settle(), segments, *rows)


# Takes a layer's index, its queries [heads, rows, dim], its keys and values [kv heads, rows, dim],
# the scale, the soft cap, and the sinks [heads]: for each, the score of a key that has no value.
# Writes the KV to the cache, unless it is given the cache's own pools. Gives [rows, heads, dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float, float | None, Tensor | None], Tensor]

# A pass in torch's operations, which gives [logit rows, vocabulary]. It knows nothing of its batch
# but these two arguments, so that a graph can replay it.
Model = Callable[[Tensors, Attend], Tensor]

# Runs a batch through a model and writes its KV. Gives [logit rows, vocabulary].
Decoder = Callable[[Batch], Tensor]

# Gives packed weights their cache, which can be sized only once they have taken their memory.
MakeDecoder = Callable[[KVCache], Decoder]
