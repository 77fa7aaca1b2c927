"""Compares the trees that a loop grows with the host's steps through the same nodes."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from specfleet_common.drafting.shape import Shape
from specfleet_common.drafting.tree import ROOT, TokenPath
from specfleet_common.sampling import Sampling
from specfleet_workers.device_loop.head import HeadLoop
from specfleet_workers.device_loop.model import ModelLoop
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.head import Stem
from specfleet_workers.sampling.device.reading import Guesses
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.device.table import Wish
from specfleet_workers.sampling.logits import Rows

# Its levels take two tiers, and its nodes cross into the next page. No page fills with tokens, so
# nothing reaches the prefix cache.
_SHAPE: Shape = (((0,), (1,)), ((1, 0),), ((1, 0, 0), (1, 0, 2)))
_CHAIN: Shape = (((1,),), ((1, 0),))
_LENGTH = PAGE_SIZE - 2


@torch.no_grad()
def check_model_loop(engine: Engine, sampler: DeviceSampler, loop: ModelLoop) -> None:
    """Tries a tree on the two narrowest steps, and on each other as many nodes as fill it."""
    _check_copies(engine, sampler, loop, _SHAPE if len(loop.widths) > 1 else _CHAIN, 1)
    for width in loop.widths[2:]:
        _check_copies(engine, sampler, loop, _CHAIN[:1], width)


def _check_copies(
    engine: Engine, sampler: DeviceSampler, loop: ModelLoop, shape: Shape, count: int
) -> None:
    """The copies share their pages, to which they all write the same. The last is compared."""
    with _prefilled(engine) as (sequence, logits):
        wish = _wish(engine, sequence, loop.reserve(sequence, shape))
        sampler.fixed.results.zero_()  # or a graph could pass on those of the one before
        guesses = loop.guess([sequence] * count, [wish] * count, [logits] * count)[-1].get()
    with _prefilled(engine) as (sequence, _):

        def step(paths: list[TokenPath]) -> Tensor:
            for path in paths:
                sequence.tree.add([ROOT, *sequence.tree.follow(path[:-1])][-1], path[-1])
            sequence.reserve(len(sequence.tree))
            copies = [copy(sequence) for _ in range(count - 1)]
            return engine.run([Chunk(one, 0) for one in (*copies, sequence)])[-1]

        # Sums by atomics, or writes that race, may flip a near tie in 16 bits.
        is_exact = engine.dtype == torch.float32 or count == engine.expert_rows == 1
        _compare(sampler, wish, guesses, step, is_exact=is_exact)


@torch.no_grad()
def check_head_loop(engine: Engine, loop: HeadLoop) -> None:
    head = loop.head
    with _prefilled(engine) as (sequence, _):
        if head.fault:
            raise RuntimeError(head.fault)
        stem, twin = (Stem.of(engine.cache, sequence, [], sequence.tokens[0]) for _ in range(2))
        wish = _wish(engine, sequence, _SHAPE[: head.block - 1] if head.block else _SHAPE)
        (grown,) = loop.guess([stem], [wish], [head.step({stem: [()]}, None)])
        head.step({twin: [()]}, None)
        is_exact = engine.dtype == torch.float32 or engine.expert_rows == 1
        _compare(
            loop.sampler,
            wish,
            grown.get(),
            lambda to: head.step({twin: to}, None),
            is_exact=is_exact,
        )


@contextmanager
def _prefilled(engine: Engine) -> Iterator[tuple[Sequence, Tensor]]:
    """Gives a short text that has been run, and the logits after it."""
    sequence = Sequence(engine.cache)
    length = max(1, min(_LENGTH, engine.max_context - len(_SHAPE) - 1))
    sequence.commit(0, random.Random(0).choices(range(engine.vocab_size), k=length))
    try:
        sequence.reserve(0)
        yield sequence, engine.run([Chunk(sequence, length)])[0]
    finally:
        sequence.evict()


def _wish(engine: Engine, sequence: Sequence, shape: Shape) -> Wish:
    length = len(sequence.tokens)
    room = max(0, engine.max_context - length - 1)
    return Wish(Rows(sequence.tokens, length, [[]]), Sampling(engine.vocab_size), shape[:room])


def _compare(
    sampler: DeviceSampler,
    wish: Wish,
    guesses: Guesses,
    step: Callable[[list[TokenPath]], Tensor],
    *,
    is_exact: bool,
) -> None:
    """Asks for the host's guesses in their order, or else that the best is among them."""
    num_wrong = 0
    for depth in range(1, len(wish.shape) + 1):
        paths = [path for path in guesses if len(path) == depth]
        rows = replace(wish.rows, paths=paths)
        (expected,) = sampler.guess([Wish(rows, wish.sampling)], [step(paths)])
        for path, pairs in expected.get().items():
            ours, theirs = list(dict(guesses[path])), list(dict(pairs))
            num_wrong += ours != theirs and (is_exact or set(ours[:1]).isdisjoint(theirs))
    if num_wrong:
        raise ValueError(
            f"it guesses otherwise than the host's loop at {num_wrong} of {len(guesses) - 1} nodes"
        )
