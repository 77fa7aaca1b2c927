"""Runs a Llama-shaped model's whole pass in one call. See decoder.c."""

import ctypes
from array import array
from ctypes import addressof, byref, c_float, c_int, c_size_t, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from specfleet_common.model.families import head_dim
from specfleet_workers.engine.backends.native.library import library
from specfleet_workers.engine.backends.native.matrix import Matrix, address
from specfleet_workers.engine.batch import Batch
from specfleet_workers.engine.models.fused import FusedWeights, can_fuse
from specfleet_workers.engine.weights.packing import Packer


def can_run_natively(config: Any) -> bool:
    """The kernels work on whole vectors."""
    return can_fuse(config) and not any(
        size % 16 for size in (head_dim(config), config.hidden_size, config.intermediate_size)
    )


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Layer(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "qkv output gate_up down attention_norm mlp_norm query_norm key_norm"),
        *_fields(c_void_p, "keys values"),
        ("window", c_int),
    )


class _Model(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "layers head norm frequencies"),
        ("num_slots", c_size_t),
        *_fields(c_int, "num_layers num_heads num_kv_heads dim"),
        *_fields(c_float, "eps rope_scale"),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        *_fields(c_int, "num_rows num_segments num_logit_rows"),
        *_fields(c_void_p, "positions slots logit_rows lists segments"),
    )


class NativeDecoder:
    def __init__(self, model: Any, packer: Packer) -> None:
        self._library, self._weights = library(), FusedWeights(model, packer)
        self._frequencies = self._weights.rotary.inv_freq.float().contiguous()
        self._num_logits: int = model.config.vocab_size
        self._model: _Model | None = None

    def __call__(self, batch: Batch) -> Tensor:  # [logit rows, vocabulary]
        self._model = self._model or self._describe(batch)
        lists: list[int] = []
        segments: list[int] = []
        for own in batch.segments:
            segments += own.rows.start, own.num_rows, own.num_keys, own.num_tokens
            segments += len(lists), len(lists) + len(own.pages)
            lists += own.pages + own.parents
        parts = batch.positions, batch.slots, batch.logit_rows, lists, segments
        numbers = array("i", [number for part in parts for number in part])
        sizes = (numbers.itemsize * len(part) for part in parts[:-1])
        starts = accumulate(sizes, initial=numbers.buffer_info()[0])
        described = _Batch(len(batch.tokens), len(batch.segments), len(batch.logit_rows), *starts)

        x = self._weights.embed(batch.tensors.tokens)
        logits: Tensor = x.new_empty((len(batch.logit_rows), self._num_logits))
        threads = torch.get_num_threads()
        if not self._library.forward(
            byref(self._model), byref(described), address(x), address(logits), threads
        ):
            raise MemoryError(f"no memory for a pass of {len(x)} rows")
        return logits

    def _describe(self, batch: Batch) -> _Model:
        """Not at loading, because the cache is sized by what the weights have left."""
        weights = self._weights
        self._layers = (_Layer * len(weights.layers))()
        for index, own in enumerate(weights.layers):
            norms = own.attention_norm, own.mlp_norm, own.query_norm, own.key_norm
            self._layers[index] = _Layer(
                *map(_place_of, (own.qkv, own.output, own.gate_up, own.down)),
                *map(address, (*norms, *batch.cache.layers[index])),
                batch.windows[index] or 0,
            )
        return _Model(
            addressof(self._layers),
            _place_of(weights.head),
            address(weights.norm),
            address(self._frequencies),
            batch.cache.num_slots,
            len(weights.layers),
            weights.num_heads,
            weights.num_kv_heads,
            weights.head_dim,
            weights.eps,
            weights.rotary.attention_scaling,
        )


def _place_of(matrix: object) -> int:
    assert isinstance(matrix, Matrix)
    return addressof(matrix)
