"""A gated delta net over all the sequences of a pass, in two Triton kernels.

The first gives every step its queries, keys, values and gates, side by side. The second takes a few
columns of a head's matrix through a sequence's steps, in registers, by the rule that
models/delta_net.py gives. A token takes the same sums in a prompt, a tree or a replay.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_common.model.layer_states import RecurrentState
from specfleet_workers.engine.backends.cuda import delta_steps
from specfleet_workers.engine.backends.cuda.checks import check_can_run
from specfleet_workers.engine.cache.recurrence import NO_ROW, Walk
from specfleet_workers.engine.models.delta_net import NORM_EPS

IS_INTERPRETED: bool = triton.knobs.runtime.interpret

# One binary serves every layer and pass.
_jit: Callable[[Callable[..., Any]], Any] = triton.jit(
    do_not_specialize=["layer", "num_sequences", "num_steps"]
)

_STEP = tl.constexpr(delta_steps.STEP_SIZE)
_SEQUENCE = tl.constexpr(delta_steps.SEQUENCE_SIZE)
_NO_ROW = tl.constexpr(NO_ROW)
_NORM_EPS = tl.constexpr(NORM_EPS)
# So few columns fit the registers of one warp, whose sums need no barrier.
_COLUMNS = 8


class DeltaKernel:
    """The launcher of the two kernels. `mix` is a `Mix` for any of a model's delta nets."""

    def __init__(self, shape: RecurrentState, device: torch.device) -> None:
        check_can_run(device, IS_INTERPRETED)
        self._shape = shape
        self._steps: delta_steps.Steps | None = None
        self._sizes = {
            "key_heads": shape.num_key_heads,
            "value_heads": shape.num_value_heads,
            "key_dim": shape.key_dim,
            "value_dim": shape.value_dim,
            "state_size": shape.size,
            "enable_fp_fusion": False,  # or an unrolled step could round otherwise than the next
        }
        # The interpreter pays by the program, not by its size.
        self.steps_block = 256 if IS_INTERPRETED else 1
        self.heads_block = triton.next_power_of_2(shape.num_value_heads) if IS_INTERPRETED else 1
        self.columns_block = triton.next_power_of_2(shape.value_dim) if IS_INTERPRETED else _COLUMNS

    def mix(self, net: Any, layer: int, inputs: Tensor, walks: list[Walk]) -> Tensor:
        """A pass must begin with layer 0, which lays out the steps for them all."""
        shape = self._shape
        if layer == 0:
            self._steps = delta_steps.lay_out(walks, shape, inputs.device)
        steps = self._steps
        assert steps
        prepared = inputs.new_empty((steps.num_steps, shape.num_inputs), dtype=torch.float32)
        num_heads = 2 * shape.num_key_heads + shape.num_value_heads
        _prepare_steps[triton.cdiv(steps.num_steps, self.steps_block), num_heads](
            *(steps.numbers, steps.num_sequences, steps.num_steps, layer, inputs, prepared),
            *(net.conv1d.weight.contiguous(), net.A_log, net.dt_bias),
            num_taps=shape.num_taps,
            query_scale=shape.key_dim**-0.5,
            steps_block=self.steps_block,
            dims_block=triton.next_power_of_2(max(shape.key_dim, shape.value_dim)),
            num_warps=1,
            **self._sizes,
        )
        output = inputs.new_empty((len(inputs), shape.num_value_heads, shape.value_dim))
        num_strips = triton.cdiv(shape.value_dim, self.columns_block)
        head_tiles = triton.cdiv(shape.num_value_heads, self.heads_block)
        _take_steps[num_strips, head_tiles, steps.num_sequences](
            *(steps.numbers, steps.num_sequences, layer, prepared, output),
            heads_block=self.heads_block,
            lines_block=triton.next_power_of_2(shape.key_dim),
            columns_block=self.columns_block,
            num_warps=1,
            **self._sizes,
        )
        return output


@_jit
def _floats_at(address: tl.tensor) -> tl.tensor:
    return address.to(tl.pointer_type(tl.float32))


@_jit
def _read_inputs(
    step: tl.tensor,  # [steps, 1], in the table
    layer: tl.tensor,
    inputs: tl.tensor,
    places: tl.tensor,  # among a step's inputs
    mask: tl.tensor,
    num_inputs: tl.constexpr,
) -> tl.tensor:
    """Gives a step's inputs in float32, from the pass's rows or from where they were kept."""
    row = tl.load(step + 1)
    kept = _floats_at(tl.load(step + 2)) + layer * tl.load(step + 3)
    old = tl.load(kept + places, mask=mask & (row == _NO_ROW), other=0.0)
    new = tl.load(inputs + row * num_inputs + places, mask=mask & (row != _NO_ROW), other=0.0)
    return tl.where(row == _NO_ROW, old, new.to(tl.float32))


@_jit
def _take_inputs(
    step: tl.tensor,
    layer: tl.tensor,
    inputs: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    num_inputs: tl.constexpr,
) -> tl.tensor:
    """Gives a step's inputs, and keeps a row's for later passes."""
    values = _read_inputs(step, layer, inputs, places, mask, num_inputs)
    address = tl.load(step + 2)
    is_kept = mask & (tl.load(step + 1) != _NO_ROW) & (address != 0)
    tl.store(_floats_at(address) + layer * num_inputs + places, values, mask=is_kept)
    return values


