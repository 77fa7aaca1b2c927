"""Trains a tiny head on a tiny target's own answers, and counts what the target would accept."""

import torch
from torch.nn.functional import cross_entropy

from tests.support import models


@torch.no_grad()
def answered(target, prompts, length):
    """Gives [prompts, tokens]: prompts of one length, each with `length` greedy tokens after it."""
    texts = torch.tensor(prompts)
    for _ in range(length):
        best = models.stock_model(target)(texts).logits[:, -1].argmax(-1)
        texts = torch.cat([texts, best[:, None]], 1)
    return texts


def train(head, texts, num_steps, rate=5e-3):
    """`head.guesses(texts)` yields pairs of logits, over all tokens, and the tokens they guess."""
    optimiser = torch.optim.Adam(head.parameters(), rate)
    for _ in range(num_steps):
        optimiser.zero_grad()
        pairs = head.guesses(texts)
        sum(cross_entropy(x.flatten(0, -2), tokens.flatten()) for x, tokens in pairs).backward()
        optimiser.step()
    return head


@torch.no_grad()
def accepted_by_round(reference, text, start, depth):
    """Decodes `text` from the root at `start` on, with chains of the reference's best guesses."""
    counts = []
    while start < len(text) - 1:
        path = []
        for token in text[start + 1 : -1][:depth]:
            if reference(text[: start + 1], path).argmax() != token:
                break
            path.append(token)
        counts.append(len(path))
        start += len(path) + 1
    return counts
