"""Follows a tree as far as it carries the picks, or grows it by a level."""

import triton.language as tl

from specfleet_workers.sampling.device.kernels.fields import (
    COUNT,
    COUNTS,
    FIRST,
    HEADER_SIZE,
    IS_REACHED,
    PARENT,
    RANK,
    RESULT_SIZE,
    ROW_SIZE,
    STEP,
    TOKEN,
    TOKENS,
    find_row,
    jit,
)


@jit
def walk(numbers: tl.tensor, results: tl.tensor) -> None:
    """Finds whether a row is reached: every row above has picked the token that leads there."""
    if tl.program_id(0) >= tl.load(numbers + COUNT):
        return
    index, _ = find_row(numbers)
    rows = numbers + HEADER_SIZE
    is_reached = tl.full((), 1.0, tl.float32)
    node = index
    while tl.load(rows + node * ROW_SIZE + PARENT) >= 0:
        token = tl.load(rows + node * ROW_SIZE + TOKEN)
        node = tl.load(rows + node * ROW_SIZE + PARENT)
        # An ancestor that lies after its row was not sampled, and has no result.
        pick = tl.load(results + node * RESULT_SIZE + TOKENS, node < index, -1.0).to(tl.int64)
        is_reached = tl.where(pick == token, is_reached, 0.0)
    tl.store(results + index * RESULT_SIZE + IS_REACHED, is_reached)


@jit
def next_step(
    numbers: tl.tensor, results: tl.tensor, tokens: tl.tensor, block: tl.constexpr
) -> None:
    """Moves on to the next step's rows, and gives each its parent's guess of its rank."""
    first = tl.load(numbers + FIRST) + tl.load(numbers + COUNT)
    step = tl.load(numbers + STEP) + 1
    count = tl.load(numbers + COUNTS + step, step < HEADER_SIZE - COUNTS, 0)
    tl.debug_barrier()  # every thread has read the header before one writes it
    tl.store(numbers + FIRST, first)
    tl.store(numbers + COUNT, count)
    tl.store(numbers + STEP, step)
    for start in range(0, count.to(tl.int32), block):
        places = start + tl.arange(0, block)
        is_there = places < count
        rows = numbers + HEADER_SIZE + (first + places) * ROW_SIZE
        guesses = results + tl.load(rows + PARENT, is_there, 0) * RESULT_SIZE + TOKENS
        token = tl.load(guesses + tl.load(rows + RANK, is_there, 0), is_there, 0.0).to(tl.int64)
        tl.store(rows + TOKEN, token, is_there)
        tl.store(tokens + places, token, is_there)
