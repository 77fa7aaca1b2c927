"""A loaded model and its KV cache: chunks in, logits out."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from specfleet_common.errors import FatalError, first_line
from specfleet_common.protocol.placement import Placement
from specfleet_common.protocol.tuning import Tuning
from specfleet_workers.engine.batch import Batch, Chunk, Decoder
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.parallel.leader import Followers


def is_out_of_memory(error: Exception) -> bool:
    """Tells whether memory ran out. torch's own error for that covers only its GPU allocator."""
    is_named = any(words in str(error) for words in ("allocate memory", "out of memory"))
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


def raise_if_fatal(error: Exception) -> None:
    """Raises FatalError if no request is to blame for `error`, and none can be served after it."""
    if isinstance(error, FatalError):
        raise error
    if isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error):
        raise FatalError(f"the device failed: {first_line(error)}") from error


@dataclass(frozen=True)
class Engine:
    """A model that is ready to run passes, with its KV cache. `load_engine` makes one."""

    decoder: Decoder
    cache: KVCache
    vocab_size: int
    max_context: int
    kernel: str
    fingerprint: str
    tuning: Tuning = field(default_factory=Tuning)
    followers: Followers | None = None  # the other ranks, if it leads any
    max_rows: int = 2**20  # of a pass

    @property
    def device(self) -> torch.device:
        return self.cache.device

    @property
    def placement(self) -> Placement:
        gpus = ",".join(str(gpu.uuid) for gpu in self._gpus)
        return Placement.here(torch.get_num_threads() * self.tuning.tensor_parallel, gpus)

    @property
    def gpu_name(self) -> str:
        return next((gpu.name for gpu in self._gpus), "")

    @property
    def _gpus(self) -> list[Any]:
        count = self.tuning.tensor_parallel if self.device.type == "cuda" else 0
        return [torch.cuda.get_device_properties(self.device.index + n) for n in range(count)]

    @property
    def has_lost_a_rank(self) -> bool:
        return self.followers is not None and self.followers.have_failed

    def check_ranks(self) -> None:
        """Raises FatalError if another rank has failed."""
        if self.followers:
            self.followers.check()

    def close(self) -> None:
        if self.followers:
            self.followers.close()

    @torch.no_grad()
    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        """Runs one pass. Gives each chunk its logit rows, in float32 on the device."""
        batch = Batch(self.cache)
        for chunk in chunks:
            batch.add(chunk)
        batch.moves = self.cache.settle()  # last, so that other ranks are sure to hear of them
        logits = self.decoder(batch)
        parts = logits[:, : self.vocab_size].float().split([c.num_logit_rows for c in chunks])
        for chunk in chunks:
            chunk.sequence.advance(chunk.num_tokens, len(chunk.nodes))
        return list(parts)
