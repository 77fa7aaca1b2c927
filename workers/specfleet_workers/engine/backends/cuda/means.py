"""Takes the means in transformers' norms in one order of summation, in Triton.

torch shares a row among more threads when there are few rows, which changes the last bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode

# An address that Triton knew to be aligned would get wider loads, and with them another order.
_jit: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=["x", "num_rows"])

# The interpreter pays by the program, not by its size.
_ROWS_BLOCK = 256 if triton.knobs.runtime.interpret else 1


def row_means(x: Tensor) -> Tensor:
    """Gives `x.mean(-1, keepdim=True)`."""
    x = x.contiguous()
    width = x.shape[-1]
    means = x.new_empty((*x.shape[:-1], 1))
    if num_rows := means.numel():
        _average[(triton.cdiv(num_rows, _ROWS_BLOCK),)](
            x, means, num_rows, width, _ROWS_BLOCK, triton.next_power_of_2(width)
        )
    return means


def use_row_means(model: Any, device: torch.device) -> None:
    """Gives them to the norms that are written out in torch's operations. Raises if they are wrong.

    The norms that torch has as one operation go row by row already.
    """
    x = torch.arange(3.0 * model.config.hidden_size, device=device).view(3, -1)
    if not torch.allclose(row_means(x), x.mean(-1, keepdim=True)):
        raise ValueError("the means for norms differ from the portable path's")
    for module in model.modules():
        if "Norm" in type(module).__name__ and not type(module).__module__.startswith("torch."):
            module.forward = partial(_with_row_means, module.forward)


def _with_row_means(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with _RowMeans():
        return forward(*args, **kwargs)


class _RowMeans(TorchFunctionMode):
    """Hands each mean over the last dimension to `row_means`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.mean and args[1:] == (-1,) and kwargs == {"keepdim": True}:
            return row_means(args[0])
        return func(*args, **kwargs or {})


@_jit
def _average(
    x: tl.tensor,
    means: tl.tensor,
    num_rows: tl.tensor,
    width: tl.constexpr,
    rows_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * rows_block + tl.arange(0, rows_block)
    column = tl.arange(0, block)
    is_held = (row < num_rows)[:, None] & (column < width)[None, :]
    values = tl.load(x + row[:, None] * width + column[None, :], mask=is_held, other=0.0)
    mean = tl.sum(values.to(tl.float32), 1) / width
    tl.store(means + row, mean.to(means.dtype.element_ty), mask=row < num_rows)
