"""Makes verdicts and guesses of the kernels' results, once a transfer has brought those down."""

import math
from collections.abc import Sequence

from specfleet_common.drafting.shape import Ranks
from specfleet_common.drafting.tree import TokenPath
from specfleet_common.sampling import Logprobs
from specfleet_workers.sampling.device.table import Result, Wish
from specfleet_workers.sampling.guessing import MAX_CHILDREN
from specfleet_workers.sampling.verification import NOT_FINITE, Verdict

Results = list[list[float]]
# The best tokens and their chances, by the path of each row: a wish's own, then its shape's.
Guesses = dict[TokenPath, list[tuple[int, float]]]


def read_guesses(wish: Wish, places: list[int], results: Results) -> Guesses:
    """Names the nodes that the device has run by their tokens, as the device did."""
    rows = [results[place] for place in places]
    paths = [tuple(path) for path in wish.rows.paths]
    by_ranks: dict[Ranks, int] = {(): 0}
    for level in wish.shape:
        for ranks in level:
            parent = by_ranks[ranks[:-1]]
            by_ranks[ranks] = len(paths)
            paths.append((*paths[parent], int(rows[parent][Result.TOKENS + ranks[-1]])))
    return dict(zip(paths, map(_best_tokens, rows), strict=True))


def read_verdict(
    num_top: int | None,
    results: Results,
    tokens: Sequence[list[int]] = (),
    logits: Sequence[list[float]] = (),
) -> Verdict:
    """Takes one tree's results, and if it asks for log-probabilities, its rows' best logits."""
    used = [row for row, result in enumerate(results) if result[Result.IS_REACHED]]
    if not all(math.isfinite(results[row][Result.PEAK]) for row in used):
        raise ValueError(NOT_FINITE)
    logprobs = []
    for row in used if num_top is not None else ():
        result = results[row]
        total = result[Result.PEAK] + result[Result.LOG_TOTAL]
        pairs = zip(tokens[row], logits[row], strict=True) if num_top else ()
        # `topk` orders equals by how many it is asked for, which a neighbour may have raised.
        top = sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:num_top]
        others = [(token, logit - total) for token, logit in top if logit > -math.inf]
        logprobs.append(Logprobs(result[Result.CHOSEN] - total, others))
    return Verdict([row - 1 for row in used[1:]], int(results[used[-1]][Result.TOKENS]), logprobs)


def _best_tokens(result: list[float]) -> list[tuple[int, float]]:
    return [
        (int(result[Result.TOKENS + rank]), chance)
        for rank in range(MAX_CHILDREN)
        if (chance := result[Result.CHANCES + rank]) > 0  # neither barred nor NaN
    ]
