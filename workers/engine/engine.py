"""A loaded model and its KV cache: chunks in, logits out."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.engine.batch import Batch, Chunk
from workers.engine.kv_cache import KVCache


@dataclass(frozen=True)
class Engine:
    decoder: Callable[[Batch], Tensor]
    cache: KVCache
    windows: list[int | None]
    device: torch.device
    vocab_size: int
    max_context: int
    kernel: str
    fingerprint: str

    @property
    def tree_rows(self) -> int:
        """Up to about this many rows, a pass costs little more than streaming the weights."""
        return 8 if self.device.type == "cpu" else 256

    @torch.no_grad()
    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        """One forward pass. Gives each chunk its logit rows, in float32 on the device."""
        logits = self.decoder(Batch(chunks, self.cache, self.windows, self.device))
        parts = logits[:, : self.vocab_size].float().split([c.num_logit_rows for c in chunks])
        for chunk in chunks:
            chunk.sequence.num_cached_nodes += len(chunk.nodes)
            chunk.sequence.num_cached += chunk.num_tokens
        return list(parts)
