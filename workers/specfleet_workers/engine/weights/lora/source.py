"""Offers a source's weights with an adapter merged in."""

import hashlib
from collections.abc import MutableMapping

import torch
from torch import Tensor

from specfleet_workers.engine.weights.experts import split_experts
from specfleet_workers.engine.weights.lora.adapter import Adapter
from specfleet_workers.engine.weights.quantised import Weight
from specfleet_workers.engine.weights.source import WeightSource


class AdaptedSource:
    """The `WeightSource` that merges an adapter into each of another's matrices as it is read.

    A tied head and embedding each get only their own changes, as they did in training.
    """

    def __init__(self, base: WeightSource, adapter: Adapter) -> None:
        changed = [*adapter.replacements, *adapter.updates]
        if any(".experts." in name for name in changed):
            base = split_experts(base)
        self._base = base
        self._digest = adapter.digest()
        self.skeleton = base.skeleton
        self.matrices = base.matrices
        self.dtype = base.dtype
        self.checksum = base.checksum
        self.tensors: MutableMapping[str, Weight] = dict(base.tensors)
        self.tensors.update(adapter.replacements)
        for name, update in adapter.updates.items():
            self.tensors[name] = update.merge(self._dense(name))
        for name, bias in adapter.bias_updates.items():
            self.tensors[name] = self._dense(name) + bias

    def release(self, name: str) -> None:
        del self.tensors[name]
        self._base.release(name)

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        text = f"{self._base.fingerprint(device, dtype)} {self._digest}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _dense(self, name: str) -> Tensor:
        weight = self.tensors[name]
        if not isinstance(weight, Tensor):
            raise ValueError(f"it changes {name}, which is quantised; name the dense model instead")
        return weight
