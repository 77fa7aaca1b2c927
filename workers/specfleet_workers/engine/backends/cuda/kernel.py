"""Tree attention that reads the KV cache's pages where they lie, in Triton.

A program takes one tile of rows, one KV head and one or all parts of the tile's keys. The heads
that share those keys become more rows of its matrix, so the keys are read once. A second, small
kernel joins the parts. Whatever changes between passes is read from the layout's array, so that
each kernel is compiled once for a model, and a CUDA graph can replay it.

A row's bits depend on its own keys alone. A key's position fixes its part, its block and its place
in the block, and a block or a part in which a row sees nothing leaves its sums as they were.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_common.model.layer_states import PagedState
from specfleet_workers.engine.backends.cuda import layout
from specfleet_workers.engine.cache.pages import PAGE_SIZE

IS_INTERPRETED: bool = triton.knobs.runtime.interpret

# Otherwise the start-up trial's window would get another binary than the model's.
_jit: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=["window"])

_PAGE = tl.constexpr(PAGE_SIZE)
_HEADER = tl.constexpr(layout.HEADER_SIZE)
_PROGRAM = tl.constexpr(layout.PROGRAM_SIZE)
_NO_SLOT = tl.constexpr(layout.NO_SLOT)
_SPAN = tl.constexpr(layout.SPAN)
_PARTS = tl.constexpr(layout.NUM_PARTS)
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
        keys_block = min(layout.SPAN, max(16, budget // dims_block))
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
        state: PagedState,
        softcap: float | None,
        sinks: Tensor | None,  # [heads]
    ) -> Tensor:  # [rows, heads, dim], zero in the padding
        num_heads, num_rows, dim = query.shape
        sums = query.new_empty((num_results * num_heads, dim), dtype=torch.float32)
        scales = sums.new_empty((len(sums), 2))
        _attend_to_parts[num_programs, len(keys)](
            *(numbers, query, keys, values, sums, scales, *query.stride(), keys.stride(0)),
            *(float(scale), min(state.window or _FAR.value, _FAR.value), float(softcap or 0)),
            is_chunked=state.is_chunked,
            **self._sizes,
            **self._blocks,
            num_warps=4,
            num_stages=2,
            enable_fp_fusion=False,  # or the two kernels could round `_add_part` differently
        )
        output = query.new_empty((num_rows, num_heads, dim))
        _join_parts[(triton.cdiv(num_rows * num_heads, _JOINED),)](
            *(numbers, sums, scales, sinks, output),
            lines_block=_JOINED,
            **self._sizes,
            enable_fp_fusion=False,
        )
        return output


@_jit
def _count_blocks(end: tl.tensor, part: tl.tensor, keys_block: tl.constexpr) -> tl.tensor:
    """Gives how many of a part's blocks begin before the position `end`."""
    rest = tl.minimum(tl.maximum(end % (_SPAN * _PARTS) - part * _SPAN, 0), _SPAN)
    return (end // (_SPAN * _PARTS) * _SPAN + rest + keys_block - 1) // keys_block


@_jit
def _add_part(
    peak: tl.tensor,  # each line's highest score
    total: tl.tensor,  # of its chances, with the peak's as 1
    sums: tl.tensor,  # of its values, by those chances
    part_peak: tl.tensor,
    part_total: tl.tensor,
    part_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, part_peak)
    fading = tl.exp(peak - new_peak)
    share = tl.exp(part_peak - new_peak)
    new_sums = sums * fading[:, None] + part_sums * share[:, None]
    return new_peak, total * fading + part_total * share, new_sums


@_jit
def _attend_to_parts(
    numbers: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    all_sums: tl.tensor,  # [results, heads, dim]
    scales: tl.tensor,  # [results, heads, 2]: the peak and the total
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    dim_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.constexpr,
    is_chunked: tl.constexpr,
    num_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    rows_block: tl.constexpr,
    keys_block: tl.constexpr,
    dims_block: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program >= tl.load(numbers + 1):
        return
    kv_head = tl.program_id(1).to(tl.int64)
    width = tl.load(numbers)
    starts = numbers + _HEADER
    row_paths = starts + width + 1
    positions = row_paths + width
    work = positions + width + program * _PROGRAM
    first_part = tl.load(work).to(tl.int32)
    end_part = tl.load(work + 1).to(tl.int32)
    first_row = tl.load(work + 2)
    num_tokens = tl.load(work + 4).to(tl.int32)
    pages = numbers + tl.load(work + 5)
    paths = numbers + tl.load(work + 6)
    num_paths = tl.load(work + 7).to(tl.int32)
    path_length = tl.load(work + 8).to(tl.int32)

    lines = tl.arange(0, rows_block)
    dims = tl.arange(0, dims_block)
    is_row = lines // group < tl.load(work + 3)
    is_dim = dims < dim
    row = tl.where(is_row, first_row + lines // group, first_row)
    head = kv_head * group + lines % group
    row_position = tl.load(positions + row).to(tl.int32)
    row_path = tl.load(row_paths + row).to(tl.int32)
    q = tl.load(
        query + (head * head_stride + row * row_stride)[:, None] + dims[None, :] * dim_stride,
        mask=is_row[:, None] & is_dim[None, :],
        other=0.0,
    )
    # By position, not by slot: a node lies further along in the cache than in the text.
    reach = row_position % window if is_chunked else window - 1
    first_seen = tl.maximum(row_position - reach, 0)
    start = tl.min(first_seen) // keys_block * keys_block
    end = tl.max(row_position) + 1
    # A block before this holds only tokens. A later one is read once for each path.
    fork = tl.minimum(tl.maximum(num_tokens // keys_block * keys_block, start), end)

    peak = tl.full([rows_block], _LOWEST, tl.float32)
    total = tl.full([rows_block], 0, tl.float32)
    sums = tl.full([rows_block, dims_block], 0, tl.float32)
    for part in range(first_part, end_part):
        first_block = _count_blocks(start, part, keys_block)
        num_shared = _count_blocks(fork, part, keys_block) - first_block
        num_forked = _count_blocks(end, part, keys_block) - first_block - num_shared
        part_peak = tl.full([rows_block], _LOWEST, tl.float32)
        part_total = tl.full([rows_block], 0, tl.float32)
        part_sums = tl.full([rows_block, dims_block], 0, tl.float32)
        # One loop for both kinds of block, so that the same instructions sum them.
        for step in range(num_shared + num_forked * num_paths):
            past_fork = tl.maximum(step - num_shared, 0)
            path = past_fork % num_paths
            dealt = (first_block + step - past_fork + past_fork // num_paths) * keys_block
            block = (dealt // _SPAN * _PARTS + part) * _SPAN + dealt % _SPAN
            position = block + tl.arange(0, keys_block)
            is_key = position < end
            is_token = position < num_tokens
            place = tl.where(
                is_token,
                pages + position // _PAGE,
                paths + (path * path_length - num_tokens + position),
            )
            found = tl.load(place, mask=is_key, other=_NO_SLOT)
            slot = tl.where(is_token, found * _PAGE + position % _PAGE, found)
            places = kv_head * kv_head_stride + slot[:, None] * dim + dims[None, :]
            is_held = (found != _NO_SLOT)[:, None] & is_dim[None, :]
            k = tl.load(keys + places, mask=is_held, other=0.0)
            v = tl.load(values + places, mask=is_held, other=0.0)
            # "ieee" keeps float32 from being rounded to TF32, and means nothing to 16-bit inputs.
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if softcap > 0:
                scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)  # tanh

            last_seen = tl.where((block < fork) | (row_path == path), row_position, -1)
            is_seen = position[None, :] >= first_seen[:, None]
            is_seen &= position[None, :] <= last_seen[:, None]
            scores = tl.where(is_seen, scores, float("-inf"))

            new_peak = tl.maximum(part_peak, tl.max(scores, 1))
            fading = tl.exp(part_peak - new_peak)
            chances = tl.exp(scores - new_peak[:, None])
            part_total = part_total * fading + tl.sum(chances, 1)
            faded = part_sums * fading[:, None]
            part_sums = tl.dot(chances.to(v.dtype), v, faded, input_precision="ieee")
            part_peak = new_peak
        peak, total, sums = _add_part(peak, total, sums, part_peak, part_total, part_sums)

    result = (tl.load(starts + row) + first_part) * num_heads + head
    tl.store(scales + 2 * result, peak, mask=is_row)
    tl.store(scales + 2 * result + 1, total, mask=is_row)
    is_stored = is_row[:, None] & is_dim[None, :]
    tl.store(all_sums + result[:, None] * dim + dims[None, :], sums, mask=is_stored)


@_jit
def _join_parts(
    numbers: tl.tensor,
    all_sums: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor | None,
    output: tl.tensor,
    num_heads: tl.constexpr,
    dim: tl.constexpr,
    lines_block: tl.constexpr,
    dims_block: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64) * lines_block + tl.arange(0, lines_block)
    dims = tl.arange(0, dims_block)
    is_line = line < tl.load(numbers) * num_heads
    is_dim = dims < dim
    start = numbers + _HEADER + line // num_heads
    first = tl.load(start, mask=is_line, other=0)
    count = (tl.load(start + 1, mask=is_line, other=0) - first).to(tl.int32)  # padding has none

    peak = tl.full([lines_block], _LOWEST, tl.float32)
    total = tl.full([lines_block], 0, tl.float32)
    sums = tl.full([lines_block, dims_block], 0, tl.float32)
    for part in tl.range(0, tl.max(count), loop_unroll_factor=4):
        result = (first + part) * num_heads + line % num_heads
        is_part = part < count
        part_peak = tl.load(scales + 2 * result, mask=is_part, other=_LOWEST)
        part_total = tl.load(scales + 2 * result + 1, mask=is_part, other=0.0)
        part_sums = tl.load(
            all_sums + result[:, None] * dim + dims[None, :],
            mask=is_part[:, None] & is_dim[None, :],
            other=0.0,
        )
        peak, total, sums = _add_part(peak, total, sums, part_peak, part_total, part_sums)
    if sinks is not None:  # the limit keeps the padding's sum finite
        total += tl.exp(tl.minimum(tl.load(sinks + line % num_heads).to(tl.float32) - peak, 80.0))
    tl.store(
        output + line[:, None] * dim + dims[None, :],
        (sums / tl.where(total == 0, 1.0, total)[:, None]).to(output.dtype.element_ty),
        mask=is_line[:, None] & is_dim[None, :],
    )
