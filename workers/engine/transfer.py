"""Moves numbers between the host and the device, so that a pass waits for the device once.

torch waits in every `tolist`, and also in every tensor or index that it makes from a list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
class Later(Generic[T]):
    """A value that `finish` makes from `tensors`, once they are on the host."""

    tensors: Sequence[Tensor]
    finish: Callable[..., T]

    def then(self, step: Callable[[T], U]) -> "Later[U]":
        return Later(self.tensors, lambda *tensors: step(self.finish(*tensors)))

    def get(self) -> T:
        return self.finish(*(tensor.cpu() for tensor in self.tensors))


def download(values: Sequence[Later[T]], device: torch.device) -> list[Later[T]]:
    """The same values on the host, by one transfer. It waits for the device even with none."""
    tensors = [tensor for value in values for tensor in value.tensors]
    parts = [_bytes_of(tensor) for tensor in tensors]
    joined = torch.cat(parts) if parts else torch.empty(1, dtype=torch.uint8, device=device)
    pieces = joined.cpu().split([len(part) for part in parts] or 1)
    # A copy, because a piece need not start at a multiple of its dtype's size.
    host = (
        piece.clone().view(like.dtype).view(like.shape)
        for piece, like in zip(pieces, tensors, strict=False)
    )
    return [replace(value, tensors=[next(host) for _ in value.tensors]) for value in values]


def _bytes_of(tensor: Tensor) -> Tensor:
    # A tensor of one element counts as contiguous whatever its stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
