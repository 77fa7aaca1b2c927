"""Runs a model's whole pass in one call. See decoder.c."""

import ctypes
from array import array
from ctypes import byref, c_char_p, c_int, c_void_p
from itertools import accumulate

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT
from specfleet_workers.engine.backends.native.library import library
from specfleet_workers.engine.backends.native.matrix import address, fields, wanted_bytes
from specfleet_workers.engine.backends.native.model import NativeModel
from specfleet_workers.engine.batch import Batch
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.cache.recurrence import Walk


class _CBatch(ctypes.Structure):
    """`Batch` in batch.h."""

    _fields_ = (
        *fields(c_int, "num_rows num_segments num_logit_rows"),
        *fields(c_void_p, "positions slots logit_rows lists segments first_strides strides"),
        ("wanted", c_char_p),
    )


class NativeDecoder:
    """A `Decoder` in C, for a cache of transposed keys."""

    def __init__(self, model: NativeModel, cache: KVCache) -> None:
        self._library = library()
        self.model = model
        self._cache = cache  # whose pools the model now points to
        for layer, attention in model.attentions.items():
            attention.bind(cache, layer)

    def __call__(self, batch: Batch) -> Tensor:
        lists: list[int] = []
        segments: list[int] = []
        for segment in batch.segments:
            segments += segment.rows.start, segment.num_rows, segment.num_keys, segment.num_tokens
            segments += len(lists), len(lists) + len(segment.pages)
            lists += segment.pages + segment.parents
        first_strides = list(accumulate((len(walk.parents) for walk in batch.walks), initial=0))
        strides = array("q")
        for walk, first in zip(batch.walks, first_strides, strict=False):
            strides.extend(_describe_strides(walk, first))
        parts = batch.positions, batch.slots, batch.logit_rows, lists, segments, first_strides
        numbers = array("i", [number for part in parts for number in part])
        sizes = (numbers.itemsize * len(part) for part in parts[:-1])
        starts = accumulate(sizes, initial=numbers.buffer_info()[0])
        counts = len(batch.tokens), len(batch.segments), len(batch.logit_rows)
        described = _CBatch(*counts, *starts, strides.buffer_info()[0])
        width = self.model.num_logits
        described.wanted = wanted_bytes(batch.wanted_tokens, width)

        tokens = torch.tensor(batch.tokens)
        logits = torch.empty((len(batch.logit_rows), width), dtype=torch.float32)
        hidden = torch.empty((len(tokens), self.model.hidden_width), dtype=torch.float32)
        buffers = [logits, hidden, *(embed(tokens) for embed in self.model.embeddings)]
        given = (c_void_p * len(buffers))(*map(address, buffers))
        pointers = byref(self.model.struct), byref(described), given
        if not self._library.forward(*pointers, len(given), torch.get_num_threads()):
            raise MemoryError(f"no memory for a pass of {len(tokens)} rows")
        if not self.model.taps.all_rows:  # those that were left lie at the top
            kept = hidden[: len(logits)]
            hidden = torch.zeros_like(hidden).index_copy_(0, batch.tensors.logit_rows, kept)
        batch.hidden = hidden
        return logits


def _describe_strides(walk: Walk, first: int) -> list[int]:
    """Gives the numbers of a `Stride` in batch.h for each step. They are numbered from `first`."""
    state = walk.state.data_ptr()
    described: list[int] = []
    for parent, (row, inputs, stop) in zip(walk.parents, walk.addresses(), strict=True):
        described += ROOT if parent == ROOT else first + parent, row, state, inputs, stop
    return described
