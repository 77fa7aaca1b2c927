"""What the engine asks of a file of weights, whatever its format."""

from collections.abc import MutableMapping
from typing import Any, Protocol

import torch

from specfleet_workers.engine.weights.checksum import Checksum
from specfleet_workers.engine.weights.quantised import DenseMatrix, Weight


class WeightSource(Protocol):
    """A model's tensors on the host, under transformers' names, such as `lm_head.weight`."""

    # Those not yet released. A matrix is [outputs, inputs]. Sharding puts a rank's parts here.
    tensors: MutableMapping[str, Weight]
    matrices: list[str]  # the linear layers, such as `lm_head`
    dtype: torch.dtype  # that the model was published in
    skeleton: Any  # transformers' model without its weights: the config, RoPE and the ranks' plan
    checksum: Checksum  # of those released

    def release(self, name: str) -> None:
        """Frees a tensor that has been copied. Views of it must not be read again."""

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        """Gives `Fingerprint.weights`, alike on every rank and in every release."""


def is_quantised(source: WeightSource) -> bool:
    return not all(isinstance(weight, DenseMatrix) for weight in source.tensors.values())


def matrix_sizes(source: WeightSource) -> dict[str, int]:
    return {layer: source.tensors[f"{layer}.weight"].numel() for layer in source.matrices}
