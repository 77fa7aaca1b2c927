"""From a model's logits to the distribution that a token is drawn from, in vLLM's order.

The rows of several requests go through at once, if their settings differ only in the seed.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from specfleet_common.sampling import Sampling
from specfleet_workers.engine.transfer import upload
from specfleet_workers.sampling.noise import Place, gumbel

# Most nuclei lie within this many tokens, which spares a CPU sorting the vocabulary.
_LIKELY_NUCLEUS = 512


@dataclass(frozen=True)
class Rows:
    """One request's rows of logits, by what came before each: the context, then the row's path."""

    context: Sequence[int]
    num_prompt_tokens: int
    paths: Sequence[Sequence[int]]
    masks: Sequence[int] | None = None  # a grammar's, one bit a token
    closers: Sequence[int] = ()  # within each mask, tokens that keep their unmasked probability

    @property
    def positions(self) -> list[int]:
        """The place in the output of the token that each row chooses."""
        return [len(self.context) - self.num_prompt_tokens + len(path) for path in self.paths]

    def places(self, seed: int) -> list[Place]:
        return [(seed, position) for position in self.positions]


def check_rows(logits: Sequence[Tensor], requests: Sequence[Rows]) -> None:
    if [len(part) for part in logits] != [len(rows.paths) for rows in requests]:
        raise ValueError("a request has other rows than it asked for")  # and would shift the rest


def stacked(logits: Sequence[Tensor], requests: Sequence[Rows]) -> Tensor:
    """Joins the requests' logits into one tensor."""
    check_rows(logits, requests)
    return torch.cat(list(logits)) if len(logits) > 1 else logits[0]


def spans(requests: Sequence[Rows]) -> list[slice]:
    """Finds where each request's rows lie among those of all."""
    ends = accumulate((len(rows.paths) for rows in requests), initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


def process(logits: Tensor, requests: Sequence[Rows], sampling: Sampling) -> Tensor:
    """Applies masks, `min_tokens`, bias and penalties: all that comes before temperature.

    Barred tokens get -inf.
    """
    logits = logits[:, : sampling.vocab_size]
    if any(rows.masks is not None for rows in requests):
        logits = _apply_masks(logits, requests)
    logits = _bar_early_end(logits, [p for rows in requests for p in rows.positions], sampling)
    if bias := sampling.logit_bias:
        tokens = torch.frombuffer(bias.tokens, dtype=torch.long)
        values = torch.frombuffer(bias.values, dtype=torch.float64).to(logits.dtype)
        is_known = tokens < logits.shape[1]
        tokens = upload(tokens[is_known], logits.device)
        values = upload(values[is_known], logits.device)
        logits = logits.index_add(1, tokens, values.expand(len(logits), -1))
    return _penalise(logits, requests, sampling)


def truncate(logits: Tensor, sampling: Sampling) -> Tensor:
    """Applies min-p, top-k and top-p. Ties with the last token kept stay, whatever a sort does."""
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


def score(processed: Tensor, places: list[Place], sampling: Sampling) -> Tensor:
    """Gives scores whose argmax is the `match` rule's sample for each place."""
    if sampling.greedy:
        return processed
    # The same argmax as logits / temperature + noise, on the logits' own scale.
    noise = gumbel(places, processed.shape[1], processed.device)
    return truncate(processed, sampling).add(noise, alpha=sampling.temperature)


def _apply_masks(logits: Tensor, requests: Sequence[Rows]) -> Tensor:
    masks = [mask for rows in requests for mask in rows.masks or [-1] * len(rows.paths)]
    closers = [bits for rows in requests for bits in rows.closers or [0] * len(rows.paths)]
    masked = logits.masked_fill(~unpack_masks(masks, logits), -torch.inf)
    if not (closing := [row for row, bits in enumerate(closers) if bits]):
        return masked
    index = upload(closing, logits.device)
    closes = unpack_masks([closers[row] for row in closing], logits)
    kept, before = (
        x.index_select(0, index).masked_fill_(closes, -torch.inf).logsumexp(1, keepdim=True)
        for x in (masked, logits)
    )
    return masked.index_add_(0, index, torch.where(closes & kept.isfinite(), kept - before, 0))


def unpack_masks(masks: Sequence[int], like: Tensor) -> Tensor:
    width = like.shape[1]
    num_bytes = -(-width // 8)
    kept = (1 << width) - 1
    data = bytearray().join((mask & kept).to_bytes(num_bytes, "little") for mask in masks)
    packed = upload(torch.frombuffer(data, dtype=torch.uint8), like.device).view(len(masks), -1, 1)
    bits = packed & upload([1 << bit for bit in range(8)], like.device, torch.uint8)
    return bits.flatten(1)[:, :width].bool()


def _bar_early_end(logits: Tensor, positions: list[int], sampling: Sampling) -> Tensor:
    rows = [row for row, position in enumerate(positions) if position < sampling.min_tokens]
    if not (rows and sampling.end_tokens):
        return logits
    width = logits.shape[1]
    tokens = torch.frombuffer(array("q", sampling.end_tokens), dtype=torch.long)
    places = torch.tensor(rows)[:, None] * width + tokens[tokens < width]
    places = upload(places.flatten(), logits.device)
    barred = logits.flatten().index_fill(0, places, -torch.inf).view_as(logits)
    # A grammar that allows only the end overrides `min_tokens`.
    return torch.where(barred.amax(1, keepdim=True) == -torch.inf, logits, barred)


def _penalise(logits: Tensor, requests: Sequence[Rows], sampling: Sampling) -> Tensor:
    """Applies the penalties. Repetition counts the prompt too; the others, only the output."""
    if not sampling.penalises:
        return logits
    repetition = sampling.repetition_penalty
    in_prompt, counts = _count(requests, logits)
    if repetition != 1:
        seen = (counts + in_prompt) > 0
        scaled = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(seen, scaled, logits)
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


def _count(requests: Sequence[Rows], like: Tensor) -> tuple[Tensor, Tensor]:
    """Counts each token for each row: in the prompt, and in the output with the row's path."""
    # A line of counts for each row's path, then one for each request's prompt and its output.
    lines = [path for rows in requests for path in rows.paths]
    prompt_lines: list[int] = []
    for rows in requests:
        prompt_lines += [len(lines)] * len(rows.paths)
        lines += rows.context[: rows.num_prompt_tokens], rows.context[rows.num_prompt_tokens :]
    tokens = array("q")
    for line in lines:
        tokens.extend(line)
    num_rows, width = like.shape
    numbers = torch.frombuffer(
        tokens + array("q", [*map(len, lines), *prompt_lines]), dtype=torch.long
    )
    ids, sizes, prompts = upload(numbers, like.device).split([len(tokens), len(lines), num_rows])
    # A drafter may lack tokens of its target's. Those count in one more column.
    places = torch.repeat_interleave(sizes, output_size=len(tokens))
    table = like.new_zeros(len(lines), width + 1)
    table.view(-1).index_add_(
        0, places * (width + 1) + ids.clamp_max(width), like.new_ones(len(ids))
    )
    table = table[:, :width]
    return table.index_select(0, prompts), table.index_select(0, prompts + 1) + table[:num_rows]


def _bar_below(logits: Tensor, floor: Tensor) -> Tensor:
    return logits.masked_fill(logits < floor, -torch.inf)


def _nucleus_floor(logits: Tensor, sampling: Sampling) -> Tensor:
    """Finds the last logit of the fewest tokens that together reach `top_p`, as [rows, 1]."""
    probabilities = tempered(logits, sampling).softmax(1)
    width = logits.shape[1]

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
