"""Turns a checkpoint's matrices into kernels a few at a time, so that it is never held twice."""

import ctypes
import mmap
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specfleet_workers.engine.backends.torch.kernels import Kernel, Linear
from specfleet_workers.engine.weights.progress import Progress

# For a module that holds one rank's part: what makes the whole output from that part's.
Join = Callable[[Linear], Linear]
Joins = Mapping[nn.Module, Join]

_MAX_THREADS = 4


class PackedLinear(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.forward = linear


class NarrowEmbedding(nn.Module):
    """Keeps the table in the checkpoint's dtype, and widens only the rows that are looked up."""

    def __init__(self, table: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._table, self._dtype = table, dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return self._table[tokens].to(self._dtype)


def matrices(model: nn.Module) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, Conv1D)}


class Packer:
    def __init__(
        self,
        model: nn.Module,
        kernels: list[Kernel],
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress,
        joins: Joins,
    ) -> None:
        self.device, self.dtype = device, dtype
        self._kernels, self._joins = kernels, joins
        self._progress = progress
        self._used: Counter[str] = Counter()
        parameters = model.named_parameters(remove_duplicate=False)
        self._users = Counter(parameter.data_ptr() for _, parameter in parameters)
        self._scratch = threading.local()

    @property
    def kernel_names(self) -> str:
        return "+".join(name for name, _ in self._used.most_common())

    def pack(self, groups: list[list[Any]]) -> list[Linear]:
        """One kernel for each group's outputs side by side. The modules' weights are spent."""
        # torch packs a matrix on one core.
        pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS))
        linears = []
        try:
            for kernel, linear, size in pool.map(self._pack_group, groups):
                linears.append(linear)
                self._used[kernel.name] += 1
                self._progress.advance(size)
        finally:
            pool.shutdown(cancel_futures=True)
        return linears

    def place(self, parameter: Tensor) -> Tensor:
        """A copy on the device in the working dtype, which does not depend on the file."""
        copy = parameter.detach().to(self.device, self.dtype, copy=True)
        self._spend(parameter)
        return copy

    def embedding(self, module: Any) -> nn.Module:
        placed, join = self._place_embedding(module), self._joins.get(module)
        return PackedLinear(join(placed)) if join else placed

    def _place_embedding(self, module: Any) -> nn.Module:
        if type(module) is nn.Embedding and module.weight.dtype.itemsize < self.dtype.itemsize:
            return NarrowEmbedding(module.weight.detach().to(self.device, copy=True), self.dtype)
        self.place_own([module])
        if hasattr(module, "scalar_embed_scale"):
            # Gemma's scale was rounded to the checkpoint's dtype when the model was built.
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device=self.device)
        placed: nn.Module = module
        return placed

    def place_own(self, modules: Iterable[nn.Module]) -> None:
        """Places the parameters and buffers that the modules hold themselves."""
        for module in modules:
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(self.place(parameter), requires_grad=False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self.device))

    def _pack_group(self, modules: list[Any]) -> tuple[Kernel, Linear, int]:
        parts = [m.weight.detach().T if type(m) is Conv1D else m.weight.detach() for m in modules]
        size = sum(part.numel() for part in parts)
        # Fresh memory for each matrix would spend a third of the loading time on page faults.
        if len(getattr(self._scratch, "buffer", ())) < size:
            self._scratch.buffer = torch.empty(size, dtype=self.dtype, device=self.device)
        weight = self._scratch.buffer[:size].view(-1, parts[0].shape[1])
        for rows, part in zip(weight.split([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part)
        for module in modules:
            self._spend(module.weight)
            module.weight = None
        bias = None if modules[0].bias is None else torch.cat([self.place(m.bias) for m in modules])
        kernel = next(kernel for kernel in self._kernels if kernel.holds(weight))
        linear, join = kernel.pack(weight, bias), self._joins.get(modules[0])
        return kernel, join(linear) if join else linear, size

    def _spend(self, parameter: Tensor) -> None:
        if self._users[parameter.data_ptr()] == 1:  # a tied weight is read again
            _release_pages(parameter)


def _release_pages(tensor: Tensor) -> None:
    """Returns a spent tensor's memory now.

    A checkpoint is one mapped file, and pages that were read stay resident for as long as any
    of its tensors lives: a whole second copy of the model by the end of loading.
    """
    if sys.platform != "linux" or not tensor.is_contiguous():
        return
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
