"""Scores given tokens by the raw model's log-softmax, a few rows at a time."""

import math

import torch
from torch import Tensor

from specfleet_common.sampling import PromptScore
from specfleet_workers.engine.transfer import Deferred, upload
from specfleet_workers.sampling.verification import NOT_FINITE

# Logits that are worked on at once. A CPU keeps them in its cache; a GPU pays by the operation.
_MAX_LOGITS, _MAX_CPU_LOGITS = 2**24, 2**18


def score_tokens(logits: Tensor, tokens: list[int], num_top: int) -> Deferred[list[PromptScore]]:
    """Scores each token by its row of `logits`, without waiting for the device."""
    width = logits.shape[1]
    most = _MAX_CPU_LOGITS if logits.device.type == "cpu" else _MAX_LOGITS
    num_rows = max(1, most // width)
    columns = upload(tokens, logits.device)[:, None]
    parts = []
    for rows, column in zip(logits.split(num_rows), columns.split(num_rows), strict=True):
        logprobs = rows.log_softmax(1)
        top = logprobs.topk(min(num_top, width))
        ranks = 1 + (rows > rows.gather(1, column)).sum(1, dtype=torch.int32)
        parts.append((logprobs.gather(1, column)[:, 0], ranks, top.indices, top.values))
    return Deferred([torch.cat(pieces) for pieces in zip(*parts, strict=True)], _scores)


def _scores(
    chosen: list[float], ranks: list[int], tokens: list[list[int]], values: list[list[float]]
) -> list[PromptScore]:
    if not all(map(math.isfinite, chosen)):
        raise ValueError(NOT_FINITE)
    tops = (
        [pair for pair in zip(*row, strict=True) if pair[1] > -math.inf]
        for row in zip(tokens, values, strict=True)
    )
    return list(map(PromptScore, chosen, tops, ranks))
