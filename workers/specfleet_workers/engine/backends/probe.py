"""Chooses the linear kernel by trying each on this machine."""

import math
import time

import structlog
import torch

from specfleet_common.errors import FatalError, first_line
from specfleet_workers.engine.backends.torch.kernels import (
    FP16,
    INT8,
    NATIVE,
    NATIVE_INT8,
    ONEDNN,
    PORTABLE,
    Kernel,
    Linear,
)

# A pass streams its weights from memory, so the trial's should overflow the processor's caches.
MAX_TRIAL_WEIGHTS = 2**25
_ROWS = (1, 8)
_REPEATS = 7
# Kernels are listed smallest first. A later one has to win by more than a busy machine's noise.
_MARGIN = 1.5

log = structlog.get_logger()


def candidates(device: torch.device, dtype: torch.dtype, *, lossy: bool) -> list[Kernel]:
    if device.type != "cpu":
        return [PORTABLE]
    if dtype != torch.float32:
        return [ONEDNN, PORTABLE]
    return [*([NATIVE_INT8, INT8] if lossy else [NATIVE]), FP16, ONEDNN, PORTABLE]


def rank_kernels(
    kernels: list[Kernel], wanted: str, dtype: torch.dtype, width: int, num_weights: int
) -> list[Kernel]:
    """Those that work, best first. A matrix takes the first that holds it; the last holds any."""
    if wanted == "portable" or (wanted == "auto" and kernels == [PORTABLE]):
        return [PORTABLE]
    height = max(width, min(num_weights, MAX_TRIAL_WEIGHTS) // width)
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


def _working(kernels: list[Kernel], weight: torch.Tensor, x: torch.Tensor) -> dict[Kernel, Linear]:
    """Operators are missing from some builds of torch, and wrong on some processors."""
    linears = {PORTABLE: PORTABLE.pack(weight, None)}
    if kernels == [PORTABLE]:
        return linears
    expected = linears[PORTABLE](x).float()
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
    return {kernel: linears[kernel] for kernel in kernels if kernel in linears}


def _time(linears: dict[Kernel, Linear], x: torch.Tensor) -> dict[Kernel, float]:
    """Taking turns evicts each one's weights, and spreads any noise over all."""
    best = {(kernel, rows): math.inf for rows in _ROWS for kernel in linears}
    for _ in range(_REPEATS):
        for kernel, rows in best:
            start = time.perf_counter()
            linears[kernel](x[:rows])
            best[kernel, rows] = min(best[kernel, rows], time.perf_counter() - start)
    return {kernel: sum(best[kernel, rows] for rows in _ROWS) for kernel in linears}
