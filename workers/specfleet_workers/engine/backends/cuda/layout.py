"""Writes a batch as one array of integers, which is all that a tuned pass knows of it.

    header     the width, and the number of programs
    starts     for each row, and one more: how many partial results the rows before it have
    paths      for each row, which of its tile's paths it lies on
    positions  for each row
    programs   the attention kernel's work, with room for the most that the width can have
    rows       tokens, slots and logit rows
    lists      each sequence's page table, then the paths of each of its tiles

A tile is a few neighbouring rows of one sequence. A path has the slot of a node at each depth, from
the root's child down to one of the tile's rows, and then `NO_SLOT`. So a row finds its keys by
position, where they will lie once they are tokens.

Only the lists vary in length, so for one width the rest lies at fixed addresses.
"""

from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.engine.batch import Batch, Segment, Tensors
from specfleet_workers.engine.cache.pages import pages_for, slot_of

HEADER_SIZE = 2
# A program takes some parts of a tile's keys: the first part and the one past the last, the tile's
# first row, how many rows, how many of the sequence's keys are tokens, where its page table and the
# tile's paths begin, how many paths, and their length.
PROGRAM_SIZE = 9
NO_SLOT = -1
# Positions are dealt out to the parts in turn, a span at a time. Each part is summed by itself, and
# the parts are added in order, whether one program does it all or each has its own.
NUM_PARTS = 16
SPAN = 64


@dataclass(frozen=True)
class BatchLayout:
    """Where each part of a batch lies in the array, for one width."""

    width: int  # rows, with the padding
    num_logit_rows: int
    tile_rows: int
    # For each KV head. The longest sequences take them, or a GPU would wait for those.
    spare_programs: int

    @property
    def max_programs(self) -> int:
        return min(self.width + self.spare_programs, self.width * NUM_PARTS)

    @property
    def max_results(self) -> int:
        return min(self.width + self.spare_programs * self.tile_rows, self.width * NUM_PARTS)

    def max_size(self, max_context: int) -> int:
        """Gives the longest that the array can be, which is when every row is a sequence."""
        lists = pages_for(max_context + MAX_TREE_NODES) + MAX_TREE_NODES
        return self._lists_start + self.width * lists

    def write(self, batch: Batch) -> Tensor:
        """Writes the batch as such an array, on the host."""
        programs: list[int] = []
        starts = [0]
        row_paths: list[int] = []
        lists = array("q")
        for segment, shares in zip(batch.segments, self._share_parts(batch.segments), strict=True):
            pages_at = self._lists_start + len(lists)
            lists.extend(segment.pages[: pages_for(segment.num_keys)])
            starts += [starts[-1] + len(shares) * (row + 1) for row in range(segment.num_rows)]
            for row in range(segment.rows.start, segment.rows.stop, self.tile_rows):
                rows = range(row, min(row + self.tile_rows, segment.rows.stop))
                chosen, paths = _trace_paths(segment, rows)
                length = max(map(len, paths))
                places = pages_at, self._lists_start + len(lists), len(paths), length
                for parts in shares:
                    programs += *parts, row, len(rows), segment.num_tokens, *places
                row_paths += chosen
                for path in paths:
                    lists.extend(path + [NO_SLOT] * (length - len(path)))
        numbers = array("q", [self.width, len(programs) // PROGRAM_SIZE])
        for values, size, padding in (
            (starts, self.width + 1, starts[-1]),
            (row_paths, self.width, 0),
            (batch.positions, self.width, 0),
            (programs, self.max_programs * PROGRAM_SIZE, 0),
            (batch.tokens, self.width, 0),
            (batch.slots, self.width, batch.cache.capacity),  # the spare page
            (batch.logit_rows, self.num_logit_rows, 0),
        ):
            numbers.extend(values)
            numbers += array("q", [padding]) * (size - len(values))
        return torch.frombuffer(numbers + lists, dtype=torch.long)

    def tensors(self, numbers: Tensor) -> Tensors:
        """Gives the rows' numbers, as views of `numbers`."""
        positions = numbers[self._programs_start - self.width : self._programs_start]
        rows = numbers[self._rows_start : self._lists_start]
        tokens, slots, logit_rows = rows.split([self.width, self.width, self.num_logit_rows])
        return Tensors(tokens, positions, slots, logit_rows)

    def _share_parts(self, segments: list[Segment]) -> list[list[tuple[int, int]]]:
        """Gives the parts that each program of a segment's tiles takes: one, or else all."""
        shares: list[list[tuple[int, int]]] = [[] for _ in segments]
        spare = self.spare_programs
        for index, segment in sorted(enumerate(segments), key=lambda pair: -pair[1].num_keys):
            num_parts = min(-(-segment.num_keys // SPAN), NUM_PARTS)
            num_more = (num_parts - 1) * -(-segment.num_rows // self.tile_rows)
            if num_more <= spare:
                spare -= num_more
                shares[index] = [(part, part + 1) for part in range(num_parts)]
            else:
                shares[index] = [(0, num_parts)]
        return shares

    @property
    def _programs_start(self) -> int:
        return HEADER_SIZE + 3 * self.width + 1

    @property
    def _rows_start(self) -> int:
        return self._programs_start + self.max_programs * PROGRAM_SIZE

    @property
    def _lists_start(self) -> int:
        return self._rows_start + 2 * self.width + self.num_logit_rows


def _trace_paths(segment: Segment, rows: range) -> tuple[list[int], list[list[int]]]:
    """Gives the path of each row, and the fewest paths that hold them all. Any holds a token."""
    first_node_row = segment.rows.stop - len(segment.parents)
    paths: list[list[int]] = []
    path_of: dict[int, int] = {}  # by node
    for node in reversed(range(max(0, rows.start - first_node_row), rows.stop - first_node_row)):
        if node in path_of:
            continue
        slots = []
        above = node
        while above != ROOT:
            path_of[above] = len(paths)
            slots.append(slot_of(segment.pages, segment.num_tokens + above))
            above = segment.parents[above]
        paths.append(slots[::-1])
    return [path_of.get(row - first_node_row, 0) for row in rows], paths or [[]]
