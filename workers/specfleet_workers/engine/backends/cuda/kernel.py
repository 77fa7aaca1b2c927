"""Tree attention that reads the KV cache's pages where they lie, in Triton.

A program takes one tile of rows, one KV head and one part of the tile's keys. The heads that share
those keys become more rows of its matrix, so the keys are read once. A second, small kernel joins
the parts. Whatever changes between passes is read from the layout's array, so that each kernel is
compiled once for a model, and a CUDA graph can replay it.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_workers.engine.backends.cuda import layout
from specfleet_workers.engine.cache.pages import PAGE_SIZE

IS_INTERPRETED: bool = triton.knobs.runtime.interpret

# Otherwise the start-up trial's window would get another binary than the model's.
_jit: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=["window"])

_PAGE = tl.constexpr(PAGE_SIZE)
_HEADER = tl.constexpr(layout.HEADER_SIZE)
_PROGRAM = tl.constexpr(layout.PROGRAM_SIZE)
_NODE = tl.constexpr(layout.NODE_SIZE)
_PARTS = tl.constexpr(layout.MAX_PARTS)
_FAR = tl.constexpr(2**30)
# In place of -inf as a running maximum: a part may hold no key that a row sees.
_LOWEST = tl.constexpr(-1e30)
# The heads of rows that one program joins. The interpreter pays by the program, not by its size.
_JOINED = 256 if IS_INTERPRETED else 4


class AttentionKernel:
    """The launcher of the two Triton kernels, with block sizes for one shape of attention."""

    def __init__(self, group: int, num_kv_heads: int, dim: int, dtype: torch.dtype) -> None:
        dims_block = max(16, triton.next_power_of_2(dim))
        # Blocks fit any card's shared memory. Without tensor cores they must fit its registers.
        is_old = not IS_INTERPRETED and triton.runtime.driver.active.get_current_target().arch < 80
        budget = 2**11 if is_old or dtype == torch.float32 else 2**13
        keys_block = min(64, max(16, budget // dims_block))
        rows_block = max(keys_block, triton.next_power_of_2(group))
        self.tile_rows: int = rows_block // group
        self._sizes = {"num_heads": group * num_kv_heads, "dim": dim, "dims_block": dims_block}
        self._blocks = {"group": group, "rows_block": rows_block, "keys_block": keys_block}

    def __call__(
        self,
        numbers: Tensor,  # see layout.py
        num_programs: int,  # and partial results: at least as many as `numbers` has
        num_results: int,
        query: Tensor,  # [heads, rows, dim]
        keys: Tensor,  # [kv heads, slots, dim], with those of the rows
        values: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:  # [rows, heads, dim], zero in the padding
        num_heads, num_rows, dim = query.shape
        means = query.new_empty((num_results * num_heads, dim), dtype=torch.float32)
        weights = means.new_empty(len(means))
        _attend_to_part[num_programs, len(keys)](
            *(numbers, query, keys, values, means, weights, *query.stride(), keys.stride(0)),
            *(float(scale), min(window or _FAR.value, _FAR.value), float(softcap or 0)),
            **self._sizes,
            **self._blocks,
            num_warps=4,
            num_stages=2,
        )
        output = query.new_empty((num_rows, num_heads, dim))
        _join_parts[(triton.cdiv(num_rows * num_heads, _JOINED),)](
            numbers, means, weights, output, lines_block=_JOINED, **self._sizes
        )
        return output


@_jit
def _describe(
    nodes: tl.tensor, key: tl.tensor, num_tokens: tl.tensor, is_real: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives each key's position, and the numbers of the nodes that see it. All see a token."""
    is_node = is_real & (key >= num_tokens)
    node = nodes + (key - num_tokens) * _NODE
    depth = tl.load(node, mask=is_node, other=0).to(tl.int32)
    first = tl.load(node + 1, mask=is_node, other=0).to(tl.int32)
    end = tl.load(node + 2, mask=is_node, other=_FAR).to(tl.int32)
    return tl.where(is_node, num_tokens - 1 + depth, key), first, end


