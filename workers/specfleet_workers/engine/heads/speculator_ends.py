"""The embedding and output layer of an EAGLE-3 or DFlash head: its own, or else the target's."""

import torch
from torch import Tensor

from specfleet_common.model.heads.speculator import SpeculatorConfig
from specfleet_workers.engine.heads.ends import Ends
from specfleet_workers.engine.heads.speculator_weights import TOKENS
from specfleet_workers.engine.weights.packing import Packer


class SpeculatorEnds:
    """Takes and gives the target's tokens, of which a fine-tune may have more than its head."""

    def __init__(self, config: SpeculatorConfig, packer: Packer, target: Ends) -> None:
        tensors = packer.source.tensors
        self._target = target
        self._packed = Ends(packer.made, "embed_tokens", target.vocab_size)
        self._last_token = config.vocab_size - 1
        self._tokens = packer.place(TOKENS, torch.long) if TOKENS in tensors else None
        if "lm_head.weight" in tensors:
            packer.pack([["lm_head"]])
            if self._tokens is None and config.vocab_size < target.vocab_size:
                self._tokens = torch.arange(config.vocab_size, device=packer.device)
        if "embed_tokens.weight" in tensors:
            packer.embedding("embed_tokens")

    def embed(self, tokens: Tensor) -> Tensor:
        if "embed_tokens" in self._packed.layers:
            return self._packed.embed(tokens.clamp_max(self._last_token))
        return self._target.embed(tokens)

    def logits(self, x: Tensor, wanted: int | None) -> Tensor:
        """Gives -inf for the tokens that a reduced vocabulary lacks."""
        if "lm_head" in self._packed.layers:
            return self._packed.logits(x, wanted, self._tokens)
        logits = self._target.logits(x, wanted)
        if self._tokens is None:
            return logits
        size = self._target.vocab_size
        barred = logits.new_full((size + 1,), -torch.inf)
        return logits + barred.index_fill_(0, self._tokens.clamp_max(size), 0)[:size]
