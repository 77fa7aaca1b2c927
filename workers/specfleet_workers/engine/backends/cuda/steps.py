"""The steps between a Llama-shaped layer's matrices, as one Triton kernel each.

With four matrices and attention's two kernels, a layer is ten launches. All arithmetic is in
float32, and a row's never depends on the number of rows. Nothing is written in place, since Triton
may have several warps load one element.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from specfleet_workers.engine.batch import Tensors
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.models.steps import HeadNorms, PortableSteps, Rotate

# Or each width would get binaries of its own: these two lists lie at any multiple of 8 bytes.
_jit: Callable[[Callable[..., Any]], Any] = triton.jit(
    do_not_specialize=["num_rows", "positions", "slots"]
)

# What one program takes. The interpreter pays by the program, not by its size.
_ROWS_BLOCK, _HEADS_BLOCK = (64, 512) if triton.knobs.runtime.interpret else (1, 4)
_MAX_COLUMNS_BLOCK = 1024
_COLUMNS_A_WARP = 256


class TritonSteps:
    """`Steps` whose rotation also writes the keys and values to `cache`."""

    def __init__(self, portable: PortableSteps, cache: KVCache) -> None:
        self._sizes = portable
        self._cache = cache
        self._frequencies = portable.rotary.inv_freq.float().contiguous()

    def add_and_norm(self, x: Tensor, more: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        num_rows, width = x.shape
        total = x if more is None else x.new_empty(x.shape)
        normed = x.new_empty(x.shape)
        columns_block = triton.next_power_of_2(width)
        _add_and_norm[(triton.cdiv(num_rows, _ROWS_BLOCK),)](
            *(x, None if more is None else more.contiguous(), weight, total, normed, num_rows),
            eps=float(self._sizes.eps),
            width=width,
            rows_block=_ROWS_BLOCK,
            columns_block=columns_block,
            num_warps=min(16, max(1, columns_block // _COLUMNS_A_WARP)),
        )
        return total, normed

    def rotation(self, tensors: Tensors, like: Tensor) -> Rotate:
        return partial(self._rotate, tensors)

    def activate(self, gate_up: Tensor) -> Tensor:
        num_rows, width = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty((num_rows, width))
        columns_block = min(_MAX_COLUMNS_BLOCK, triton.next_power_of_2(width))
        _activate[triton.cdiv(num_rows, _ROWS_BLOCK), triton.cdiv(width, columns_block)](
            gate_up.contiguous(), output, num_rows, width, _ROWS_BLOCK, columns_block
        )
        return output

    def _rotate(
        self, tensors: Tensors, layer: int, qkv: Tensor, norms: HeadNorms
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the layer's pools as its keys and values, so that attention writes nothing."""
        sizes = self._sizes
        num_rows, all_heads, dim = qkv.shape
        keys, values = self._cache.pools[layer]
        query = qkv.new_empty((num_rows, sizes.num_heads, dim))
        _rotate_and_store[(triton.cdiv(num_rows * all_heads, _HEADS_BLOCK),)](
            *(qkv.contiguous(), *(norms or (None, None)), self._frequencies),
            *(tensors.positions, tensors.slots, query, keys, values, num_rows, keys.stride(0)),
            factor=float(sizes.rotary.attention_scaling),
            eps=float(sizes.eps),
            num_heads=sizes.num_heads,
            num_kv_heads=sizes.num_kv_heads,
            dim=dim,
            lines_block=_HEADS_BLOCK,
            half_block=triton.next_power_of_2(dim // 2),
            enable_fp_fusion=False,  # or a head's place in its block could choose its rounding
        )
        return query.transpose(0, 1), keys, values


@_jit
def _add_and_norm(
    x: tl.tensor,
    more: tl.tensor | None,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    rows_block: tl.constexpr,
    columns_block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * rows_block + tl.arange(0, rows_block)[:, None]
    column = tl.arange(0, columns_block)[None, :]
    place = row * width + column
    is_held = (row < num_rows) & (column < width)
    numbers = tl.load(x + place, mask=is_held, other=0.0).to(tl.float32)
    weights = tl.load(weight + column, mask=column < width, other=0.0).to(tl.float32)
    if more is not None:
        numbers += tl.load(more + place, mask=is_held, other=0.0).to(tl.float32)
        rounded = numbers.to(total.dtype.element_ty)
        tl.store(total + place, rounded, mask=is_held)
        numbers = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(numbers * numbers, 1) / width + eps)[:, None]
    tl.store(normed + place, (numbers * scale * weights).to(normed.dtype.element_ty), mask=is_held)


@_jit
def _rotate_and_store(
    qkv: tl.tensor,  # [rows, heads + 2 * kv heads, dim]. A line is one head of one row
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    frequencies: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query: tl.tensor,  # [rows, heads, dim]
    keys: tl.tensor,  # [kv heads, slots, dim]
    values: tl.tensor,
    num_rows: tl.tensor,
    kv_head_stride: tl.tensor,
    factor: tl.constexpr,  # on the cosines and sines
    eps: tl.constexpr,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    dim: tl.constexpr,
    lines_block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64) * lines_block + tl.arange(0, lines_block)[:, None]
    pair = tl.arange(0, half_block)[None, :]
    row = line // (num_heads + 2 * num_kv_heads)
    head = line % (num_heads + 2 * num_kv_heads)
    is_row = row < num_rows
    is_pair = pair < dim // 2
    is_held = is_row & is_pair
    is_query = head < num_heads
    is_value = head >= num_heads + num_kv_heads
    source = qkv + line * dim + pair
    first = tl.load(source, mask=is_held, other=0.0)
    second = tl.load(source + dim // 2, mask=is_held, other=0.0)

    x = first.to(tl.float32)
    y = second.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / dim + eps)[:, None]
        x *= scale * _either(is_query, query_norm, key_norm, pair, is_pair)
        y *= scale * _either(is_query, query_norm, key_norm, pair + dim // 2, is_pair)
    position = tl.load(positions + row, mask=is_row, other=0).to(tl.float32)
    angle = position * tl.load(frequencies + pair, mask=is_pair, other=0.0)
    cos = tl.cos(angle) * factor
    sin = tl.sin(angle) * factor
    new_first = (x * cos - y * sin).to(first.dtype)
    new_second = (y * cos + x * sin).to(first.dtype)

    place = (row * num_heads + head) * dim + pair
    _store_halves(query + place, new_first, new_second, is_held & is_query, dim)
    slot = tl.load(slots + row, mask=is_row, other=0)
    place = (head - num_heads) % num_kv_heads * kv_head_stride + slot * dim + pair
    _store_halves(keys + place, new_first, new_second, is_held & ~is_query & ~is_value, dim)
    _store_halves(values + place, first, second, is_held & is_value, dim)


@_jit
def _either(
    is_query: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    for_query = tl.load(query_norm + at, mask=mask, other=0.0).to(tl.float32)
    for_key = tl.load(key_norm + at, mask=mask, other=0.0).to(tl.float32)
    return tl.where(is_query, for_query, for_key)


@_jit
def _store_halves(
    places: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, dim: tl.constexpr
) -> None:
    tl.store(places, first, mask=mask)
    tl.store(places + dim // 2, second, mask=mask)


@_jit
def _activate(
    gate_up: tl.tensor,
    output: tl.tensor,
    num_rows: tl.tensor,
    width: tl.constexpr,
    rows_block: tl.constexpr,
    columns_block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * rows_block + tl.arange(0, rows_block)[:, None]
    column = tl.program_id(1) * columns_block + tl.arange(0, columns_block)[None, :]
    is_held = (row < num_rows) & (column < width)
    source = gate_up + row * (2 * width) + column
    gate = tl.load(source, mask=is_held, other=0.0).to(tl.float32)
    up = tl.load(source + width, mask=is_held, other=0.0).to(tl.float32)
    product = gate * tl.sigmoid(gate) * up
    tl.store(output + row * width + column, product.to(output.dtype.element_ty), mask=is_held)
