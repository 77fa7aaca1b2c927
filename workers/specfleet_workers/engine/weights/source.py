"""What the engine asks of a file of weights, whatever its format."""

from collections.abc import MutableMapping
from typing import Any, Protocol

import torch
from torch import Tensor


class WeightSource(Protocol):
    """A model's tensors on the host, under transformers' names, such as `lm_head.weight`."""

    # Those not yet released. A matrix is [outputs, inputs]. Sharding puts a rank's parts here.
    tensors: MutableMapping[str, Tensor]
    matrices: list[str]  # the linear layers, such as `lm_head`
    dtype: torch.dtype  # that the model was published in
    skeleton: Any  # transformers' model without its weights: the config, RoPE and the ranks' plan

    def release(self, name: str) -> None:
        """Frees a tensor that has been copied. Views of it must not be read again."""

    def fingerprint(self, device: torch.device, dtype: torch.dtype) -> str:
        """Gives `Fingerprint.weights`, alike on every rank and in every release."""


def matrix_sizes(source: WeightSource) -> dict[str, int]:
    return {layer: source.tensors[f"{layer}.weight"].numel() for layer in source.matrices}
