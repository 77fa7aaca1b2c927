"""From a model's logits to the distribution that a token is drawn from, in vLLM's order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from common.sampling import Sampling
from workers.engine.transfer import upload
from workers.noise import gumbel

# Most nuclei lie within this many tokens, which spares a CPU sorting the vocabulary.
_LIKELY_NUCLEUS = 512


@dataclass(frozen=True)
class Rows:
    """What came before each row of logits: the context, then the row's own path."""

    context: Sequence[int]
    num_prompt_tokens: int
    paths: Sequence[Sequence[int]]
    masks: Sequence[int] | None = None  # a grammar's, one bit a token
    closers: Sequence[int] = ()  # within each mask, tokens that keep their unmasked probability

    @property
    def positions(self) -> list[int]:
        """The place in the output of the token that each row chooses."""
        return [len(self.context) - self.num_prompt_tokens + len(path) for path in self.paths]


def process(logits: Tensor, rows: Rows, sampling: Sampling) -> Tensor:
    """Everything before temperature. Barred tokens get -inf."""
    logits = logits[:, : sampling.vocab_size]
    if rows.masks is not None:
        logits = _apply_masks(logits, rows.masks, rows.closers)
    logits = _bar_early_end(logits, rows.positions, sampling)
    if bias := [pair for pair in sampling.logit_bias if pair[0] < logits.shape[1]]:
        tokens = upload([token for token, _ in bias], logits.device)
        values = upload([value for _, value in bias], logits.device, logits.dtype)
        logits = logits.index_add(1, tokens, values.expand(len(logits), -1))
    return _penalise(logits, rows, sampling)


def truncate(logits: Tensor, sampling: Sampling) -> Tensor:
    """min-p, top-k and top-p. Ties with the last token kept stay too, whatever a sort does."""
    if sampling.min_p:
        margin = sampling.temperature * math.log(sampling.min_p)
        logits = _bar_below(logits, logits.amax(1, keepdim=True) + margin)
    if 0 < sampling.top_k < logits.shape[1]:
        logits = _bar_below(logits, logits.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        logits = _bar_below(logits, _nucleus_floor(logits, sampling))
    return logits


def tempered(logits: Tensor, sampling: Sampling) -> Tensor:
    return (logits - logits.amax(1, keepdim=True)) / sampling.temperature


def score(processed: Tensor, positions: list[int], sampling: Sampling) -> Tensor:
    """Scores whose argmax is the `match` rule's sample for each output position."""
    if sampling.greedy:
        return processed
    # The same argmax as logits / temperature + noise, on the logits' own scale.
    noise = gumbel(sampling.seed, positions, processed.shape[1], processed.device)
    return truncate(processed, sampling).add(noise, alpha=sampling.temperature)


def _apply_masks(logits: Tensor, masks: Sequence[int], closers: Sequence[int]) -> Tensor:
    masked = logits.masked_fill(~_unpack(masks, logits), -torch.inf)
    for row, bits in enumerate(closers):
        if bits:
            closes = _unpack([bits], logits)[0]
            kept, before = (
                x[row].masked_fill(closes, -torch.inf).logsumexp(0) for x in (masked, logits)
            )
            masked[row] += torch.where(closes & kept.isfinite(), kept - before, 0)
    return masked


def _unpack(masks: Sequence[int], like: Tensor) -> Tensor:
    width = like.shape[1]
    num_bytes, kept = -(-width // 8), (1 << width) - 1
    data = bytearray().join((mask & kept).to_bytes(num_bytes, "little") for mask in masks)
    packed = upload(torch.frombuffer(data, dtype=torch.uint8), like.device).view(len(masks), -1, 1)
    bits = packed & upload([1 << bit for bit in range(8)], like.device, torch.uint8)
    return bits.flatten(1)[:, :width].bool()


def _bar_early_end(logits: Tensor, positions: list[int], sampling: Sampling) -> Tensor:
    rows = [row for row, position in enumerate(positions) if position < sampling.min_tokens]
    tokens = [token for token in sampling.end_tokens if token < logits.shape[1]]
    if not (rows and tokens):
        return logits
    places = upload([row * logits.shape[1] + end for row in rows for end in tokens], logits.device)
    barred = logits.flatten().index_fill(0, places, -torch.inf).view_as(logits)
    # A grammar that allows only the end overrides `min_tokens`.
    return torch.where(barred.amax(1, keepdim=True) == -torch.inf, logits, barred)


def _penalise(logits: Tensor, rows: Rows, sampling: Sampling) -> Tensor:
    """Repetition counts the prompt too; presence and frequency, only the output."""
    repetition = sampling.repetition_penalty
    if repetition == 1 and not sampling.presence_penalty and not sampling.frequency_penalty:
        return logits
    width, start = logits.shape[1], rows.num_prompt_tokens
    # A line of counts for the prompt, one for the output, and one for each row's path.
    lines = [rows.context[:start] if repetition != 1 else (), rows.context[start:], *rows.paths]
    places = upload(
        [line * width + token for line, own in enumerate(lines) for token in own if token < width],
        logits.device,
    )
    table = logits.new_zeros(len(lines), width)
    table.view(-1).index_add_(0, places, logits.new_ones(len(places)))
    counts = table[1] + table[2:]
    if repetition != 1:
        seen = (counts + table[0]) > 0
        scaled = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(seen, scaled, logits)
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


def _bar_below(logits: Tensor, floor: Tensor) -> Tensor:
    return logits.masked_fill(logits < floor, -torch.inf)


def _nucleus_floor(logits: Tensor, sampling: Sampling) -> Tensor:
    """[rows, 1]: the last logit of the fewest tokens that together reach `top_p`."""
    probabilities, width = tempered(logits, sampling).softmax(1), logits.shape[1]

    def among(count: int) -> tuple[Tensor, Tensor]:
        top = logits.topk(min(count, width))
        sums = probabilities.gather(1, top.indices).cumsum(1, dtype=torch.float64)
        return top.values, sums < sampling.top_p

    # Asking a GPU whether the likely ones were enough would be a second transfer.
    guesses = not sampling.top_k and logits.device.type == "cpu"
    values, short = among(_LIKELY_NUCLEUS if guesses else sampling.top_k or width)
    if guesses and short[:, -1].any():
        values, short = among(width)
    return values.gather(1, short.sum(1, keepdim=True).clamp_max_(values.shape[1] - 1))
