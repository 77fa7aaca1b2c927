"""Finds the linear kernels that work on this machine.

Kernels round differently, so nothing is timed: a busy machine must choose as an idle one does.
"""

import structlog
import torch

from specfleet_common.errors import FatalError, first_line
from specfleet_workers.engine.backends.torch.kernels import PORTABLE
from specfleet_workers.engine.weights.packing import LinearKernel

_OUTPUTS = 256
_ROWS = 8

log = structlog.get_logger()


def working_kernels(
    kernels: list[LinearKernel], wanted: str, dtype: torch.dtype, width: int
) -> list[LinearKernel]:
    """Gives those that work, in their order, or with `wanted` first."""
    if wanted == "portable" or (wanted == "auto" and kernels == [PORTABLE]):
        return [PORTABLE]
    working = [kernel for kernel in kernels if _works(kernel, dtype, width)]
    if wanted not in ("auto", *(names := [kernel.name for kernel in working])):
        raise FatalError(
            f"the {wanted} kernel does not run on this device in {dtype}; "
            f"these do: {', '.join(names)}"
        )
    return sorted(working, key=lambda kernel: kernel.name != wanted)


def _works(kernel: LinearKernel, dtype: torch.dtype, width: int) -> bool:
    """Operators are missing from some builds of torch, and wrong on some processors."""
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(_OUTPUTS, width, generator=random).half().to(dtype)
    x = torch.randn(_ROWS, width, generator=random).to(dtype)
    expected = PORTABLE.pack(weight, None)(x).float()
    try:
        error = float((kernel.pack(weight, None)(x) - expected).abs().max() / expected.abs().max())
    except (AttributeError, RuntimeError, TypeError) as failure:
        log.debug("kernel does not run", kernel=kernel.name, cause=first_line(failure))
        return False
    is_right = error <= max(kernel.tolerance, 4 * torch.finfo(dtype).eps)
    if not is_right:
        log.warning("kernel gives wrong sums", kernel=kernel.name, error=error)
    return is_right
