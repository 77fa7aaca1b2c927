"""The `rejection` rule: the drafter's draws, and the target's answer to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specfleet_common.sampling import Draws, Sampling
from specfleet_workers.engine.transfer import Deferred, upload
from specfleet_workers.sampling.logits import Rows, tempered, truncate
from specfleet_workers.sampling.noise import generator

# q is cut to this many tokens, so that the whole of it can be sent.
SUPPORT = 32


def draw(
    processed: Tensor, rows: Rows, sampling: Sampling, count: int, salt: str
) -> Deferred[list[Draws]]:
    """Draws up to `count` tokens a row. `salt` differs for every call within a request."""
    top = tempered(truncate(processed, sampling), sampling).topk(min(SUPPORT, processed.shape[1]))
    # Sorting by logits plus Gumbel noise is drawing without replacement.
    waits = torch.empty(top.values.shape, dtype=torch.float64)
    waits.exponential_(generator=generator(sampling.seed, f"draw {salt}"))
    orders = (top.values - upload(waits.log(), processed.device)).argsort(1, descending=True)

    def finish(*tables: list[Any]) -> list[Draws]:
        draws = []
        for path, tokens, row, order in zip(rows.paths, *tables, strict=True):
            size = sum(logit > -torch.inf for logit in row)  # neither barred nor NaN
            drawn = [tokens[index] for index in order if index < size][:count]
            draws.append(Draws(list(path), tokens[:size], row[:size], drawn))
        return draws

    return Deferred((top.indices, top.values, orders), finish)


def pick(
    processed: Tensor, rows: Rows, draws: Sequence[Draws], sampling: Sampling, salt: str
) -> Tensor:
    """Picks each row's token: its first draw that is accepted, or else one from what is left.

    A draw x is accepted with min(1, p(x) / q(x)). After a refusal p becomes the normalised
    max(0, p - q), and q loses x. A row without draws samples p itself.
    """
    p = tempered(truncate(processed, sampling), sampling).double().softmax(1)
    by_path = {tuple(node.path): node for node in draws}
    nodes = [by_path.get(tuple(path)) for path in rows.paths]
    num_turns = max((len(node.drawn) for node in nodes if node), default=0)
    drawn = [[-1] * num_turns for _ in nodes]
    places: list[int] = []
    logits: list[float] = []
    for row, node in enumerate(nodes):
        if node:
            # A GPU would answer a wrong index by failing every request.
            if max(node.tokens, default=0) >= p.shape[1]:
                raise ValueError(f"a drawn token is outside the vocabulary of {p.shape[1]}")
            places += (row * p.shape[1] + token for token in node.tokens)
            logits += node.logits
            drawn[row][: len(node.drawn)] = node.drawn
    q_logits = p.new_full(p.shape, -torch.inf)
    q_logits.view(-1).index_copy_(0, upload(places, p.device), upload(logits, p.device, p.dtype))
    random = generator(sampling.seed, f"pick {salt}")
    coins = upload(torch.rand(len(p), num_turns + 1, generator=random, dtype=p.dtype), p.device)

    picks = torch.full((len(p), 1), -1, device=p.device)
    turns = upload(drawn, p.device)
    for turn in range(num_turns):
        token = turns[:, turn, None]
        is_live = (token >= 0) & (picks < 0)
        index = token.clamp_min(0)
        q = q_logits.softmax(1)
        is_accepted = coins[:, turn, None] * q.gather(1, index) < p.gather(1, index)
        picks = torch.where(is_live & is_accepted, token, picks)
        left = (p - q).clamp_min(0)
        total = left.sum(1, keepdim=True)
        p = torch.where(is_live & (total > 0), left / total, p)
        q_logits.scatter_(1, index, -torch.inf)
    cumulative = p.cumsum(1)
    resampled = (cumulative <= coins[:, -1:] * cumulative[:, -1:]).sum(1, keepdim=True)
    return torch.where(picks < 0, resampled.clamp_max(p.shape[1] - 1), picks)[:, 0]
