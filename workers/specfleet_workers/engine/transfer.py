"""Moves numbers between the host and the device, so that a pass waits for the device once.

torch waits in every `tolist`, and also in every tensor or index that it makes from a list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Queues a copy of a host tensor, or of lists (of integers, unless `dtype` says otherwise)."""
    host = values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype or torch.long)
    # torch lends a pinned buffer out again only when its copy is done.
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


@dataclass(frozen=True)
class Deferred(Generic[T]):
    """A value that `finish` makes from some rows of `tensors`, once those are lists on the host."""

    tensors: Sequence[Tensor]
    finish: Callable[..., T]
    rows: slice = field(default_factory=lambda: slice(None))

    def then(self, step: Callable[[T], U]) -> "Deferred[U]":
        return Deferred(self.tensors, lambda *lists: step(self.finish(*lists)), self.rows)

    def get(self) -> T:
        """Gives the value now, with a transfer for each tensor."""
        return self.finish(*(tensor[self.rows].tolist() for tensor in self.tensors))


def download(values: Sequence[Deferred[T]], device: torch.device) -> list[Callable[[], T]]:
    """Fetches all values in one transfer, and gives for each a call that finishes it.

    It waits for the device even if there are no values.
    """
    tensors = {id(tensor): tensor for value in values for tensor in value.tensors}
    if not tensors and device.type == "cpu":
        return [value.finish for value in values]
    parts = [_bytes_of(tensor) for tensor in tensors.values()]
    joined = torch.cat(parts) if parts else torch.empty(1, dtype=torch.uint8, device=device)
    pieces = joined.cpu().split([len(part) for part in parts] or 1)
    lists = {
        # A copy, because a piece need not start at a multiple of its dtype's size.
        key: piece.clone().view(like.dtype).view(like.shape).tolist()
        for (key, like), piece in zip(tensors.items(), pieces, strict=False)
    }
    return [
        partial(value.finish, *(lists[id(tensor)][value.rows] for tensor in value.tensors))
        for value in values
    ]


def _bytes_of(tensor: Tensor) -> Tensor:
    # A tensor of one element counts as contiguous whatever its stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
