"""Heads that guess a token at a time, each from its parent's state and its own embedding."""

from abc import abstractmethod
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from specfleet_common.drafting.tree import TokenPath
from specfleet_workers.engine.batch import Attend, Batch
from specfleet_workers.engine.cache.pages import slot_of
from specfleet_workers.engine.head import Head, Stem
from specfleet_workers.engine.heads.attention import attend, by_head
from specfleet_workers.engine.transfer import upload

Asked = dict[Stem, list[TokenPath]]

# A stem's keys are copied with room for this many nodes, and again if it needs more.
_SPARE_KEYS = 32


@dataclass
class Memo:
    """What a chained head has worked out for one tree."""

    states: dict[TokenPath, Tensor] = field(default_factory=dict)  # after each node, in order
    keys: Any = None  # that its nodes attend to


class ChainedHead(Head):
    """A head whose root starts from the target's state, and each node from its parent's.

    A slot begins with that token's state, of `state_width` numbers.
    """

    state_width: int
    dtype: torch.dtype

    @abstractmethod
    def forward(self, asked: Asked, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Runs a row for each path. Gives the states after them, and the output layer's inputs."""

    @abstractmethod
    def logits(self, x: Tensor, wanted: int | None) -> Tensor:
        """Runs the output layer."""

    def step(self, asked: Asked, wanted: int | None, tokens: Tensor | None = None) -> Tensor:
        for stem in asked:
            stem.memo = stem.memo or Memo()
        # Forced tokens need no guess, but the nodes below them need their states.
        outputs: dict[tuple[Stem, TokenPath], Tensor] = {}
        while wave := {s: p for s, paths in asked.items() if (p := _next_up(s.memo, paths))}:
            rows = [(stem, path) for stem, paths in wave.items() for path in paths]
            before = torch.stack([self._state_before(stem, path) for stem, path in rows])
            ends = [path[-1] if path else stem.root for stem, path in rows]
            inputs = upload(ends, before.device) if tokens is None else tokens
            for row, state, output in zip(rows, *self.forward(wave, inputs, before), strict=True):
                row[0].memo.states[row[1]] = state
                outputs[row] = output
        last = [outputs[stem, path] for stem, paths in asked.items() for path in paths]
        return self.logits(torch.stack(last), wanted)

    def _state_before(self, stem: Stem, path: TokenPath) -> Tensor:
        if path:
            state: Tensor = stem.memo.states[path[:-1]]
            return state
        return stem.cache.head_slots[stem.slots[-1:], : self.state_width][0].to(self.dtype)


def _next_up(memo: Memo, paths: list[TokenPath]) -> list[TokenPath]:
    """Gives the first node on each path that has not been run."""
    starts = ((path[:size] for size in range(len(path) + 1)) for path in paths)
    firsts = (next((s for s in each if s not in memo.states), None) for each in starts)
    return list(dict.fromkeys(first for first in firsts if first is not None))


def row_spans(asked: Asked) -> list[slice]:
    """Finds where each stem's rows lie among those of all."""
    return [slice(*pair) for pair in pairwise(accumulate(map(len, asked.values()), initial=0))]


class LayerHead(ChainedHead):
    """A chained head of one layer, which attends to its own keys: EAGLE-3 and MTP.

    A token's key and value come from its embedding and the target's state before it. They follow
    the state in its slot. The first token has none.
    """

    head_dim: int
    window: int | None = None
    is_window_fixed: bool = False  # each node sees the text that its root sees, however deep

    @abstractmethod
    def states(self, hidden: Tensor) -> Tensor:
        """Makes the head's states of the target's."""

    @abstractmethod
    def keys(self, tokens: Tensor, states: Tensor, positions: Tensor) -> Tensor:
        """Gives the rows' `keys_and_values`."""

    @abstractmethod
    def layer(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """As `forward`."""

    def absorb(self, batch: Batch, hidden: Tensor) -> None:
        cache, rows = batch.cache, batch.tensors
        cache.write_head(rows.slots, 0, self.states(hidden))
        before = cache.head_slots[upload(_parent_slots(batch), cache.device), : self.state_width]
        stored = self.keys(rows.tokens, before.to(self.dtype), rows.positions)
        cache.write_head(rows.slots, self.state_width, stored)

    def forward(self, asked: Asked, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        positions = [stem.position + len(path) for stem, paths in asked.items() for path in paths]

        def attend_all(_: int, q: Tensor, k: Tensor, v: Tensor, scale: float, *__: Any) -> Tensor:
            stored = torch.cat([k, v]).transpose(0, 1).flatten(1)
            pairs = zip(asked.items(), row_spans(asked), strict=True)
            parts = (self._attend(*pair, q[:, rows], stored[rows], scale) for pair, rows in pairs)
            return torch.cat(list(parts))

        return self.layer(tokens, states, upload(positions, tokens.device), attend_all)

    def _attend(
        self, stem: Stem, paths: list[TokenPath], q: Tensor, stored: Tensor, scale: float
    ) -> Tensor:
        """Adds the keys of one tree's new nodes, and lets each see the text and its ancestors."""
        memo = stem.memo
        first = max(1, stem.position + 1 - (self.window or stem.position))
        count = stem.position - first
        nodes = [*memo.states, *paths]
        end = count + len(nodes)
        if memo.keys is None or len(memo.keys) < end:
            old = memo.keys
            if old is None:
                old = stem.cache.head_slots[:, self.state_width :][stem.slots[first:]]
            memo.keys = stored.new_empty((end + _SPARE_KEYS, stored.shape[1]))
            memo.keys[: len(old)] = old
        memo.keys[end - len(paths) : end] = stored
        visible = torch.ones((len(paths), end), dtype=torch.bool)
        visible[:, count:] = torch.tensor([[p[: len(n)] == n for n in nodes] for p in paths])
        if self.window and not self.is_window_fixed:
            ages = torch.cat([torch.arange(count, 0, -1), torch.tensor([-len(n) for n in nodes])])
            visible &= ages + torch.tensor([[len(path)] for path in paths]) < self.window
        mask = None if visible.all() else upload(visible, q.device)
        return attend(q, *by_head(memo.keys[:end], self.head_dim), scale, mask)


def _parent_slots(batch: Batch) -> list[int]:
    """Gives the slot of the token before each row's. The first token of all gets its own."""
    slots = []
    for segment in batch.segments:
        end = segment.num_tokens
        for key in range(segment.num_keys - segment.num_rows, segment.num_keys):
            # The root, which is -1, lies just before the first node.
            before = max(0, key - 1) if key < end else end + segment.parents[key - end]
            slots.append(slot_of(segment.pages, before))
    return slots
