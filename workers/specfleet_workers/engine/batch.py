"""The input of a pass, with many sequences as one row of tokens, and the types that take it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from specfleet_workers.engine.cache.kv_cache import KVCache, Moves
from specfleet_workers.engine.cache.pages import runs_of, slot_of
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
        """The root's row, if its token is in this chunk, and one for each node."""
        return (self.reaches_end and self.num_tokens > 0) + len(self.nodes)


@dataclass
class Segment:
    """One chunk's rows, and its keys: `num_tokens` tokens, then nodes. The rows are the last."""

    rows: slice
    num_keys: int
    num_tokens: int
    pages: list[int]
    parents: list[int]  # of its nodes
    masks: dict[int | None, Tensor | None] = field(default_factory=dict)  # by window

    @property
    def num_rows(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @cached_property
    def runs(self) -> list[slice]:
        return runs_of(self.pages, self.num_keys)


@dataclass(frozen=True)
class Tensors:
    """A batch's lists of numbers, on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor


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

    @cached_property
    def tensors(self) -> Tensors:
        parts = self.tokens, self.positions, self.slots, self.logit_rows
        joined = upload([number for part in parts for number in part], self.cache.device)
        return Tensors(*joined.split([len(part) for part in parts]))

    def add(self, chunk: Chunk) -> None:
        sequence, nodes = chunk.sequence, chunk.nodes
        tree = sequence.tree
        start, end = sequence.num_cached, sequence.num_cached + chunk.num_tokens
        rows = slice(len(self.tokens), len(self.tokens) + chunk.num_rows)
        self.tokens += sequence.tokens[start:end] + tree.tokens[nodes.start : nodes.stop]
        self.positions += [*range(start, end), *(end - 1 + tree.depth(node) for node in nodes)]
        keys = range(end + nodes.stop)
        self.slots += (slot_of(sequence.pages, key) for key in keys[-chunk.num_rows :])
        self.logit_rows += range(rows.stop - chunk.num_logit_rows, rows.stop)
        self.segments.append(
            Segment(rows, len(keys), end, sequence.pages, tree.parents[: nodes.stop])
        )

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
# the scale and the soft cap. Writes the KV to the cache, and gives [rows, heads, dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float, float | None], Tensor]

# A pass in torch's operations, which gives [logit rows, vocabulary]. It knows nothing of its batch
# but these two arguments, so that a graph can replay it.
Model = Callable[[Tensors, Attend], Tensor]

# Runs a batch through a model and writes its KV. Gives [logit rows, vocabulary].
Decoder = Callable[[Batch], Tensor]