@_jit
def _prepare_steps(
    numbers: tl.tensor,
    num_sequences: tl.tensor,
    num_steps: tl.tensor,
    layer: tl.tensor,
    inputs: tl.tensor,  # [rows, inputs]
    prepared: tl.tensor,  # [steps, inputs]: queries, keys, values, betas and decays
    taps: tl.tensor,  # [channels, taps], the oldest first
    log_rates: tl.tensor,
    rate_biases: tl.tensor,
    num_taps: tl.constexpr,
    query_scale: tl.constexpr,
    key_heads: tl.constexpr,
    value_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    state_size: tl.constexpr,
    steps_block: tl.constexpr,
    dims_block: tl.constexpr,
) -> None:
    num_channels: tl.constexpr = 2 * key_heads * key_dim + value_heads * value_dim
    num_inputs: tl.constexpr = num_channels + 2 * value_heads
    index = tl.program_id(0).to(tl.int64) * steps_block + tl.arange(0, steps_block)[:, None]
    is_step = index < num_steps
    table = numbers + num_sequences * _SEQUENCE
    step = table + tl.minimum(index, num_steps - 1) * _STEP
    head = tl.program_id(1)  # of queries, then of keys, then of values
    value_head = head - 2 * key_heads
    is_value = value_head >= 0
    dims = tl.arange(0, dims_block)[None, :]
    channels = head * key_dim + tl.maximum(value_head, 0) * (value_dim - key_dim) + dims
    is_dim = dims < tl.where(is_value, value_dim, key_dim)
    mask = is_step & is_dim

    stop = tl.load(step + 4)
    window_end = _floats_at(stop) + (layer + 1).to(tl.int64) * state_size
    total = tl.full([steps_block, dims_block], 0, tl.float32)
    earlier = step
    for back in tl.static_range(num_taps):
        if back == 0:
            values = _take_inputs(step, layer, inputs, channels, mask, num_inputs)
        else:
            earlier = table + tl.load(earlier) * _STEP
            values = _read_inputs(earlier, layer, inputs, channels, mask, num_inputs)
        if back < num_taps - 1:
            tl.store(window_end - (back + 1) * num_channels + channels, values, mask & (stop != 0))
        tap = tl.load(taps + channels * num_taps + (num_taps - 1 - back), mask=is_dim, other=0.0)
        total += values * tap.to(tl.float32)
    total *= _sigmoid(total)

    results = prepared + index * num_inputs
    if is_value:
        place = num_channels + value_head
        beta = _take_inputs(step, layer, inputs, place, is_step, num_inputs)
        tl.store(results + place, _sigmoid(beta), mask=is_step)
        place += value_heads
        rate = _take_inputs(step, layer, inputs, place, is_step, num_inputs)
        rate += tl.load(rate_biases + value_head).to(tl.float32)
        softplus = tl.maximum(rate, 0.0) + tl.log(1 + tl.exp(-tl.abs(rate)))
        decay = tl.exp(-tl.exp(tl.load(log_rates + value_head).to(tl.float32)) * softplus)
        tl.store(results + place, decay, mask=is_step)
    else:
        length = tl.sqrt(tl.sum(total * total, 1)[:, None] + _NORM_EPS)
        total *= tl.where(head < key_heads, query_scale, 1.0) / length
    tl.store(results + channels, total, mask=mask)


@_jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0)))


@_jit
def _take_steps(
    numbers: tl.tensor,
    num_sequences: tl.tensor,
    layer: tl.tensor,
    prepared: tl.tensor,
    output: tl.tensor,  # [rows, value heads, value dim]
    key_heads: tl.constexpr,
    value_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    state_size: tl.constexpr,
    heads_block: tl.constexpr,
    lines_block: tl.constexpr,
    columns_block: tl.constexpr,
) -> None:
    num_keys: tl.constexpr = key_heads * key_dim
    num_channels: tl.constexpr = 2 * num_keys + value_heads * value_dim
    num_inputs: tl.constexpr = num_channels + 2 * value_heads
    sequence = numbers + tl.program_id(2) * _SEQUENCE
    first, fork, end = tl.load(sequence), tl.load(sequence + 1), tl.load(sequence + 2)
    table = numbers + num_sequences * _SEQUENCE

    head = tl.program_id(1) * heads_block + tl.arange(0, heads_block)[:, None, None]
    line = tl.arange(0, lines_block)[None, :, None]
    column = tl.program_id(0) * columns_block + tl.arange(0, columns_block)[None, None, :]
    is_head = head < value_heads
    is_line = is_head & (line < key_dim)
    is_column = is_head & (column < value_dim)
    places = layer.to(tl.int64) * state_size + (head * key_dim + line) * value_dim + column
    lines = head // (value_heads // key_heads) * key_dim + line
    columns = head * value_dim + column

    matrix = tl.load(_floats_at(tl.load(sequence + 3)) + places, is_line & is_column, other=0.0)
    at_fork = matrix
    for index in range(first, end):
        step = table + index * _STEP
        parent, row, stop = tl.load(step), tl.load(step + 1), tl.load(step + 4)
        ready = prepared + index * num_inputs
        query = tl.load(ready + lines, mask=is_line, other=0.0)
        key = tl.load(ready + num_keys + lines, mask=is_line, other=0.0)
        value = tl.load(ready + 2 * num_keys + columns, mask=is_column, other=0.0)
        beta = tl.load(ready + num_channels + head, mask=is_head, other=0.0)
        decay = tl.load(ready + num_channels + value_heads + head, mask=is_head, other=0.0)

        matrix = tl.where(parent == index - 1, matrix, at_fork) * decay
        correction = beta * (value - tl.sum(matrix * key, 1)[:, None, :])
        matrix += key * correction
        at_fork = tl.where(index < fork, matrix, at_fork)
        tl.store(
            output + row * (value_heads * value_dim) + columns,
            tl.sum(matrix * query, 1)[:, None, :].to(output.dtype.element_ty),
            mask=is_column & (row != _NO_ROW),
        )
        if stop != 0:
            tl.store(_floats_at(stop) + places, matrix, mask=is_line & is_column)
