"""Packs a source's matrices for the kernels a few at a time, so the model is never held twice."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_workers.engine.weights.progress import LoadingProgress
from specfleet_workers.engine.weights.source import WeightSource

Linear = Callable[[Tensor], Tensor]
# For a layer of which a rank holds one part: what makes the whole output from that part's.
Join = Callable[[Linear], Linear]

_MAX_THREADS = 4


@dataclass(frozen=True)
class LinearKernel:
    """One way to store a weight matrix and multiply by it. The backends supply these."""

    name: str
    pack: Callable[[Tensor, Tensor | None], Linear]  # copies a weight [out, in]; takes a bias
    tolerance: float  # the largest error, relative to the output, of a kernel that works
    holds: Callable[[Tensor], bool] = lambda weight: True


@dataclass
class Packer:
    """The maker of a model's weights on the device. It releases each from the source as it goes."""

    source: WeightSource
    kernels: list[LinearKernel]  # a matrix takes the first that holds it
    device: torch.device
    dtype: torch.dtype
    joins: Mapping[str, Join]  # by layer
    progress: LoadingProgress

    def __post_init__(self) -> None:
        self._used: Counter[str] = Counter()
        self._scratch = threading.local()

    @property
    def kernel_names(self) -> str:
        return "+".join(name for name, _ in self._used.most_common())

    def pack(self, groups: list[list[str]]) -> list[Linear]:
        """Makes one matrix of each group of linear layers, with their outputs side by side."""
        linears = []
        # torch packs a matrix on one core. On an error, `map` cancels those not yet begun.
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
            for kernel, linear, size in pool.map(self._pack_group, groups):
                linears.append(linear)
                self._used[kernel.name] += 1
                self.progress.advance(size)
        return linears

    def place(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a tensor to the device, by default in the working dtype."""
        copy = self.source.tensors[name].to(self.device, dtype or self.dtype, copy=True)
        self.source.release(name)
        return copy

    def embedding(self, layer: str) -> Linear:
        """Makes a look-up of tokens. A narrower table stays so, and only its rows are widened."""
        dtype = self.dtype
        stored = self.source.tensors[f"{layer}.weight"].dtype
        table = self.place(f"{layer}.weight", stored if stored.itemsize < dtype.itemsize else dtype)
        return self._joined(layer, lambda tokens: table[tokens].to(dtype))

    def _pack_group(self, layers: list[str]) -> tuple[LinearKernel, Linear, int]:
        parts = [self.source.tensors[f"{layer}.weight"] for layer in layers]
        size = sum(part.numel() for part in parts)
        # Fresh memory for each matrix would spend a third of the loading time on page faults.
        if len(getattr(self._scratch, "buffer", ())) < size:
            self._scratch.buffer = torch.empty(size, dtype=self.dtype, device=self.device)
        weight = self._scratch.buffer[:size].view(-1, parts[0].shape[1])
        for rows, part in zip(weight.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part)
        for layer in layers:
            self.source.release(f"{layer}.weight")
        has_bias = f"{layers[0]}.bias" in self.source.tensors
        bias = torch.cat([self.place(f"{layer}.bias") for layer in layers]) if has_bias else None
        kernel = next(kernel for kernel in self.kernels if kernel.holds(weight))
        return kernel, self._joined(layers[0], kernel.pack(weight, bias)), size

    def _joined(self, layer: str, linear: Linear) -> Linear:
        return self.joins[layer](linear) if layer in self.joins else linear
