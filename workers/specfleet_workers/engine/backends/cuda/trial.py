"""Compares a tuned part with the portable path, on the model that is being served."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.backends.cuda.tiers import Tier
from specfleet_workers.engine.backends.torch.attention import attend
from specfleet_workers.engine.batch import Batch, Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.engine import Engine

_PARENTS = (ROOT, ROOT, 0, 1, 3, 3, 5)
_DEPTH = 4
# Several pages and blocks of keys, and a window that ends among them.
_CONTEXT = 150
_WINDOW = 70
_NEIGHBOUR_TOKENS = 3
_MOST_ROWS = 2 + len(_PARENTS) + _NEIGHBOUR_TOKENS


def check_attention(engine: Engine, paged: PagedDecoder) -> None:
    """Compares each layer on the same inputs, so that no rounding adds up to hide a fault."""
    errors: list[Tensor] = []
    failures: list[Exception] = []
    # A GPU spreads so few keys over its programs. A long context takes the kernel's loop.
    looping = copy(paged)
    looping.spare_programs = 0
    kinds = [paged, looping] if paged.spare_programs else [looping]
    with _small_tree(engine, _MOST_ROWS, seed=0) as batch:
        # The same pools, with windows that end within the trial's context.
        shape = engine.cache.shape
        layers = [replace(s, window=s.window and min(s.window, _WINDOW)) for s in shape.layers]
        batch.cache = copy(engine.cache)
        batch.cache.shape = replace(shape, layers=layers)
        variants = [kind.unpadded(batch)[1] for kind in kinds]

        def compare(*arguments: Any) -> Tensor:
            outputs = []
            try:
                outputs = [] if failures else [variant(*arguments) for variant in variants]
            except Exception as error:
                failures.append(error)  # not raised yet: other ranks wait for the whole pass
            expected = attend(batch, *arguments)
            size = expected.abs().max().clamp_min(1e-4)
            errors.extend((output - expected).abs().max() / size for output in outputs)
            return expected

        paged.model(batch.tensors, compare)
    if failures:
        raise failures[0]
    _judge(torch.stack(errors), max(1e-3, 8 * torch.finfo(shape.dtype).eps))


def check_tiers(engine: Engine, tiers: list[Tier]) -> None:
    """Compares each tier's logits, which have a whole pass of rounding in them."""
    errors = []
    for tier in tiers:
        with _small_tree(engine, tier.layout.width, seed=tier.layout.width) as batch:
            # Most of the rounding shifts a whole row, which changes no probability.
            padded, expected = (
                logits - logits.mean(1, keepdim=True)
                for logits in (tier(batch), engine.decoder(batch).float())
            )
        errors.append((padded - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-6))
    # In bfloat16, rounding alone moves a row of a small model by 0.2, and a stale input by 1.
    _judge(torch.cat(errors), max(1e-2, 64 * torch.finfo(engine.cache.shape.dtype).eps))


@contextmanager
def _small_tree(engine: Engine, max_rows: int, seed: int) -> Iterator[Batch]:
    """Gives a batch of new tokens and a branching tree on a cached context, beside a prefill.

    No sequence is advanced, so nothing of it reaches the prefix cache.
    """
    first, neighbour = Sequence(engine.cache), Sequence(engine.cache)
    length = max(2, min(_CONTEXT, engine.max_context - _DEPTH))
    first.commit(0, random.Random(seed).choices(range(engine.vocab_size), k=length))
    neighbour.commit(0, first.tokens[:_NEIGHBOUR_TOKENS])
    num_new = min(2, max_rows, length - 1)
    for parent in _PARENTS[: min(max_rows - num_new, engine.cache.capacity - length)]:
        first.tree.add(parent, (first.tokens[0] + len(first.tree)) % engine.vocab_size)
    try:
        first.reserve(len(first.tree))
        first.pages.reverse()  # or a kernel could do without the page table
        (prefill := Batch(engine.cache)).add(Chunk(first, length - num_new))
        engine.decoder(prefill)
        first.num_cached = length - num_new
        batch = Batch(engine.cache)
        if max_rows >= _MOST_ROWS and neighbour.reserve(0):
            batch.add(Chunk(neighbour, neighbour.num_uncached))
        batch.add(Chunk(first, num_new))
        yield batch
    finally:
        first.evict()
        neighbour.evict()


def _judge(errors: Tensor, tolerance: float) -> None:
    if not (error := float(errors.max())) <= tolerance:  # or it is not a number
        raise ValueError(
            f"it differs from the portable path by {error:.2g}, where {tolerance:.2g} is allowed"
        )
