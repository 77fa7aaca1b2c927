"""Lays many sequences out as one row of tokens, with no padding."""

from dataclasses import dataclass, field
from functools import cached_property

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
        if not self.reaches_end:
            return range(0)
        return range(self.sequence.num_cached_nodes, len(self.sequence.tree))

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
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor


@dataclass
class Batch:
    cache: KVCache
    windows: list[int | None]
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
        sequence, nodes, first_row = chunk.sequence, chunk.nodes, len(self.tokens)
        tree, start = sequence.tree, sequence.num_cached
        end = start + chunk.num_tokens
        self.tokens += sequence.tokens[start:end] + tree.tokens[nodes.start : nodes.stop]
        self.positions += [*range(start, end), *(end - 1 + tree.depth(node) for node in nodes)]
        keys = range(end + nodes.stop)
        self.slots += (slot_of(sequence.pages, key) for key in keys[-chunk.num_rows :])
        rows = slice(first_row, len(self.tokens))
        self.logit_rows += range(rows.stop - chunk.num_logit_rows, rows.stop)
        self.segments.append(
            Segment(rows, len(keys), end, sequence.pages, tree.parents[: nodes.stop])
        )
