"""A loaded model and its KV cache: chunks in, logits out."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import structlog
import torch
from torch import Tensor

from specfleet_common.errors import FatalError, first_line
from specfleet_common.protocol.placement import Placement
from specfleet_common.protocol.tuning import Tuning
from specfleet_workers.engine.batch import Batch, Chunk, Decoder
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.head import Head
from specfleet_workers.engine.parallel.leader import Followers

log = structlog.get_logger()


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
    fingerprint: str  # `Fingerprint.weights`
    details: dict[str, str] = field(default_factory=dict)  # all else that can change a token
    dtype: torch.dtype = torch.float32  # of the activations
    tuning: Tuning = field(default_factory=Tuning)
    followers: Followers | None = None  # the other ranks, if it leads any
    max_rows: int = 2**20  # of a pass
    expert_rows: int = 1  # with more than these, a pass of a mixture reads most of its experts
    head: Head | None = None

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
        if self.head and batch.hidden is not None:
            _absorb(self.head, batch, batch.hidden)
        parts = logits[:, : self.vocab_size].float().split([c.num_logit_rows for c in chunks])
        for chunk, walk in zip_longest(chunks, batch.walks):
            chunk.sequence.advance(chunk.num_tokens, len(chunk.nodes), walk)
        return list(parts)


def _absorb(head: Head, batch: Batch, hidden: Tensor) -> None:
    """The pass stands if the head fails. Slots that it has not filled only spoil its guesses."""
    try:
        head.absorb(batch, hidden)
    except Exception as error:
        raise_if_fatal(error)
        if (cause := first_line(error)) != head.fault:
            log.warning("the head failed", head=head.name, cause=cause)
        head.fault = cause
