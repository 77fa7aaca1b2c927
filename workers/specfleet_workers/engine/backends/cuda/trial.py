"""Compares each tuned kernel with the portable path, on the model that is being served.

Both get the same inputs at every layer, so that no rounding adds up to hide a fault.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT
from specfleet_workers.engine.backends.cuda.checks import check_errors
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.backends.cuda.rounds import TrialText, erase_kv
from specfleet_workers.engine.backends.torch.attention import attend
from specfleet_workers.engine.batch import Batch, Chunk, Tensors
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.models.fused import FusedModel
from specfleet_workers.engine.models.steps import HeadNorms, Rotate, Steps

_PARENTS = (ROOT, ROOT, 0, 1, 3, 3, 5)
_DEPTH = 4
# Several pages and blocks of keys, and a window that ends among them.
_CONTEXT = 150
_WINDOW = 70
_NEIGHBOUR_TOKENS = 3


def check_attention(engine: Engine, paged: PagedDecoder) -> None:
    comparison = _Comparison()
    with _small_tree(engine) as batch:
        # The same pools, with windows that end within the trial's context.
        shape = engine.cache.shape
        layers = list(shape.layers)
        for index, state in shape.paged.items():
            layers[index] = replace(state, window=state.window and min(state.window, _WINDOW))
        batch.cache = copy(engine.cache)
        batch.cache.shape = replace(shape, layers=layers)
        variants = [variant.unpadded(batch)[1] for variant in paged.variants()]

        def compare(*arguments: Any) -> Tensor:
            outputs = comparison.attempt(lambda: [variant(*arguments) for variant in variants])
            expected = attend(batch, *arguments)
            comparison.add(outputs, [expected] * len(outputs))
            return expected

        paged.model(batch.tensors, compare)
    comparison.judge(shape.dtype)


def check_steps(engine: Engine, model: FusedModel, steps: Steps) -> None:
    comparing = _ComparingSteps(steps, model.portable_steps, engine.cache, _Comparison())
    with _small_tree(engine) as batch:
        model.with_steps(comparing)(batch.tensors, partial(attend, batch))
    comparing.comparison.judge(engine.dtype)


@dataclass
class _Comparison:
    """A kernel's errors in one pass. What it raises is held back, since other ranks wait."""

    errors: list[Tensor] = field(default_factory=list)
    failure: Exception | None = None

    def attempt(self, run: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Gives the kernel's outputs, or none once it has raised."""
        try:
            return [] if self.failure else run()
        except Exception as error:
            self.failure = error
            return []

    def add(self, outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        for output, right in zip(outputs, expected, strict=False):
            size = right.abs().max().float().clamp_min(1e-4)
            self.errors.append((output.float() - right).abs().max() / size)

    def judge(self, dtype: torch.dtype) -> None:
        if self.failure:
            raise self.failure
        check_errors(torch.stack(self.errors), max(1e-3, 8 * torch.finfo(dtype).eps))


@dataclass(frozen=True)
class _ComparingSteps:
    """`Steps` that give the portable results, and note how far the tuned ones are from them."""

    tuned: Steps
    portable: Steps
    cache: KVCache
    comparison: _Comparison

    def add_and_norm(self, x: Tensor, more: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        expected = self.portable.add_and_norm(x, more, weight)
        self._compare(lambda: self.tuned.add_and_norm(x, more, weight), expected)
        return expected

    def rotation(self, tensors: Tensors, like: Tensor) -> Rotate:
        portable = self.portable.rotation(tensors, like)

        def stored(layer: int, qkv: Tensor, norms: HeadNorms) -> list[Tensor]:
            erase_kv(self.cache, [layer], tensors.slots)
            query, *others = self.tuned.rotation(tensors, like)(layer, qkv, norms)
            self.cache.write(layer, tensors.slots, *others)
            return [query, *self.cache.read(layer, tensors.slots)]

        def rotate(layer: int, qkv: Tensor, norms: HeadNorms) -> tuple[Tensor, Tensor, Tensor]:
            expected = portable(layer, qkv, norms)
            self._compare(lambda: stored(layer, qkv, norms), expected)
            return expected

        return rotate

    def activate(self, gate_up: Tensor) -> Tensor:
        expected = self.portable.activate(gate_up)
        self._compare(lambda: [self.tuned.activate(gate_up)], [expected])
        return expected

    def _compare(self, run: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor]) -> None:
        self.comparison.add(self.comparison.attempt(run), expected)


@contextmanager
def _small_tree(engine: Engine) -> Iterator[Batch]:
    """Gives a batch of new tokens and a branching tree on a cached context, beside a prefill."""
    length = max(2, min(_CONTEXT, engine.max_context - _DEPTH))
    tokens = random.Random(0).choices(range(engine.vocab_size), k=length)
    num_new = min(2, length - 1)
    num_nodes = min(len(_PARENTS), engine.cache.capacity - length)
    with (
        TrialText(engine.cache, tokens, num_nodes) as first,
        TrialText(engine.cache, tokens[:_NEIGHBOUR_TOKENS]) as neighbour,
    ):
        first.pages.reverse()  # or a kernel could do without the page table
        first.run(engine.decoder, length - num_new)
        for parent in _PARENTS[:num_nodes]:
            first.tree.add(parent, (tokens[0] + len(first.tree)) % engine.vocab_size)
        batch = Batch(engine.cache)
        if neighbour.pages:
            batch.add(Chunk(neighbour, neighbour.num_uncached))
        batch.add(Chunk(first, num_new))
        yield batch
