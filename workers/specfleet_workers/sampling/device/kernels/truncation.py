"""min-p, top-k and top-p, which together keep a row's logits from some floor up.

The floor is found by bisection among a shortlist, so the vocabulary is never sorted.
"""

import triton.language as tl

from specfleet_workers.sampling.device.kernels.fields import (
    COUNT,
    FLOOR,
    INF,
    LOWEST,
    MIN_P_MARGIN,
    PART_PEAK,
    PART_SIZE,
    SCRATCH_SIZE,
    SETTINGS,
    SHORTLIST,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    WIDTH,
    as_float,
    find_row,
    jit,
)

# Probabilities are summed as integers, which is exact in any order.
_WHOLE = tl.constexpr(2.0**40)


@jit
def _weigh(
    values: tl.tensor,
    count: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    block: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Weighs the values from `pivot` up: by probability, or with no temperature by number.

    Also gives the least of them, and the greatest of the others.
    """
    weights = tl.full((block,), 0, tl.int64)
    least = tl.full((block,), INF, tl.float32)
    greatest = tl.full((block,), -INF, tl.float32)
    for start in range(0, count, block):
        ids = start + tl.arange(0, block)
        x = tl.load(values + ids, ids < count, -INF)
        is_in = x >= pivot
        if temperature > 0:
            weights += (tl.exp(tl.where(is_in, x - peak, -INF) / temperature) * _WHOLE).to(tl.int64)
        else:
            weights += is_in.to(tl.int64)
        least = tl.minimum(least, tl.where(is_in, x, INF))
        greatest = tl.maximum(greatest, tl.where(is_in, -INF, x))
    return tl.sum(weights), tl.min(least), tl.max(greatest)


@jit
def _raise_floor(
    values: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    need: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """Finds the greatest value from which up the weight is `need`. It is never below `floor`."""
    ceiling = peak
    while floor < ceiling:  # each turn moves one of the two past a value
        middle = floor * 0.5 + ceiling * 0.5
        pivot = tl.where(middle > floor, tl.minimum(middle, ceiling), ceiling)
        weight, least, greatest = _weigh(values, count, pivot, peak, temperature, block)
        floor = tl.where(weight >= need, tl.maximum(least, pivot), floor)
        ceiling = tl.where(weight >= need, ceiling, greatest)
    return floor


@jit
def _shortlist(
    values: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    parts: tl.tensor,
    shortlist: tl.tensor,
    chunk: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Copies a row's values from `floor` up. Gives the copy if they fit, or else the row."""
    room: tl.constexpr = SCRATCH_SIZE - SHORTLIST
    size = tl.full((), 0, tl.int32)
    tl.debug_barrier()
    for start in range(0, count, chunk):
        if tl.load(parts + start // chunk * PART_SIZE + PART_PEAK) >= floor:
            ids = start + tl.arange(0, chunk)
            x = tl.load(values + ids, ids < count, -INF)
            is_in = (x >= floor).to(tl.int32)
            places = size + tl.cumsum(is_in, 0) - 1
            tl.store(shortlist + places, x, (is_in != 0) & (places < room))
            size += tl.sum(is_in)
    tl.debug_barrier()
    if size <= room:
        values = shortlist
        count = size
    return values, count


@jit
def find_floor(
    numbers: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    parts: tl.tensor,
    num_chunks: tl.constexpr,
    chunk: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """Finds the least logit that a row keeps."""
    if tl.program_id(0) >= tl.load(numbers + COUNT):
        return
    _, row = find_row(numbers)
    place = tl.program_id(0).to(tl.int64)
    settings = numbers + tl.load(row + SETTINGS)
    parts += place * num_chunks * PART_SIZE
    chunks = tl.arange(0, chunk // lanes)
    peak = tl.max(tl.load(parts + chunks * PART_SIZE + PART_PEAK, chunks < num_chunks, -INF))
    temperature = as_float(tl.load(settings + TEMPERATURE))
    floor = tl.full((), LOWEST, tl.float32)
    if (temperature > 0) & (tl.abs(peak) < INF):
        floor = tl.maximum(floor, peak + as_float(tl.load(settings + MIN_P_MARGIN)))
        values = logits + place * stride
        count = tl.load(settings + WIDTH).to(tl.int32)
        shortlist = scratch + place * SCRATCH_SIZE + SHORTLIST
        top_k = tl.load(settings + TOP_K)
        top_p = tl.load(settings + TOP_P).to(tl.float64, bitcast=True)
        if top_k > 0:
            by_number = tl.full((), 0, tl.float32)
            # The k-th of the lanes' peaks is at most the k-th of all, and seldom far below it.
            num_peaks = tl.full((), num_chunks * lanes, tl.int32)
            floor = _raise_floor(shortlist, num_peaks, floor, peak, by_number, top_k, chunk)
            values, count = _shortlist(values, count, floor, parts, shortlist, chunk)
            floor = _raise_floor(values, count, floor, peak, by_number, top_k, chunk)
        if top_p < 1:
            total, _least, _greatest = _weigh(values, count, floor, peak, temperature, chunk)
            need = (total.to(tl.float64) * top_p).to(tl.int64) + 1
            if top_k == 0:
                # All tokens below this weigh less together than top-p leaves out.
                share = (1 - top_p).to(tl.float32) / (2 * count).to(tl.float32)
                floor = tl.maximum(floor, peak + temperature * tl.log(share))
                values, count = _shortlist(values, count, floor, parts, shortlist, chunk)
            floor = _raise_floor(values, count, floor, peak, temperature, need, chunk)
    tl.store(scratch + place * SCRATCH_SIZE + FLOOR, floor)
