"""Runs a Llama-shaped model's whole pass in one call. See decoder.c."""

import ctypes
from array import array
from ctypes import addressof, byref, c_float, c_int, c_size_t, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from specfleet_common.model.families import can_fuse, head_dim
from specfleet_workers.engine.backends.native.library import library
from specfleet_workers.engine.backends.native.matrix import Matrix, address, fields
from specfleet_workers.engine.batch import Batch, Model
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.models.fused import FusedModel


def can_run_natively(config: Any) -> bool:
    """Tells whether the model is Llama-shaped, with sizes that are whole vectors."""
    return can_fuse(config) and not any(
        size % 16 for size in (head_dim(config), config.hidden_size, config.intermediate_size)
    )


class _CLayer(ctypes.Structure):
    """`Layer` in decoder.c."""

    _fields_ = (
        *fields(c_void_p, "qkv output gate_up down attention_norm mlp_norm query_norm key_norm"),
        *fields(c_void_p, "keys values"),
        ("window", c_int),
    )


class _CModel(ctypes.Structure):
    """`Model` in decoder.c."""

    _fields_ = (
        *fields(c_void_p, "layers head norm frequencies"),
        ("num_slots", c_size_t),
        *fields(c_int, "num_layers num_heads num_kv_heads dim"),
        *fields(c_float, "eps rope_scale"),
    )


class _CBatch(ctypes.Structure):
    """`Batch` in attention.h."""

    _fields_ = (
        *fields(c_int, "num_rows num_segments num_logit_rows"),
        *fields(c_void_p, "positions slots logit_rows lists segments"),
    )


class NativeDecoder:
    """A `Decoder` in C, for a fused model on the native kernel and a cache of transposed keys.

    The structs hold only addresses, so it keeps alive what they point to.
    """

    def __init__(self, model: Model, cache: KVCache) -> None:
        assert isinstance(model, FusedModel)
        self._library = library()
        self._model = model
        self._frequencies = model.rotary.inv_freq.float().contiguous()
        self._layers = (_CLayer * len(model.layers))()
        for index, layer in enumerate(model.layers):
            matrices = layer.qkv, layer.output, layer.gate_up, layer.down
            norms = layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm
            self._layers[index] = _CLayer(
                *(addressof(_native(matrix)) for matrix in matrices),
                *map(address, (*norms, *cache.pools[index])),
                cache.shape.layers[index].window or 0,
            )
        self._struct = _CModel(
            addressof(self._layers),
            addressof(_native(model.head)),
            address(model.norm),
            address(self._frequencies),
            cache.num_slots,
            len(model.layers),
            model.num_heads,
            *cache.shape.slot_shape,
            model.eps,
            model.rotary.attention_scaling,
        )

    def __call__(self, batch: Batch) -> Tensor:
        lists: list[int] = []
        segments: list[int] = []
        for segment in batch.segments:
            segments += segment.rows.start, segment.num_rows, segment.num_keys, segment.num_tokens
            segments += len(lists), len(lists) + len(segment.pages)
            lists += segment.pages + segment.parents
        parts = batch.positions, batch.slots, batch.logit_rows, lists, segments
        numbers = array("i", [number for part in parts for number in part])
        sizes = (numbers.itemsize * len(part) for part in parts[:-1])
        starts = accumulate(sizes, initial=numbers.buffer_info()[0])
        described = _CBatch(len(batch.tokens), len(batch.segments), len(batch.logit_rows), *starts)

        x = self._model.embed(batch.tensors.tokens)
        logits: Tensor = x.new_empty((len(batch.logit_rows), _native(self._model.head).outputs))
        pointers = byref(self._struct), byref(described), address(x), address(logits)
        if not self._library.forward(*pointers, torch.get_num_threads()):
            raise MemoryError(f"no memory for a pass of {len(x)} rows")
        return logits


def _native(matrix: object) -> Matrix:
    assert isinstance(matrix, Matrix)
    return matrix
