"""Chooses the linear kernel by trying each on this machine."""

import math
import time

import structlog
import torch
from torch import Tensor

from specfleet_common.errors import FatalError, first_line
from specfleet_workers.engine.backends.torch.kernels import PORTABLE
from specfleet_workers.engine.weights.packing import Linear, LinearKernel

# A pass streams its weights from memory, so the probe's should overflow the processor's caches.
_MAX_PROBE_WEIGHTS = 2**25
_ROWS = (1, 8)
_REPEATS = 7
# Kernels are listed smallest first. A later one has to win by more than a busy machine's noise.
_MARGIN = 1.5

log = structlog.get_logger()


def rank_kernels(
    kernels: list[LinearKernel], wanted: str, dtype: torch.dtype, width: int, num_weights: int
) -> list[LinearKernel]:
    """Gives the kernels that work, best first, or with `wanted` first."""
    if wanted == "portable" or (wanted == "auto" and kernels == [PORTABLE]):
        return [PORTABLE]
    height = max(width, min(num_weights, _MAX_PROBE_WEIGHTS) // width)
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(height, width, generator=random).half().to(dtype)
    x = torch.randn(max(_ROWS), width, generator=random).to(dtype)
    linears = _working(kernels, weight, x)
    seconds = _time(linears, x)
    log.debug("kernel probe", **{k.name: f"{s * 1e3:.2f} ms" for k, s in seconds.items()})

    ranked = []
    while seconds:
        best = next(k for k in seconds if seconds[k] <= _MARGIN * min(seconds.values()))
        ranked.append(best)
        del seconds[best]
    if wanted != "auto":
        if wanted not in (names := [kernel.name for kernel in ranked]):
            raise FatalError(
                f"the {wanted} kernel does not run on this device in {dtype}; "
                f"these do: {', '.join(names)}"
            )
        ranked.sort(key=lambda kernel: kernel.name != wanted)
    return ranked


def _working(kernels: list[LinearKernel], weight: Tensor, x: Tensor) -> dict[LinearKernel, Linear]:
    """Packs `weight` for each kernel that gives the right sums.

    Operators are missing from some builds of torch, and wrong on some processors.
    """
    linears = {}
    expected = PORTABLE.pack(weight, None)(x).float()
    for kernel in kernels:
        try:
            linear = kernel.pack(weight, None)
            error = float((linear(x) - expected).abs().max() / expected.abs().max())
        except (AttributeError, RuntimeError, TypeError) as failure:
            log.debug("kernel does not run", kernel=kernel.name, cause=first_line(failure))
            continue
        if error <= max(kernel.tolerance, 4 * torch.finfo(x.dtype).eps):
            linears[kernel] = linear
        else:
            log.warning("kernel gives wrong sums", kernel=kernel.name, error=error)
    return linears


def _time(linears: dict[LinearKernel, Linear], x: Tensor) -> dict[LinearKernel, float]:
    """Times each kernel. Taking turns evicts each one's weights, and spreads noise over all."""
    best = {(kernel, rows): math.inf for rows in _ROWS for kernel in linears}
    for _ in range(_REPEATS):
        for kernel, rows in best:
            start = time.perf_counter()
            linears[kernel](x[:rows])
            best[kernel, rows] = min(best[kernel, rows], time.perf_counter() - start)
    return {kernel: sum(best[kernel, rows] for rows in _ROWS) for kernel in linears}
