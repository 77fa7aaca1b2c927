"""Offers a head's tensors as a source of weights."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from specfleet_workers.engine.quantiser.matrix import can_quantise, quantise
from specfleet_workers.engine.quantiser.recipe import Recipe, takes_rounding
from specfleet_workers.engine.weights.checksum import Checksum
from specfleet_workers.engine.weights.quantised import DenseMatrix, Weight
from specfleet_workers.engine.weights.skeleton import Skeleton, linear_layers, take_parameters


class HeadSource:
    """The `WeightSource` of a head, whose weights reach no answer and so have no fingerprint.

    `model` is a module on the meta device, with a `config`. `tensors` must be just those that it
    calls for, with any experts split.
    """

    def __init__(self, model: Any, tensors: Mapping[str, Weight], file_name: str) -> None:
        matrices = linear_layers(model)
        shapes = {name: tuple(tensor.shape) for name, tensor in take_parameters(model).items()}
        skeleton = Skeleton(model.eval(), matrices, shapes, tied={}).with_split_experts()
        skeleton.check(tensors, file_name)
        self.skeleton = model
        self.matrices = skeleton.matrices
        self.tensors: MutableMapping[str, Weight] = dict(tensors)
        self.dtype = torch.float32
        self.checksum = Checksum()

    def quantise(self, recipe: Recipe) -> None:
        """Has each dense matrix quantised as it is packed."""
        for path in filter(takes_rounding, self.matrices):
            weight = self.tensors[name := f"{path}.weight"]
            if isinstance(weight, DenseMatrix) and can_quantise(weight):
                self.tensors[name] = quantise(weight, recipe.bits_of(path), None, name)

    def release(self, name: str) -> None:
        del self.tensors[name]

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        return ""
