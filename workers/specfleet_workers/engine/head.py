"""What the engine and the target ask of a drafting head."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import structlog
import torch
from torch import Tensor

from specfleet_common.drafting.tree import TokenPath
from specfleet_workers.engine.batch import Batch, Taps
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.cache.pages import PAGE_SIZE, slot_of
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.transfer import upload

log = structlog.get_logger()


@dataclass(eq=False)
class Stem:
    """The text that a head's tree grows from: what the target has just run, and then the root."""

    cache: KVCache
    slots: Tensor  # of each token before the root
    root: int
    memo: Any = field(default=None, init=False)  # the head's, from step to step

    @classmethod
    def of(cls, cache: KVCache, sequence: Sequence, path: list[int], root: int) -> "Stem":
        """Takes a sequence's tokens and the nodes `path`, which are where the pass left them."""
        count = len(sequence.tokens)
        slots = (torch.tensor(sequence.pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).view(
            -1
        )
        nodes = [slot_of(sequence.pages, count + node) for node in path]
        joined = torch.cat([slots[:count], torch.tensor(nodes, dtype=torch.long)])
        return cls(cache, upload(joined, cache.device), root)

    @property
    def position(self) -> int:
        """The root's."""
        return len(self.slots)


class Head(ABC):
    """A small model that guesses from the target's hidden states.

    All that it keeps of a token lies in that token's slot of the target's cache, and follows from
    the text up to there. So it is moved, lent, evicted and rebuilt along with the target's KV.
    """

    name: str
    taps: Taps
    slot_width: int  # the numbers that it keeps of a token
    block: int = 0  # how deep it guesses in its first step, if it guesses a block at once
    fault: str = ""  # why `absorb` last failed, if it ever has

    @abstractmethod
    def absorb(self, batch: Batch, hidden: Tensor) -> None:
        """Fills its part of the slots of a pass, from the target's tapped states side by side."""

    @abstractmethod
    def step(
        self, asked: dict[Stem, list[TokenPath]], wanted: int | None, tokens: Tensor | None = None
    ) -> Tensor:
        """Gives a row of logits for each path: the guess at what follows it.

        No path is asked twice. Tokens without a bit in `wanted` may get -inf. If `tokens` has each
        row's last token, the paths are mere names, and each one's parent must have been asked.
        """


def warn_of_head(name: str, cause: str) -> None:
    log.warning("serving without that head", head=name, cause=cause)
