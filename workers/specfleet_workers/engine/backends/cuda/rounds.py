"""Tries whole passes at start-up: rounds of speculation along a text, against plain decoding."""

import random
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_workers.engine.backends.cuda.checks import check_errors
from specfleet_workers.engine.batch import Batch, Chunk, Decoder
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.engine import Engine

# The last rows of this text lie on both sides of the end of a page, and of a span of keys.
_LENGTH = 130
_NUM_ROWS = 4
# Two guesses at each depth, of which one is right. A second round reads their moved KV.
_MOST_NODES = 4


def erase_kv(cache: KVCache, layers: Iterable[int], slots: Tensor) -> None:
    """Fills slots with NaN, so that a write that is left out fails under any tolerance."""
    for layer in layers:
        for pool in cache.pools[layer]:
            pool.index_fill_(1, slots, torch.nan)


class TrialText(Sequence):
    """A sequence that leaves nothing in the cache. It has no pages if there was no room."""

    def __init__(self, cache: KVCache, tokens: list[int], spare_slots: int = 0) -> None:
        super().__init__(cache)
        self.commit(0, tokens)
        self.reserve(spare_slots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cache.settle()
        self.evict()

    def run(
        self, decoder: Decoder, num_tokens: int, neighbours: list[Chunk] | None = None
    ) -> Tensor:
        """Runs its next tokens and, after the last, its tree. Gives the logits of its own rows."""
        batch = Batch(self._cache)
        for chunk in (*(neighbours or ()), own := Chunk(self, num_tokens)):
            batch.add(chunk)
        self._cache.settle()
        erase_kv(self._cache, self._cache.pools, batch.tensors.slots)
        logits = decoder(batch)[len(batch.logit_rows) - own.num_logit_rows :].float()
        self.num_cached_nodes += len(own.nodes)
        self.num_cached += num_tokens  # not by `advance`, which would publish its pages
        if self.recurrence:
            self.recurrence.advance(batch.walks[-1])
        return logits


class RoundsTrial:
    """The logits of a text's last rows by plain decoding on `engine`, to hold other ways against.

    With `is_exact` those must be equal to the bit, prefill and all.
    """

    def __init__(self, engine: Engine, *, is_exact: bool) -> None:
        self._engine = engine
        self._is_exact = is_exact
        room = min(engine.max_context, engine.cache.capacity - _MOST_NODES)
        length = next((n for n in range(_LENGTH, PAGE_SIZE, -PAGE_SIZE) if n <= room), room)
        self._text = random.Random(1).choices(range(engine.vocab_size), k=length)
        self._num_prefilled = max(0, length - _NUM_ROWS)
        self._expected = self._decode(engine.decoder, width=1, is_reference=True)

    def check(self, decoder: Decoder, width: int) -> None:
        """Raises unless `decoder` gives the same logits in passes of `width` rows."""
        logits, expected = self._decode(decoder, width, is_reference=False), self._expected
        if self._is_exact:
            if not torch.equal(logits, expected):
                error = float((logits - expected).abs().max())
                raise ValueError(
                    f"a logit in a pass of {width} rows differs from plain decoding's "
                    f"by {error:.2g}, where they must be equal"
                )
            return
        # Most of the rounding shifts a whole row, which changes no probability.
        logits, expected = (rows - rows.mean(1, keepdim=True) for rows in (logits, expected))
        errors = (logits - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-6)
        # In bfloat16, rounding alone moves a row of a small model by 0.2, and a stale input by 1.
        tolerance = max(1e-2, 64 * torch.finfo(self._engine.dtype).eps)
        check_errors(errors, tolerance, f"a pass of {width} rows")

    def _decode(self, decoder: Decoder, width: int, *, is_reference: bool) -> Tensor:
        """Gives the last rows' logits, from rounds that a neighbour's prefill fills to `width`."""
        text, done = self._text, self._num_prefilled
        rows: list[Tensor] = []
        spare_slots = len(text) - done - 1 + _MOST_NODES
        with TrialText(self._engine.cache, text[: done + 1], spare_slots) as sequence:
            cut = 0
            if not is_reference:  # other pages, and other chunks
                sequence.pages.reverse()
                cut = min(width, done) if self._is_exact else 0
            for num_tokens in filter(None, (cut, done - cut)):
                sequence.run(self._engine.decoder, num_tokens)
            while done < len(text):
                path = self._guess(sequence.tree, text[done + 1 :], min(width - 1, _MOST_NODES))
                logits = self._run_filled(sequence, decoder, width)
                rows += (logits[1 + node] for node in (ROOT, *path))
                done += 1 + len(path)
                sequence.commit(len(sequence.tokens), text[len(sequence.tokens) : done + 1])
        return torch.stack(rows)

    def _guess(self, tree: TokenTree, ahead: list[int], num_nodes: int) -> list[int]:
        """Fills the tree, and gives the path in it that goes on along the text.

        That has wrong nodes before it, so that its KV moves, and after it, so that attention
        reads another branch first.
        """
        path = [ROOT]
        for depth, token in enumerate(ahead[: num_nodes // 2]):
            wrong = (token + 1) % self._engine.vocab_size
            guesses = (token, wrong) if depth else (wrong, token)
            nodes = {guess: tree.add(path[-1], guess) for guess in guesses}
            path.append(nodes[token])
        return path[1:]

    def _run_filled(self, sequence: TrialText, decoder: Decoder, width: int) -> Tensor:
        """Runs a round as the last rows of a pass, which is as wide as the cache lets it be."""
        cache = self._engine.cache
        room = min(width - 1 - len(sequence.tree), cache.pages.num_free * PAGE_SIZE)
        filler = (self._text * width)[:room]
        size = self._engine.max_context
        with ExitStack() as stack:
            texts = (TrialText(cache, filler[at : at + size]) for at in range(0, room, size))
            neighbours = [stack.enter_context(text) for text in texts]
            chunks = [Chunk(text, text.num_uncached) for text in neighbours if text.pages]
            return sequence.run(decoder, 1, chunks)
