"""All that comes before temperature: masks, `min_tokens`, bias and penalties."""

import triton.language as tl

from specfleet_workers.sampling.device import listing
from specfleet_workers.sampling.device.kernels.fields import (
    CLOSERS,
    COUNT,
    FREQUENCY,
    HEADER_SIZE,
    INF,
    IS_EARLY,
    LOWEST,
    MASK,
    NUM_LISTED,
    PARENT,
    PART_PEAK,
    PART_SIZE,
    PART_TOTAL,
    PENALISES,
    PRESENCE,
    REPETITION,
    ROW_SIZE,
    SCRATCH_SIZE,
    SETTINGS,
    SETTINGS_SIZE,
    SHIFT,
    SHORTLIST,
    TOKEN,
    TOP_K,
    WIDTH,
    as_float,
    find_row,
    jit,
)

_IS_END = tl.constexpr(listing.IS_END)
_ONE_USE = tl.constexpr(listing.ONE_USE)


@jit
def _read_bits(words: tl.tensor, ids: tl.tensor, is_there: tl.tensor) -> tl.tensor:
    return (tl.load(words + (ids >> 6), is_there, 0) >> (ids & 63).to(tl.int64)) & 1 != 0


@jit
def _add_to_total(
    peak: tl.tensor, total: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Takes more values into a sum of exponentials, which is held relative to their peak."""
    new_peak = tl.maximum(peak, tl.max(values))
    return new_peak, total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak))


@jit
def weigh_closers(
    numbers: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    chunk: tl.constexpr,
) -> None:
    """Finds what keeps a row's closers at the probability that they have without its mask."""
    if tl.program_id(0) >= tl.load(numbers + COUNT):
        return
    _, row = find_row(numbers)
    if tl.load(row + CLOSERS) >= 0:
        place = tl.program_id(0).to(tl.int64)
        width = tl.load(numbers + tl.load(row + SETTINGS) + WIDTH).to(tl.int32)
        peak = tl.full((), LOWEST, tl.float32)
        total = tl.full((), 0, tl.float32)
        kept_peak = peak
        kept_total = total
        for start in range(0, width, chunk):
            ids = start + tl.arange(0, chunk)
            closes = _read_bits(numbers + tl.load(row + CLOSERS), ids, ids < width)
            is_allowed = _read_bits(numbers + tl.load(row + MASK), ids, ids < width)
            x = tl.load(logits + place * stride + ids, ids < width, -INF)
            x = tl.where(closes, -INF, x)
            peak, total = _add_to_total(peak, total, x)
            kept = tl.where(is_allowed, x, -INF)
            kept_peak, kept_total = _add_to_total(kept_peak, kept_total, kept)
        shift = (kept_peak + tl.log(kept_total)) - (peak + tl.log(total))
        tl.store(scratch + place * SCRATCH_SIZE + SHIFT, tl.where(kept_total > 0, shift, 0.0))


@jit
def _look_up(settings: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives the marks and the bias of these tokens, by bisecting the request's list."""
    count = tl.load(settings + NUM_LISTED).to(tl.int32)
    listed = settings + SETTINGS_SIZE
    places = ids * 0
    size = count
    while size > 1:
        half = size // 2
        places = tl.where(tl.load(listed + places + half) <= ids, places + half, places)
        size -= half
    is_listed = tl.load(listed + places, places < count, -1) == ids
    marks = tl.load(listed + count + places, is_listed, 0).to(tl.int32)
    return marks, as_float(tl.load(listed + 2 * count + places, is_listed, 0))


@jit
def _penalise(
    x: tl.tensor,
    ids: tl.tensor,
    marks: tl.tensor,
    rows: tl.tensor,
    node: tl.tensor,
    settings: tl.tensor,
) -> tl.tensor:
    counts = marks // _ONE_USE
    while tl.load(rows + node * ROW_SIZE + PARENT) >= 0:
        counts += (ids == tl.load(rows + node * ROW_SIZE + TOKEN)).to(tl.int32)
        node = tl.load(rows + node * ROW_SIZE + PARENT)
    repetition = as_float(tl.load(settings + REPETITION))
    scaled = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
    x = tl.where((counts > 0) | (marks > _IS_END), scaled, x)
    x -= as_float(tl.load(settings + FREQUENCY)) * counts.to(tl.float32)
    return x - as_float(tl.load(settings + PRESENCE)) * (counts > 0).to(tl.float32)


@jit
def process(
    numbers: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    parts: tl.tensor,
    vocab_size: tl.constexpr,
    chunk: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """Processes a chunk in place. NaN becomes inf, which no maximum passes over."""
    if tl.program_id(0) >= tl.load(numbers + COUNT):
        return
    index, row = find_row(numbers)
    place = tl.program_id(0).to(tl.int64)
    settings = numbers + tl.load(row + SETTINGS)
    ids = tl.program_id(1) * chunk + tl.arange(0, chunk)
    is_there = ids < vocab_size
    x = tl.load(logits + place * stride + ids, is_there, -INF)
    x = tl.where(ids < tl.load(settings + WIDTH), x, -INF)
    if tl.load(row + MASK) >= 0:
        x = tl.where(_read_bits(numbers + tl.load(row + MASK), ids, is_there), x, -INF)
    if tl.load(row + CLOSERS) >= 0:
        shift = tl.load(scratch + place * SCRATCH_SIZE + SHIFT)
        x = tl.where(_read_bits(numbers + tl.load(row + CLOSERS), ids, is_there), x + shift, x)
    if tl.load(settings + NUM_LISTED) + tl.load(settings + PENALISES) > 0:
        marks, bias = _look_up(settings, ids)
        is_barred = (marks & _IS_END) * tl.load(row + IS_EARLY) != 0
        x = tl.where(is_barred, -INF, x) + bias
        if tl.load(settings + PENALISES) != 0:
            x = _penalise(x, ids, marks, numbers + HEADER_SIZE, index, settings)
    x = tl.where(x <= INF, x, INF)
    tl.debug_barrier()  # in a narrow chunk, several threads read what one of them writes
    tl.store(logits + place * stride + ids, x, is_there)
    peak = tl.max(x)
    part = parts + (place * tl.num_programs(1) + tl.program_id(1)) * PART_SIZE
    tl.store(part + PART_PEAK, peak)
    tl.store(part + PART_TOTAL, tl.sum(tl.exp(x - tl.maximum(peak, LOWEST))))
    if tl.load(settings + TOP_K) > 0:  # which starts from the peaks of a few lanes of each chunk
        peaks = scratch + place * SCRATCH_SIZE + SHORTLIST + tl.program_id(1) * lanes
        tl.store(peaks + tl.arange(0, lanes), tl.max(tl.reshape(x, (chunk // lanes, lanes)), 0))
