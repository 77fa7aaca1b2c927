"""Makes Triton's interpreter sum and round as a card does, and spares it needless work."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np


def _widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _in_bfloat16(numbers):
    """Gives the bits of the nearest number, or of the even one at a tie."""
    bits = np.asarray(numbers, np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(numbers), 0x7FC0, rounded).astype(np.uint16)


@contextmanager
def like_a_card():
    """A card sums every element of a product of tiles alike. NumPy's BLAS goes by its place.

    NumPy also has no bfloat16. Kernels may convert such numbers and `dot` them, and no more.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    cast, call = type(builder).cast_impl, interpreter.InterpretedFunction.__call__
    prepared = set()

    def numbers_of(handle):
        return _widened(handle.data) if handle.dtype.scalar == tl.bfloat16 else handle.data

    def dot(_builder, left, right, total, *_options):
        sides = (np.ascontiguousarray(numbers_of(x), total.data.dtype) for x in (left, right))
        product = np.einsum("ik,kj->ij", *sides)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    def convert(builder, source, wanted):
        if wanted.scalar == tl.bfloat16:
            return interpreter.TensorHandle(_in_bfloat16(numbers_of(source)), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(numbers_of(source), tl.float32)
        return cast(builder, source, wanted)

    def call_within_a_kernel(function, *args, **kwargs):
        """Triton would go through its whole language again at each call, as at a launch."""
        if function in prepared:
            return function.rewrite()(*args, **kwargs)
        prepared.add(function)
        return call(function, *args, **kwargs)

    # It looks for overflows at every sum of integers, but reports them only when debugging.
    options = replace(builder.options, sanitize_overflow=False)
    with (
        patch.multiple(type(builder), create_dot=dot, cast_impl=convert),
        patch.object(builder, "options", options),
        patch.object(interpreter.InterpretedFunction, "__call__", call_within_a_kernel),
    ):
        yield
