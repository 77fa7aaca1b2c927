"""The memory that the sampling kernels work in, and their launches."""

from functools import partial

import torch
from torch import Tensor

from specfleet_common.drafting.shape import MAX_STEPS
from specfleet_workers.sampling.device.kernels import fields, picking, processing, trees, truncation
from specfleet_workers.sampling.device.table import RESULT_SIZE

_CHUNK = 4096  # of a row's logits, for one program


class Buffers:
    """Room for a table of `size` numbers, whose steps have up to `num_rows` rows.

    No method asks the host for anything, so a graph can replay them for any such table.
    """

    def __init__(self, vocab_size: int, device: torch.device, num_rows: int, size: int) -> None:
        self._vocab_size = vocab_size
        self._chunk = min(_CHUNK, _power_of_two(vocab_size))
        self._num_chunks = -(-vocab_size // self._chunk)
        floats = partial(torch.empty, dtype=torch.float32, device=device)
        self.numbers = torch.zeros(size, dtype=torch.long, device=device)  # a table with no rows
        self.logits = floats(num_rows, vocab_size)
        self.results = floats(MAX_STEPS * num_rows, RESULT_SIZE)
        self._scratch = floats(num_rows, fields.SCRATCH_SIZE.value)
        self._parts = floats(num_rows, self._num_chunks, fields.PART_SIZE.value)

    def sample(self, logits: Tensor) -> Tensor:
        """Gives the step's rows their results. Their float32 logits are processed in place."""
        num_chunks = self._num_chunks
        by_row = (len(logits),)
        by_chunk = (len(logits), num_chunks)
        inputs = self.numbers, logits, logits.stride(0)
        work = *inputs, self._scratch, self._parts
        options = {"chunk": self._chunk, "num_warps": 8, "enable_fp_fusion": False}
        block = _power_of_two(num_chunks)
        lanes = self._chunk // block  # so that the peaks of all lanes fit one chunk
        processing.weigh_closers[by_row](*inputs, self._scratch, **options)
        processing.process[by_chunk](*work, self._vocab_size, lanes=lanes, **options)
        truncation.find_floor[by_row](*work, num_chunks, lanes=lanes, **options)
        picking.score[by_chunk](*work, self._vocab_size, **options)
        picking.join[by_row](*inputs, self._parts, self.results, num_chunks, block, num_warps=1)
        return self.results

    def sample_and_walk(self, num_rows: int) -> Tensor:
        """Samples its own logits, and finds which rows the picks lead to."""
        self.sample(self.logits[:num_rows])
        trees.walk[(num_rows,)](self.numbers, self.results, num_warps=1)
        return self.results

    def next_step(self, tokens: Tensor) -> None:
        """Moves on to the table's next step, and writes the tokens of its rows."""
        trees.next_step[(1,)](self.numbers, self.results, tokens, block=128)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
