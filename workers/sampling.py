"""From logits to scores whose argmax is the sampled token."""

import torch
from torch import Tensor

from common.sampling import Sampling
from workers.noise import gumbel

# Most nuclei lie within this many tokens, which spares sorting the vocabulary.
_LIKELY_NUCLEUS = 512


def score(logits: Tensor, positions: list[int], sampling: Sampling) -> Tensor:
    """Row r is for the token at output position `positions[r]`. Barred tokens score -inf."""
    logits = _bar_early_end(logits[:, : sampling.vocab_size], positions, sampling)
    if sampling.greedy:
        return logits
    if 0 < sampling.top_k < logits.shape[1]:
        logits = _bar_below(logits, logits.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        logits = _bar_below(logits, _nucleus_floor(logits, sampling))
    # The same argmax as logits / temperature + noise, on the logits' own scale.
    noise = gumbel(sampling.seed, positions, logits.shape[1], logits.device)
    return logits.add(noise, alpha=sampling.temperature)


def _bar_early_end(logits: Tensor, positions: list[int], sampling: Sampling) -> Tensor:
    rows = [row for row, position in enumerate(positions) if position < sampling.min_tokens]
    tokens = [token for token in sampling.end_tokens if token < logits.shape[1]]
    if rows and tokens:
        logits = logits.clone()
        logits[torch.tensor(rows)[:, None], torch.tensor(tokens)] = -torch.inf
    return logits


def _bar_below(logits: Tensor, floor: Tensor) -> Tensor:
    """Ties with the floor stay, so the result does not depend on a sort's order."""
    return logits.masked_fill(logits < floor, -torch.inf)


def _nucleus_floor(logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows, 1]: the last logit of the fewest tokens that together reach `top_p`."""
    probabilities = ((logits - logits.amax(1, keepdim=True)) / sampling.temperature).softmax(1)
    for count in (min(_LIKELY_NUCLEUS, logits.shape[1]), logits.shape[1]):
        top = logits.topk(count)
        short = probabilities.gather(1, top.indices).cumsum(1, dtype=torch.float64) < sampling.top_p
        if not short[:, -1].any():
            break
    return top.values.gather(1, short.sum(1, keepdim=True).clamp_max_(count - 1))
