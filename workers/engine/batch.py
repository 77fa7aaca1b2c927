"""Lays many sequences out as one row of tokens, with no padding."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from workers.engine.kv_cache import KVCache, runs_of, slot_of
from workers.engine.sequence import Sequence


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
    def num_logit_rows(self) -> int:
        """The root's row, if its token is in this chunk, and one for each node."""
        return (self.reaches_end and self.num_tokens > 0) + len(self.nodes)


@dataclass
class Segment:
    """One chunk's rows, and the keys that they attend to."""

    rows: slice
    runs: list[slice]
    key_positions: Tensor  # [keys]; the rows are the last of the keys
    visible: Tensor  # [rows, keys]
    masks: dict[int | None, Tensor | None] = field(default_factory=dict)  # by window


class Batch:
    def __init__(
        self,
        chunks: list[Chunk],
        cache: KVCache,
        windows: list[int | None],
        device: torch.device,
    ) -> None:
        self.cache = cache
        self.windows = windows
        self.segments: list[Segment] = []
        tokens: list[int] = []
        slots: list[int] = []
        logit_rows: list[int] = []
        positions = []
        for chunk in chunks:
            sequence, first_row = chunk.sequence, len(tokens)
            end = sequence.num_cached + chunk.num_tokens
            tokens += sequence.tokens[sequence.num_cached : end]
            tokens += (sequence.tree.tokens[node] for node in chunk.nodes)
            num_rows, num_keys = len(tokens) - first_row, end + chunk.nodes.stop
            slots += (slot_of(sequence.pages, i) for i in range(num_keys - num_rows, num_keys))
            logit_rows += range(len(tokens) - chunk.num_logit_rows, len(tokens))

            key_positions = torch.arange(num_keys)
            visible = torch.ones(num_rows, num_keys, dtype=torch.bool).tril_(num_keys - num_rows)
            if chunk.nodes:
                ancestry = torch.tensor(sequence.tree.ancestry())
                key_positions[end:] = end - 1 + ancestry.sum(1)
                visible[chunk.num_tokens :, end:] = ancestry[chunk.nodes.start :]
            positions.append(key_positions[-num_rows:])
            rows, runs = slice(first_row, len(tokens)), runs_of(sequence.pages, num_keys)
            self.segments.append(Segment(rows, runs, key_positions, visible))

        self.tokens = torch.tensor(tokens, device=device)
        self.positions = torch.cat(positions).to(device)
        self.slots = torch.tensor(slots, device=device)
        self.logit_rows = torch.tensor(logit_rows, dtype=torch.long, device=device)
