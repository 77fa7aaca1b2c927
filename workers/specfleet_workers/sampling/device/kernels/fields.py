"""Where the kernels find their numbers, as Triton's constants."""

from collections.abc import Callable, Iterable
from typing import Any

import triton
import triton.language as tl

from specfleet_workers.sampling.device import table

jit: Callable[[Callable[..., Any]], Any] = triton.jit


def _constants(numbers: Iterable[int]) -> list[Any]:
    return [tl.constexpr(int(number)) for number in numbers]


FIRST, COUNT, STEP, COUNTS = _constants(table.Header)
HEADER_SIZE = tl.constexpr(table.HEADER_SIZE)
TOKEN, PARENT, RANK, NOISE_KEY, IS_EARLY, SETTINGS, MASK, CLOSERS = _constants(table.Row)
ROW_SIZE = tl.constexpr(len(table.Row))
WIDTH, TOP_K, PENALISES, NUM_LISTED = _constants(table.Settings)[:4]
TEMPERATURE, TOP_P, MIN_P_MARGIN, REPETITION, FREQUENCY, PRESENCE = _constants(table.Settings)[4:]
SETTINGS_SIZE = tl.constexpr(len(table.Settings))
TOKENS, CHANCES, PEAK, LOG_TOTAL, CHOSEN, IS_REACHED = _constants(table.Result)
RESULT_SIZE = tl.constexpr(table.RESULT_SIZE)

# What a chunk leaves for its row: the peak and total of its logits, the total of its scores, and
# its best scores and their tokens.
PART_PEAK, PART_TOTAL, PART_SCORE_TOTAL, PART_SCORES, PART_TOKENS = _constants((0, 1, 2, 3, 6))
PART_SIZE = tl.constexpr(9)
# A row's scratch: what is added to its closers, its floor, and the logits that may be the floor.
SHIFT, FLOOR, SHORTLIST = _constants((0, 1, 16))
SCRATCH_SIZE = tl.constexpr(16 + 8192)

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-(2.0**127))  # below any logit, and still a number


@jit
def find_row(numbers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives the number of this program's row, and where the row lies."""
    index = tl.load(numbers + FIRST) + tl.program_id(0)
    return index, numbers + HEADER_SIZE + index * ROW_SIZE


@jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float64, bitcast=True).to(tl.float32)
