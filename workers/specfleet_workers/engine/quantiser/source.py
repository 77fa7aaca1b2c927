"""Offers a dense source's matrices quantised, by a recipe."""

import hashlib
from collections.abc import MutableMapping

import torch
from torch import Tensor, nn

from specfleet_workers.engine.quantiser.importance import norm_gains
from specfleet_workers.engine.quantiser.matrix import can_quantise, quantise
from specfleet_workers.engine.quantiser.recipe import Recipe, takes_rounding
from specfleet_workers.engine.weights.quantised import DenseMatrix, Weight
from specfleet_workers.engine.weights.source import WeightSource, is_quantised

_VERSION = 1  # in the fingerprint. Raise it with any change to the codes that a recipe gives
_PER_LAYER = ".embed_tokens_per_layer"  # which is half of a small Gemma 4

QUANTISED_ALREADY = "it is quantised already; `quantize` is for dense checkpoints"


class QuantisingSource:
    """The `WeightSource` that quantises another's matrices. It comes before any sharding.

    Stacked experts stay dense, so split them first.
    """

    def __init__(self, dense: WeightSource, recipe: Recipe) -> None:
        if is_quantised(dense):
            raise ValueError(QUANTISED_ALREADY)
        self._dense = dense
        self._recipe = recipe
        self.skeleton = dense.skeleton
        self.dtype = dense.dtype
        self.checksum = dense.checksum
        self.matrices = list(dense.matrices)
        self.tensors: MutableMapping[str, Weight] = dict(dense.tensors)
        tables = [path for path, _ in self.skeleton.named_modules() if path.endswith(_PER_LAYER)]
        for path in filter(takes_rounding, self.matrices + tables):
            self._quantise(path)
        if recipe.is_for_target:
            self._quantise_embedding()

    def release(self, name: str) -> None:
        del self.tensors[name]
        self._dense.release(name)

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        dense = self._dense.fingerprint(device, dtype)
        if not self._recipe.is_for_target:
            return dense
        text = f"{dense} int{self._recipe.bits} {_VERSION}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _quantise(self, path: str) -> None:
        name = f"{path}.weight"
        weight = self.tensors[name]
        if isinstance(weight, DenseMatrix) and can_quantise(weight):
            gains = norm_gains(self._dense, path)
            self.tensors[name] = quantise(weight, self._recipe.bits_of(path), gains, name)

    def _quantise_embedding(self) -> None:
        table: nn.Module = self.skeleton.get_input_embeddings()
        path = next(path for path, module in self.skeleton.named_modules() if module is table)
        weight, head = (self._dense.tensors[f"{layer}.weight"] for layer in (path, "lm_head"))
        if isinstance(weight, Tensor) and isinstance(head, Tensor) and weight.is_set_to(head):
            self.tensors[f"{path}.weight"] = self.tensors["lm_head.weight"]
        else:
            self._quantise(path)
