"""Packs a source's matrices for the kernels a few at a time, so the model is never held twice."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from specfleet_workers.engine.weights.progress import LoadingProgress
from specfleet_workers.engine.weights.quantised import DenseMatrix, QuantisedMatrix, Weight
from specfleet_workers.engine.weights.source import WeightSource

Linear = Callable[[Tensor], Tensor]
# For a layer of which a rank holds one part: what makes the whole output from that part's.
Join = Callable[[Linear], Linear]

_MAX_THREADS = 4


class PackedMatrix(Protocol):
    """A `Linear` that can also give its weights back, and so serve as an embedding."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def look_up(self, tokens: Tensor) -> Tensor:
        """Gives the weights of the outputs `tokens`, in the working dtype."""


# Takes weights whose outputs go side by side, their bias, the device and the working dtype.
PackParts = Callable[[list[Weight], Tensor | None, torch.device, torch.dtype], PackedMatrix]


@dataclass(frozen=True)
class LinearKernel:
    """One way to store a weight matrix and multiply by it. The backends supply these."""

    name: str
    pack: Callable[[Tensor, Tensor | None], Linear]  # copies a weight [out, in]; takes a bias
    tolerance: float  # the largest error, relative to the output, of a kernel that works
    holds: Callable[[Tensor], bool] = lambda weight: True
    pack_parts: PackParts | None = None  # if it also takes quantised weights, and keeps them so
    prefers_parts: bool = False  # for dense weights too, which spares a float32 copy
    for_logits: Callable[[Linear], Linear] = lambda head: head  # may spare `lm_head` its rounding


@dataclass(frozen=True)
class Embedding:
    """A look-up of tokens. A narrower table stays so, and only its rows are widened."""

    table: Tensor | PackedMatrix
    dtype: torch.dtype
    factor: float | None = None  # on every row

    def __call__(self, tokens: Tensor) -> Tensor:
        table = self.table
        rows = table[tokens].to(self.dtype) if isinstance(table, Tensor) else table.look_up(tokens)
        return rows if self.factor is None else rows * torch.tensor(self.factor).to(self.dtype)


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
        self.made: dict[str, Linear] = {}  # the embeddings and `lm_head`, which a head may share
        # What `pack_parts` made, by its layers. Any that are put here first are not made again.
        self.packed: dict[str, PackedMatrix] = {}
        self._used: Counter[str] = Counter()
        self._scratch = threading.local()
        self._packed_alone: WeakKeyDictionary[QuantisedMatrix, PackedMatrix] = WeakKeyDictionary()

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
        if ["lm_head"] in groups:
            self.made["lm_head"] = linears[groups.index(["lm_head"])]
        return linears

    def place(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a tensor to the device, by default in the working dtype."""
        weight = self.source.tensors[name]
        dense = weight.dense() if isinstance(weight, QuantisedMatrix) else weight
        copy = dense.to(self.device, dtype or self.dtype, copy=True)
        self.source.release(name)
        return copy

    def embedding(self, layer: str) -> Linear:
        """Makes a look-up of tokens, which on one rank is an `Embedding`."""
        self.made[layer] = self._joined(layer, Embedding(self._table(layer), self.dtype))
        return self.made[layer]

    def _table(self, layer: str) -> Tensor | PackedMatrix:
        weight = self.source.tensors[name := f"{layer}.weight"]
        if isinstance(weight, QuantisedMatrix):
            packed = self._packed_alone.get(weight) or self._pack_parts([layer], [weight], None)[1]
            self.source.release(name)
            return packed
        return self.place(name, min(self.dtype, weight.dtype, key=lambda dtype: dtype.itemsize))

    def _pack_group(self, layers: list[str]) -> tuple[LinearKernel, Linear, int]:
        parts = [self.source.tensors[f"{layer}.weight"] for layer in layers]
        has_bias = f"{layers[0]}.bias" in self.source.tensors
        bias = torch.cat([self.place(f"{layer}.bias") for layer in layers]) if has_bias else None
        dense = [part for part in parts if isinstance(part, DenseMatrix)]
        is_dense = len(dense) == len(parts) and not self.kernels[0].prefers_parts
        kernel, linear = (
            self._pack_dense(dense, bias) if is_dense else self._pack_parts(layers, parts, bias)
        )
        if layers == ["lm_head"]:
            linear = kernel.for_logits(linear)
        for layer in layers:
            self.source.release(f"{layer}.weight")
        return kernel, self._joined(layers[0], linear), sum(part.numel() for part in parts)

    def _pack_dense(
        self, parts: list[DenseMatrix], bias: Tensor | None
    ) -> tuple[LinearKernel, Linear]:
        size = sum(part.numel() for part in parts)
        # Fresh memory for each matrix would spend a third of the loading time on page faults.
        if len(getattr(self._scratch, "buffer", ())) < size:
            self._scratch.buffer = torch.empty(size, dtype=self.dtype, device=self.device)
        weight = self._scratch.buffer[:size].view(-1, parts[0].shape[1])
        for rows, part in zip(weight.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part if isinstance(part, Tensor) else part.dense())
        kernel = next(kernel for kernel in self.kernels if kernel.holds(weight))
        return kernel, kernel.pack(weight, bias)

    def _pack_parts(
        self, layers: list[str], parts: list[Weight], bias: Tensor | None
    ) -> tuple[LinearKernel, PackedMatrix]:
        kernel, pack = next((k, k.pack_parts) for k in self.kernels if k.pack_parts)
        if (name := " ".join(layers)) not in self.packed:
            self.packed[name] = pack(parts, bias, self.device, self.dtype)
        packed = self.packed[name]
        if len(parts) == 1 and isinstance(parts[0], QuantisedMatrix):
            self._packed_alone[parts[0]] = packed
        return kernel, packed

    def _joined(self, layer: str, linear: Linear) -> Linear:
        return self.joins[layer](linear) if layer in self.joins else linear
