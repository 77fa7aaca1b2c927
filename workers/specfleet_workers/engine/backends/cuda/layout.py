"""Writes a batch as one array of integers, which is all that a tuned pass knows of it.

    header    the width, and the number of programs
    starts    for each row, and one more: how many partial results the rows before it have
    programs  the attention kernel's work, with room for the most that the width can have
    rows      tokens, positions, slots and logit rows, each padded to the width
    lists     each sequence's page table, then its nodes

Only the lists vary in length, so for one width the rest lies at fixed addresses.
"""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.engine.batch import Batch, Tensors
from specfleet_workers.engine.cache.pages import pages_for

HEADER_SIZE = 2
# A program takes one part of the keys of a tile, which is a few neighbouring rows of one sequence:
# the part's number, the tile's first row, how many rows, the first one's place among the sequence's
# keys, how many of those keys are tokens, and where the sequence's two lists begin.
PROGRAM_SIZE = 7
# A node: its depth, its number in a depth-first walk, and the first number past its subtree.
NODE_SIZE = 3
MAX_PARTS = 16
_MIN_PART_KEYS = 64


@dataclass(frozen=True)
class BatchLayout:
    """Where each part of a batch lies in the array, for one width."""

    width: int  # rows, with the padding
    num_logit_rows: int
    tile_rows: int
    # For each KV head. Tiles share them out by their keys, or a GPU would wait for the longest.
    spare_programs: int

    @property
    def max_programs(self) -> int:
        return min(self.width + self.spare_programs, self.width * MAX_PARTS)

    @property
    def max_results(self) -> int:
        return min(self.width + self.spare_programs * self.tile_rows, self.width * MAX_PARTS)

    def max_size(self, max_context: int) -> int:
        """Gives the longest that the array can be, which is when every row is a sequence."""
        lists = pages_for(max_context + MAX_TREE_NODES) + NODE_SIZE * MAX_TREE_NODES
        return self._lists_start + self.width * lists

    def write(self, batch: Batch) -> Tensor:
        """Writes the batch as such an array, on the host."""
        programs: list[int] = []
        starts = [0]
        lists = array("q")
        all_keys = sum(s.num_keys * -(-s.num_rows // self.tile_rows) for s in batch.segments)
        for segment in batch.segments:
            pages_at = self._lists_start + len(lists)
            lists.extend(segment.pages[: pages_for(segment.num_keys)])
            nodes_at = self._lists_start + len(lists)
            lists.extend(_describe_nodes(segment.parents))
            num_parts = min(
                1 + self.spare_programs * segment.num_keys // all_keys,
                -(-segment.num_keys // _MIN_PART_KEYS),
                MAX_PARTS,
            )
            starts += [starts[-1] + num_parts * (row + 1) for row in range(segment.num_rows)]
            end = segment.rows.stop
            for row in range(segment.rows.start, end, self.tile_rows):
                tile = row, min(self.tile_rows, end - row), segment.num_keys - (end - row)
                for part in range(num_parts):
                    programs += part, *tile, segment.num_tokens, pages_at, nodes_at
        numbers = array("q", [self.width, len(programs) // PROGRAM_SIZE])
        for values, size, padding in (
            (starts, self.width + 1, starts[-1]),
            (programs, self.max_programs * PROGRAM_SIZE, 0),
            (batch.tokens, self.width, 0),
            (batch.positions, self.width, 0),
            (batch.slots, self.width, batch.cache.capacity),  # the spare page
            (batch.logit_rows, self.num_logit_rows, 0),
        ):
            numbers.extend(values)
            numbers += array("q", [padding]) * (size - len(values))
        return torch.frombuffer(numbers + lists, dtype=torch.long)

    def tensors(self, numbers: Tensor) -> Tensors:
        """Gives the rows' numbers, as views of `numbers`."""
        rows = numbers[self._rows_start : self._lists_start]
        return Tensors(*rows.split([self.width] * 3 + [self.num_logit_rows]))

    @property
    def _rows_start(self) -> int:
        return HEADER_SIZE + self.width + 1 + self.max_programs * PROGRAM_SIZE

    @property
    def _lists_start(self) -> int:
        return self._rows_start + 3 * self.width + self.num_logit_rows


def _describe_nodes(parents: list[int]) -> list[int]:
    """Gives each node's three numbers. A node sees those whose subtree its number lies in."""
    sizes = [1] * len(parents)
    for node, parent in reversed(list(enumerate(parents))):
        if parent != ROOT:
            sizes[parent] += sizes[node]
    described: list[int] = []
    depths = {ROOT: 0}
    next_numbers = {ROOT: 0}  # for each node's next child
    for node, parent in enumerate(parents):
        depths[node] = depths[parent] + 1
        number = next_numbers[parent]
        next_numbers[parent], next_numbers[node] = number + sizes[node], number + 1
        described += depths[node], number, number + sizes[node]
    return described
