"""A head's loop. Its layers run in torch, and take each level's tokens from the device."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from specfleet_workers.engine.head import Head, Stem
from specfleet_workers.engine.transfer import Deferred
from specfleet_workers.sampling.device.reading import Guesses
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.device.table import Wish

if TYPE_CHECKING:
    from specfleet_workers.sampling.device.buffers import Buffers


@dataclass(frozen=True)
class HeadLoop:
    """Grows shapes behind a head's first step."""

    head: Head
    sampler: DeviceSampler

    def guess(
        self, stems: list[Stem], wishes: list[Wish], logits: list[Tensor]
    ) -> list[Deferred[Guesses]]:
        """As `DeviceSampler.guess`. A shape grows from its stem's root, and uses the stem up."""

        def run_level(buffers: "Buffers", level: int) -> None:
            pairs = zip(stems, wishes, strict=True)
            asked = {stem: list(one.shape[level]) for stem, one in pairs if level < len(one.shape)}
            num_rows = sum(map(len, asked.values()))
            tokens = torch.empty(num_rows, dtype=torch.long, device=self.sampler.device)
            buffers.next_step(tokens)
            self.sampler.sample(buffers, [self.head.step(asked, None, tokens)])

        return self.sampler.guess(wishes, logits, run_level)
