"""A checksum of every byte of a model's weights."""

import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest


class Checksum:
    """The checksum of named tensors, which may come in any order and from several threads.

    A source adds each as it releases it, while its pages are still in memory.
    """

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}

    def add(self, name: str, *parts: Tensor | memoryview) -> None:
        """Takes a tensor, whole or as the parts that follow each other in it."""
        digest = xxh3_64()
        for values in parts:
            if isinstance(values, Tensor):
                values = values.flatten().contiguous().view(torch.uint8).numpy().data
            digest.update(values)
        self._digests[name] = digest.hexdigest()

    def __str__(self) -> str:
        return xxh3_64_hexdigest(str(sorted(self._digests.items())).encode())