@_jit
def _attend_to_part(
    numbers: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    means: tl.tensor,  # [results, heads, dim]: attention over each part alone
    weights: tl.tensor,  # [results, heads]: the logarithm of each part's softmax sum
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    dim_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.constexpr,
    num_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    rows_block: tl.constexpr,
    keys_block: tl.constexpr,
    dims_block: tl.constexpr,
) -> None:
    program, kv_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    if program >= tl.load(numbers + 1):
        return
    starts = numbers + _HEADER
    work = starts + tl.load(numbers) + 1 + program * _PROGRAM
    part, first_row = tl.load(work).to(tl.int32), tl.load(work + 1)
    num_rows, first_key = tl.load(work + 2).to(tl.int32), tl.load(work + 3).to(tl.int32)
    num_tokens = tl.load(work + 4).to(tl.int32)
    pages, nodes = numbers + tl.load(work + 5), numbers + tl.load(work + 6)
    first_result = tl.load(starts + first_row)
    num_parts = (tl.load(starts + first_row + 1) - first_result).to(tl.int32)

    lines, dims = tl.arange(0, rows_block), tl.arange(0, dims_block)
    is_row, is_dim = lines // group < num_rows, dims < dim
    row, head = first_row + lines // group, kv_head * group + lines % group
    row_key = first_key + lines // group
    row_position, row_number, _ = _describe(nodes, row_key, num_tokens, is_row)
    q = tl.load(
        query + (head * head_stride + row * row_stride)[:, None] + dims[None, :] * dim_stride,
        mask=is_row[:, None] & is_dim[None, :],
        other=0.0,
    )

    # No row of the tile lies at a position before its first token, or before the first node.
    start = tl.maximum(0, tl.minimum(first_key, num_tokens) - window + 1)
    share = tl.cdiv(first_key + num_rows - start, num_parts * keys_block) * keys_block
    start += part * share
    stop = tl.minimum(start + share, first_key + num_rows)

    peak = tl.full([rows_block], _LOWEST, tl.float32)
    total = tl.zeros([rows_block], tl.float32)
    sums = tl.zeros([rows_block, dims_block], tl.float32)
    for block in range(start, stop, keys_block):
        key = block + tl.arange(0, keys_block)
        is_key = key < stop
        slot = tl.load(pages + key // _PAGE, mask=is_key, other=0) * _PAGE + key % _PAGE
        places = kv_head * kv_head_stride + slot[:, None] * dim + dims[None, :]
        is_held = is_key[:, None] & is_dim[None, :]
        k = tl.load(keys + places, mask=is_held, other=0.0)
        v = tl.load(values + places, mask=is_held, other=0.0)
        # "ieee" keeps float32 from being rounded to TF32, and means nothing to 16-bit inputs.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)  # tanh

        position, first, end = _describe(nodes, key, num_tokens, is_key)
        is_seen = is_key[None, :] & (key[None, :] <= row_key[:, None])
        is_seen &= (first[None, :] <= row_number[:, None]) & (row_number[:, None] < end[None, :])
        # By position, not by slot: a node lies further along in the cache than in the text.
        is_seen &= row_position[:, None] - position[None, :] < window
        scores = tl.where(is_seen, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fading, chances = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = total * fading + tl.sum(chances, 1)
        sums = tl.dot(chances.to(v.dtype), v, sums * fading[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # it saw nothing, and its peak gives it no weight
    place = (first_result + lines // group * num_parts + part) * num_heads + head
    tl.store(weights + place, peak + tl.log(total), mask=is_row)
    tl.store(
        means + place[:, None] * dim + dims[None, :],
        sums / total[:, None],
        mask=is_row[:, None] & is_dim[None, :],
    )


@_jit
def _join_parts(
    numbers: tl.tensor,
    means: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    num_heads: tl.constexpr,
    dim: tl.constexpr,
    lines_block: tl.constexpr,
    dims_block: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64) * lines_block + tl.arange(0, lines_block)
    parts, dims = tl.arange(0, _PARTS), tl.arange(0, dims_block)
    is_line, is_dim = line < tl.load(numbers) * num_heads, dims < dim
    start = numbers + _HEADER + line // num_heads
    result = tl.load(start, mask=is_line, other=0)[:, None] + parts[None, :]
    is_part = result < tl.load(start + 1, mask=is_line, other=0)[:, None]  # padding has none
    place = result * num_heads + (line % num_heads)[:, None]
    logs = tl.load(weights + place, mask=is_part, other=_LOWEST)
    shares = tl.exp(logs - tl.max(logs, 1)[:, None])
    shares /= tl.sum(shares, 1)[:, None]
    part_means = tl.load(
        means + place[:, :, None] * dim + dims[None, None, :],
        mask=is_part[:, :, None] & is_dim[None, None, :],
        other=0.0,
    )
    tl.store(
        output + line[:, None] * dim + dims[None, :],
        tl.sum(part_means * shares[:, :, None], 1).to(output.dtype.element_ty),
        mask=is_line[:, None] & is_dim[None, :],
    )
