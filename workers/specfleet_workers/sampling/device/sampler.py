"""Samples on the device: as a graph on fixed buffers, or on new ones if a pass does not fit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specfleet_common.drafting.shape import MAX_STEPS
from specfleet_workers.engine.backends.cuda.graphs import Capture
from specfleet_workers.engine.transfer import Deferred, upload
from specfleet_workers.sampling.device.reading import Guesses, read_guesses, read_verdict
from specfleet_workers.sampling.device.table import (
    HEADER_SIZE,
    Row,
    Table,
    Wish,
    mask_size,
    write_table,
)
from specfleet_workers.sampling.logits import check_rows
from specfleet_workers.sampling.verification import Verdict

if TYPE_CHECKING:
    from specfleet_workers.sampling.device.buffers import Buffers

# Runs one level of the wishes' shapes, by its number: `next_step`, a model, and then sampling.
RunLevel = Callable[["Buffers", int], object]

_MIN_ROWS = 256
# Room for the requests' settings and listed tokens, of which each takes three numbers.
_SPARE_NUMBERS = 2**20


class DeviceSampler:
    """Samples requests of any settings at once, but for those under `rejection`.

    It has a graph for each of `widths`. Its buffers serve one table at a time: work is queued in
    order, so a copy of the results that is queued before the next table is safe.
    """

    def __init__(
        self, vocab_size: int, device: torch.device, widths: Sequence[int], capture: Capture
    ) -> None:
        # Triton comes only with torch's CUDA build.
        from specfleet_workers.sampling.device.buffers import Buffers

        self.vocab_size = vocab_size
        self.device = device
        self.widths = sorted(widths)
        self.max_rows = max([_MIN_ROWS, *widths])
        self._allocate = partial(Buffers, vocab_size, device)
        size = HEADER_SIZE + self.max_rows * (MAX_STEPS * len(Row) + 2 * mask_size(vocab_size))
        self.fixed = self._allocate(self.max_rows, size + _SPARE_NUMBERS)
        self._graphs = {
            width: capture(partial(self.fixed.sample_and_walk, width)) for width in self.widths
        }

    def verify(self, wishes: Sequence[Wish], logits: Sequence[Tensor]) -> list[Deferred[Verdict]]:
        """As `verification.verify`. A wish's rows are its tree's: the root's, then each node's."""
        table, buffers = self._begin(wishes, logits)
        tensors = [_copy_results(table, buffers)]
        counts = [wish.sampling.top_logprobs for wish in wishes]
        if most := max(count or 0 for count in counts):
            top = buffers.logits[: table.counts[0]].topk(min(most, self.vocab_size))
            tensors += top.indices, top.values
        return [
            Deferred(tensors, partial(read_verdict, count), slice(places[0], places[-1] + 1))
            for count, places in zip(counts, table.places, strict=True)
        ]

    def guess(
        self, wishes: Sequence[Wish], logits: Sequence[Tensor], run_level: RunLevel | None = None
    ) -> list[Deferred[Guesses]]:
        """Gives the guesses at each wish's rows, and at the nodes of its shape."""
        table, buffers = self._begin(wishes, logits)
        for level in range(len(table.counts) - 1):
            assert run_level
            run_level(buffers, level)
        results = [_copy_results(table, buffers)]
        return [
            Deferred(results, partial(read_guesses, wish, places))
            for wish, places in zip(wishes, table.places, strict=True)
        ]

    def sample(self, buffers: "Buffers", logits: Sequence[Tensor]) -> None:
        """Samples the step that the buffers' table has come to."""
        if any(part.shape[1] != self.vocab_size for part in logits):
            raise ValueError(f"logits are not {self.vocab_size} wide")  # `cat` would resize
        num_rows = sum(map(len, logits))
        torch.cat(list(logits), out=buffers.logits[:num_rows])
        fitting = (graph for width, graph in self._graphs.items() if num_rows <= width)
        if buffers is self.fixed and (graph := next(fitting, None)):
            graph()
        else:
            buffers.sample_and_walk(num_rows)

    def _begin(self, wishes: Sequence[Wish], logits: Sequence[Tensor]) -> tuple[Table, "Buffers"]:
        """Samples the rows that the host has asked for, which are the table's first step."""
        check_rows(logits, [wish.rows for wish in wishes])
        table = write_table(wishes, self.vocab_size)
        size = len(table.numbers)
        buffers = self.fixed
        if size > len(buffers.numbers) or max(table.counts) > self.max_rows:
            buffers = self._allocate(max(table.counts), size)
        buffers.numbers[:size].copy_(upload(table.numbers, self.device))
        self.sample(buffers, logits)
        return table, buffers


def _copy_results(table: Table, buffers: "Buffers") -> Tensor:
    return buffers.results[: sum(table.counts)].clone()
