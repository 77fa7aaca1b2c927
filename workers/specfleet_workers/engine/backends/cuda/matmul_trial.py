"""Compares the Triton matmul with the portable path, on one matrix of each kind in the model."""

import torch
from torch import Tensor

from specfleet_workers.engine.backends.cuda.checks import check_errors
from specfleet_workers.engine.backends.cuda.matrix import Matmuls, TritonMatrix


def check_products(matmuls: Matmuls) -> None:
    """Raises if a product is wrong. It also compiles every binary that a pass can need."""
    for matrix in _one_of_each_kind(matmuls):
        x = _rows_for(matrix)
        expected = matrix.widened(x).float()
        # By the output, or one large bias, as Qwen2.5's keys have, would excuse any product.
        sizes = expected.abs().amax(0)
        sizes = sizes.clamp_min(sizes.median()).clamp_min(1e-6)
        tolerance = max(1e-4, 4 * torch.finfo(matrix.dtype).eps)
        for width in _widths(matrix):
            check_errors((matrix(x[:width]) - expected[:width]).abs() / sizes, tolerance)


def check_order(matmuls: Matmuls) -> None:
    """Raises unless a row has the same bits in every tile, and at another place in it.

    Rounding to 16 bits hides most differences, so every row goes through every tile.
    """
    for matrix in _one_of_each_kind(matmuls):
        x = _rows_for(matrix)
        widest = matrix(x)
        for width in _widths(matrix)[:-1]:
            if not torch.equal(torch.cat([matrix(rows) for rows in x.split(width)]), widest):
                raise ValueError(f"a row's sums differ between {width} and {len(x)} rows")


def _one_of_each_kind(matmuls: Matmuls) -> list[TritonMatrix]:
    kinds = {
        (matrix.output_dtype, *(kernel.variant for kernel in matrix.kernels)): matrix
        for matrix in matmuls.matrices
    }
    return [kinds[kind] for kind in sorted(kinds, key=str)]


def _widths(matrix: TritonMatrix) -> list[int]:
    return sorted({width for kernel in matrix.kernels for width in kernel.widths})


def _rows_for(matrix: TritonMatrix) -> Tensor:
    random = torch.Generator().manual_seed(0)
    x = torch.randn(_widths(matrix)[-1], matrix.num_inputs, generator=random)
    return x.to(matrix.device, matrix.dtype)
