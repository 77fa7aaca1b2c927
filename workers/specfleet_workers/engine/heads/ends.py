"""A head's two ends: the look-up of tokens and the output layer, which may be the target's."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_workers.engine.backends.native.matrix import NativeMatrix
from specfleet_workers.engine.weights.packing import Linear


@dataclass(frozen=True)
class Ends:
    """The embedding and `lm_head` of a model, which need not have been packed yet."""

    layers: Mapping[str, Linear]  # `Packer.made`
    embedding: str  # its path
    vocab_size: int  # the target's

    def embed(self, tokens: Tensor) -> Tensor:
        """Gives the table's rows, without any factor that the model puts on them."""
        return self.layers[self.embedding](tokens)

    def logits(self, x: Tensor, wanted: int | None, tokens: Tensor | None = None) -> Tensor:
        """Gives [rows, vocabulary] in float32. `tokens` names the outputs of a reduced layer."""
        layer = self.layers["lm_head"]
        if tokens is None:
            is_sparse = wanted is not None and isinstance(layer, NativeMatrix)
            logits = layer(x, wanted) if is_sparse else layer(x)  # type: ignore[call-arg]
            return logits[:, : self.vocab_size].float()
        # A token that the target's tokenizer lacks goes to a spare column.
        logits = x.new_full((len(x), self.vocab_size + 1), -torch.inf, dtype=torch.float32)
        logits[:, tokens.clamp_max(self.vocab_size)] = layer(x).float()
        return logits[:, :-1]
