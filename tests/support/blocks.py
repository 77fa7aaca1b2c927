"""Random quantised matrices of every make."""

from dataclasses import replace

import torch
from hypothesis import strategies as st

from specfleet_workers.engine.weights.quantised import Blocks, Factors, QuantisedMatrix

TABLE = (-128, -104, -83, -65, -49, -35, -22, -10, 0, 13, 25, 38, 53, 69, 89, 127)


def rows_of(blocks, start, stop):
    def cut(numbers):
        if isinstance(numbers, Factors):
            return replace(numbers, coarse=cut(numbers.coarse), fine=cut(numbers.fine))
        return numbers[start:stop] if isinstance(numbers, torch.Tensor) else numbers

    names = "codes", "scales", "zeros", "offsets"
    return replace(blocks, **{name: cut(getattr(blocks, name)) for name in names})


def matrix_of(blocks, order=None):
    shape = tuple(blocks.codes.shape)
    return QuantisedMatrix(shape, "random", lambda start, stop: rows_of(blocks, start, stop), order)


@st.composite
def matrices(draw, inputs):
    """Draws a matrix of `inputs` inputs, in any mixture of what `Blocks` can hold."""
    random = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    outputs = draw(st.integers(1, 70))
    group = draw(st.sampled_from([16, 32, 32, 48, 96, 128, inputs, 20]))
    groups = -(-inputs // group)

    def int8s():
        return torch.randint(-128, 128, (outputs, groups), generator=random, dtype=torch.int8)

    def factors():
        dtype = draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32]))
        span = draw(st.sampled_from([None, 1, 3, 8]))
        coarse = torch.randn(outputs, -(-groups // (span or 1)), generator=random) / 256
        return Factors(coarse.to(dtype), int8s() if span else None, span or 1)

    order = torch.randperm(inputs, generator=random) if draw(st.booleans()) else None
    kind = draw(st.sampled_from([2, 3, 4, 4, 5, 6, 8, "table", "float8"]))
    if kind == "float8":
        codes = (torch.randn(outputs, inputs, generator=random) ** 5).clamp(-448, 448)
        return matrix_of(Blocks(codes.to(torch.float8_e4m3fn), 8, group, factors()), order)
    bits, table = (4, TABLE) if kind == "table" else (kind, None)
    codes = torch.randint(2**bits, (outputs, inputs), generator=random, dtype=torch.uint8)
    zeros = draw(st.sampled_from([0, -(2 ** (bits - 1)), None]))
    zeros = int8s() if zeros is None else zeros
    offsets = factors() if draw(st.booleans()) else None
    return matrix_of(Blocks(codes, bits, group, factors(), zeros, offsets, table), order)
