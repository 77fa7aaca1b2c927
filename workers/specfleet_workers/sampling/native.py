"""Sampling on a CPU, a row at a time, with the same bits on every processor.

It follows `logits.py` step by step. Whatever sums, exp or log is in sampling.c; the rest
is single float32 operations, on the few tokens that they concern.
"""

import ctypes
from ctypes import byref, c_double, c_float, c_int, c_uint64, c_void_p
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from specfleet_common.sampling import Sampling
from specfleet_workers.engine.backends.native.library import has_library, library
from specfleet_workers.sampling.logits import Rows
from specfleet_workers.sampling.noise import noise_key

Row = NDArray[np.float32]

_BLOCK = 64  # the C code reads masks, and writes rows, in whole blocks of tokens


def can_sample_natively(logits: Tensor) -> bool:
    return logits.is_cpu and has_library()


class _Settings(ctypes.Structure):
    """The C struct of what `score_tokens` needs to know of a `Sampling`."""

    _fields_ = (
        ("temperature", c_double),
        ("top_p", c_double),
        ("min_p", c_double),
        ("top_k", c_int),
    )


class NativeSampler:
    """The sampler of one request's rows. A row that it gives lasts until its method's next call."""

    def __init__(self, logits: Tensor, rows: Rows, sampling: Sampling) -> None:
        self._library = library()
        self._library.log_total.restype = c_double
        self._logits: Row = logits.numpy()[:, : sampling.vocab_size]
        self._rows = rows
        self._positions = rows.positions
        self._sampling = sampling
        self._width = self._logits.shape[1]
        self._room = -(-self._width // _BLOCK) * _BLOCK
        self._processed: Row = np.empty(self._room, np.float32)
        self._scores: Row = np.empty(self._room, np.float32)
        self._spare: Row = np.empty(self._room, np.float32)

    def process(self, index: int) -> Row:
        """Applies masks, `min_tokens`, bias and penalties to one row."""
        sampling = self._sampling
        row: Row = np.ascontiguousarray(self._logits[index], np.float32)
        is_early = self._positions[index] < sampling.min_tokens
        if not (self._rows.masks or is_early or sampling.logit_bias or sampling.penalises):
            return row
        if self._rows.masks:
            mask = self._bytes_of(self._rows.masks[index])
            bits = self._rows.closers[index] if self._rows.closers else 0
            closers = self._bytes_of(bits) if bits else None
            self._library.apply_mask(_at(row), len(row), mask, closers, _at(self._processed))
        else:
            self._processed[: self._width] = row
        row = self._processed[: self._width]
        if is_early:
            self._bar_end(row)
        if sampling.logit_bias:
            np.add.at(row, *self._bias)
        if sampling.penalises:
            self._penalise(row, index)
        return row

    def score(self, row: Row, index: int, depth: float = 0) -> Row:
        """Gives the `match` rule's scores. Those more than `depth` below the best may be -inf."""
        sampling = self._sampling
        if sampling.greedy:
            return row
        top_k = min(sampling.top_k, len(row))
        settings = _Settings(sampling.temperature, sampling.top_p, sampling.min_p, top_k)
        key = c_uint64(noise_key(sampling.seed, self._positions[index]))
        scores = self._scores[: self._width]
        is_finite = self._library.score_tokens(
            _at(row), len(row), byref(settings), key, c_float(depth), _at(scores), _at(self._spare)
        )
        return scores if is_finite else row

    def top(self, row: Row, count: int) -> list[tuple[int, float]]:
        """Gives the best tokens that are not barred, with their values: none beside NaN or +inf."""
        heap = (c_int * count)()
        size = self._library.top_tokens(_at(row), len(row), count, heap)
        pairs = [(token, row.item(token)) for token in heap[:size]]
        return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))

    def log_total(self, row: Row, peak: float) -> float:
        """Gives logsumexp of a row whose highest value is `peak`."""
        total: float = self._library.log_total(_at(row), len(row), c_float(peak))
        return total

    def _bytes_of(self, bits: int) -> bytes:
        if bits < 0 or bits.bit_length() > self._width:
            bits &= (1 << self._width) - 1
        return bits.to_bytes(self._room // 8, "little")

    def _bar_end(self, row: Row) -> None:
        tokens = self._end_tokens
        before = row[tokens]
        row[tokens] = -np.inf
        if row.max() == -np.inf:  # a grammar that allows only the end overrides `min_tokens`
            row[tokens] = before

    @cached_property
    def _end_tokens(self) -> NDArray[np.intp]:
        tokens = np.array(self._sampling.end_tokens, np.intp)
        return tokens.compress(tokens < self._width)

    @cached_property
    def _bias(self) -> tuple[NDArray[np.intp], Row]:
        tokens = np.asarray(self._sampling.logit_bias.tokens, np.intp)
        is_known = tokens < self._width
        return tokens[is_known], np.asarray(self._sampling.logit_bias.values, np.float32)[is_known]

    @cached_property
    def _context(self) -> NDArray[np.intp]:
        return np.array(self._rows.context, np.intp)

    @np.errstate(over="ignore")
    def _penalise(self, row: Row, index: int) -> None:
        """A token that is listed twice gets the same value twice. A drafter may lack some."""
        sampling = self._sampling
        seen = np.concatenate([self._context, np.array(self._rows.paths[index], np.intp)])
        output = seen[self._rows.num_prompt_tokens :]
        if (repetition := np.float32(sampling.repetition_penalty)) != 1:
            seen = seen[seen < len(row)]
            values = row[seen]
            row[seen] = np.where(values > 0, values / repetition, values * repetition)
        if sampling.frequency_penalty or sampling.presence_penalty:
            tokens, counts = np.unique(output[output < len(row)], return_counts=True)
            row[tokens] -= np.float32(sampling.frequency_penalty) * counts.astype(np.float32)
            row[tokens] -= np.float32(sampling.presence_penalty)


def _at(row: Row) -> c_void_p:
    return c_void_p(row.ctypes.data)
