"""Writes a batch as one array of integers, which is all that a tuned pass knows of it.

    header    the width, the real rows, the programs, and the parts that a tile's keys are split in
    tiles     room for one a row
    rows      tokens, positions, slots and logit rows, each padded to the width
    lists     each sequence's page table, then its nodes

Only the lists vary in length, so for one width the rest lies at fixed addresses.
"""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from common.tree import MAX_NODES, ROOT
from workers.engine.batch import Batch, Tensors
from workers.engine.pages import pages_for

HEADER_SIZE = 4
# A tile is a few neighbouring rows of one sequence: its first row, how many, the first one's place
# among the sequence's keys, how many of those keys are tokens, and where its two lists begin.
TILE_SIZE = 6
# A node: its depth, its number in a depth-first walk, and the first number past its subtree.
NODE_SIZE = 3
MAX_PARTS = 16


@dataclass(frozen=True)
class Layout:
    width: int  # rows, with the padding
    num_logit_rows: int
    tile_rows: int
    # For each KV head. A pass of fewer tiles splits their keys, or most of a GPU would idle.
    wanted_programs: int

    @property
    def max_parts(self) -> int:
        return self._wanted_parts(-(-self.width // self.tile_rows))

    @property
    def max_programs(self) -> int:
        return max(self.width, min(self.wanted_programs, self.width * self.max_parts))

    def max_size(self, max_context: int) -> int:
        """Every row may be a sequence of its own."""
        lists = pages_for(max_context + MAX_NODES) + NODE_SIZE * MAX_NODES
        return self._lists_start + self.width * lists

    def write(self, batch: Batch) -> Tensor:
        """On the host."""
        tiles: list[int] = []
        lists = array("q")
        for segment in batch.segments:
            pages_at = self._lists_start + len(lists)
            lists.extend(segment.pages[: pages_for(segment.num_keys)])
            nodes_at = self._lists_start + len(lists)
            lists.extend(_describe_nodes(segment.parents))
            end = segment.rows.stop
            for row in range(segment.rows.start, end, self.tile_rows):
                tiles += row, min(self.tile_rows, end - row), segment.num_keys - (end - row)
                tiles += segment.num_tokens, pages_at, nodes_at
        num_tiles = len(tiles) // TILE_SIZE
        num_parts = min(self._wanted_parts(num_tiles), self.max_parts)
        numbers = array("q", [self.width, len(batch.tokens), num_tiles * num_parts, num_parts])
        for values, size, padding in (
            (tiles, self.width * TILE_SIZE, 0),
            (batch.tokens, self.width, 0),
            (batch.positions, self.width, 0),
            (batch.slots, self.width, batch.cache.spare_slot),
            (batch.logit_rows, self.num_logit_rows, 0),
        ):
            numbers.extend(values + [padding] * (size - len(values)))
        return torch.frombuffer(numbers + lists, dtype=torch.long)

    def tensors(self, numbers: Tensor) -> Tensors:
        """Views of `numbers`."""
        rows = numbers[HEADER_SIZE + self.width * TILE_SIZE : self._lists_start]
        return Tensors(*rows.split([self.width] * 3 + [self.num_logit_rows]))

    def _wanted_parts(self, num_tiles: int) -> int:
        return max(1, min(self.wanted_programs // max(1, num_tiles), MAX_PARTS))

    @property
    def _lists_start(self) -> int:
        return HEADER_SIZE + self.width * (TILE_SIZE + 3) + self.num_logit_rows


def _describe_nodes(parents: list[int]) -> list[int]:
    """A node sees another if its own number lies within the other's subtree."""
    sizes = [1] * len(parents)
    for node, parent in reversed(list(enumerate(parents))):
        if parent != ROOT:
            sizes[parent] += sizes[node]
    described: list[int] = []
    depths, next_numbers = {ROOT: 0}, {ROOT: 0}  # the latter, for each node's next child
    for node, parent in enumerate(parents):
        number, depths[node] = next_numbers[parent], depths[parent] + 1
        next_numbers[parent], next_numbers[node] = number + sizes[node], number + 1
        described += depths[node], number, number + sizes[node]
    return described
