"""Adds the noise, and finds each row's best tokens. Of equal scores, the lowest token wins."""

import triton.language as tl

from specfleet_workers.sampling.device.kernels.fields import (
    CHANCES,
    CHOSEN,
    COUNT,
    FLOOR,
    INF,
    LOG_TOTAL,
    LOWEST,
    NOISE_KEY,
    PART_PEAK,
    PART_SCORE_TOTAL,
    PART_SCORES,
    PART_SIZE,
    PART_TOKENS,
    PART_TOTAL,
    PEAK,
    RESULT_SIZE,
    SCRATCH_SIZE,
    SETTINGS,
    TEMPERATURE,
    TOKENS,
    as_float,
    find_row,
    jit,
)

_NUM_BEST = tl.constexpr(3)


@jit
def _gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """As `noise.gumbel`."""
    bits = key.to(tl.uint64, bitcast=True) + ids.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits ^= bits >> 31
    uniform = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@jit
def _take_best(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives the best score, the lowest token that has it, and the scores without that one."""
    best = tl.max(scores)
    token = tl.min(tl.where(scores == best, tokens, INF))
    return best, token, tl.where(tokens == token, -INF, scores)


@jit
def score(
    numbers: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    scratch: tl.tensor,
    parts: tl.tensor,
    vocab_size: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Adds the noise to what is kept of a chunk, and finds the best of it."""
    if tl.program_id(0) >= tl.load(numbers + COUNT):
        return
    _, row = find_row(numbers)
    place = tl.program_id(0).to(tl.int64)
    part = parts + (place * tl.num_programs(1) + tl.program_id(1)) * PART_SIZE
    temperature = as_float(tl.load(numbers + tl.load(row + SETTINGS) + TEMPERATURE))
    floor = tl.load(scratch + place * SCRATCH_SIZE + FLOOR)
    ids = tl.program_id(1) * chunk + tl.arange(0, chunk)
    x = tl.load(logits + place * stride + ids, ids < vocab_size, -INF)
    scores = x
    if (temperature > 0) & (tl.load(part + PART_PEAK) >= floor):
        noise = _gumbel(tl.load(row + NOISE_KEY), ids)
        # The product is exact, as in the fused multiply and add of torch.
        scaled = temperature.to(tl.float64) * noise.to(tl.float64)
        scores = (x.to(tl.float64) + scaled).to(tl.float32)
    # Barred tokens still rank, so that a row's best are three tokens that a model can embed.
    scores = tl.where((x >= floor) & (scores > LOWEST), scores, LOWEST)
    scores = tl.where(ids < vocab_size, scores, -INF)
    tl.store(part + PART_SCORE_TOTAL, tl.sum(tl.exp(scores - tl.max(scores))))
    for rank in tl.static_range(_NUM_BEST):
        best, token, scores = _take_best(scores, ids.to(tl.float32))
        tl.store(part + PART_SCORES + rank, best)
        tl.store(part + PART_TOKENS + rank, token)


@jit
def join(
    numbers: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    parts: tl.tensor,
    results: tl.tensor,
    num_chunks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Makes a row's result of its chunks'."""
    if tl.program_id(0) >= tl.load(numbers + COUNT):
        return
    index, _ = find_row(numbers)
    place = tl.program_id(0).to(tl.int64)
    result = results + index * RESULT_SIZE
    is_there = tl.arange(0, block) < num_chunks
    part = parts + (place * num_chunks + tl.arange(0, block)) * PART_SIZE
    peaks = tl.load(part + PART_PEAK, is_there, -INF)
    peak = tl.max(peaks)
    totals = tl.load(part + PART_TOTAL, is_there, 0.0) * tl.exp(peaks - peak)
    tl.store(result + PEAK, peak)
    tl.store(result + LOG_TOTAL, tl.log(tl.sum(totals)))
    firsts = tl.load(part + PART_SCORES, is_there, -INF)
    first = tl.max(firsts)
    total = tl.sum(tl.load(part + PART_SCORE_TOTAL, is_there, 0.0) * tl.exp(firsts - first))
    ranks = tl.arange(0, 4)[None, :]
    is_best = is_there[:, None] & (ranks < _NUM_BEST)
    scores = tl.load(part[:, None] + PART_SCORES + ranks, is_best, -INF)
    tokens = tl.load(part[:, None] + PART_TOKENS + ranks, is_best, 0.0)
    for rank in tl.static_range(_NUM_BEST):
        best, token, scores = _take_best(scores, tokens)
        tl.store(result + TOKENS + rank, token)
        tl.store(
            result + CHANCES + rank, tl.where(best > LOWEST, tl.exp(best - first) / total, 0.0)
        )
        if rank == 0:
            tl.store(result + CHOSEN, tl.load(logits + place * stride + token.to(tl.int64)))
