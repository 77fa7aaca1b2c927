"""Multiplies rows by a dense or quantised matrix, in Triton, in an order that no batch changes.

A matrix's inputs are cut into spans, by its shape alone. A span is summed block after block, in
float32, and then the spans are added in their order. In a narrow pass each span has a program of
its own, so that every processor has weights to read, and the last to end does the adding. In a
wide pass one program goes through them all. Either way it is one launch, and the same sums.

The weights are the left side of each product. A tile then has at least 64 lines however few rows
there are, and a card takes the same kind of tensor-core instruction for every tile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specfleet_workers.engine.backends.cuda.planes import PLANES, STRIP, StoredPlanes, plane_size
from specfleet_workers.engine.backends.torch.stored import StoredDense
from specfleet_workers.engine.weights.quantised import Factors

IS_INTERPRETED: bool = triton.knobs.runtime.interpret

_jit: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=["num_rows"])


@dataclass(frozen=True)
class Tile:
    """What one program computes. No tile changes a bit of the result."""

    outputs: int
    rows: int
    num_warps: int
    num_stages: int  # blocks on their way from memory at once


CARD_TILES = (Tile(64, 16, 4, 5), Tile(64, 64, 4, 4), Tile(128, 128, 8, 3))
# Without tensor cores, a tile's two sides must fit in registers.
_PLAIN_TILES = (Tile(32, 16, 4, 2),)
# The interpreter pays by the program, and NumPy's order of summation may follow the shape.
_INTERPRETED_TILES = (Tile(512, 32, 4, 2),)

_STRIP = tl.constexpr(STRIP)  # the inputs of one product of tiles
# The programs that a narrow pass should have: two for each processor of a large card. Those that
# unpack codes have less on its way from memory, so there should be more of them.
_DENSE_PROGRAMS = 256
_QUANTISED_PROGRAMS = 512
_MAX_SPANS = 8
_MIN_SPAN = 256  # inputs
_MAX_NARROW_ROWS = 256  # more rows fill a card without a program for each span
# The most tiles that can have several programs each: they are the smallest, of 32 by 16.
NUM_COUNTERS = 2 * _QUANTISED_PROGRAMS * _MAX_NARROW_ROWS // 16

# A float32 with these bits, plus a small number, is 2 ** 23 plus that number. A card converts
# integers at a fraction of the rate at which it subtracts.
_FLOAT_BITS = tl.constexpr(0x4B000000)
_FLOAT_BASE = tl.constexpr(2.0**23)


class MatmulKernel:
    """The launcher of the Triton kernel for one matrix, whose activations are in `dtype`.

    `counters` are `NUM_COUNTERS` zeros in int32, which each launch leaves as it found them.
    Matrices may share them if their launches are on one stream.
    """

    def __init__(
        self,
        stored: StoredDense | StoredPlanes,
        shape: tuple[int, int],
        bias: Tensor | None,
        counters: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self._num_outputs, inputs = shape
        self._bias = bias
        self._counters = counters
        self.tiles = tiles_for(dtype)  # narrowest first
        if isinstance(stored, StoredDense):
            self._weights = {**_NO_GROUPS, "weights": stored.weights, "block": STRIP}
            programs = _DENSE_PROGRAMS
        else:
            self._weights = _describe(stored, inputs)
            programs = _QUANTISED_PROGRAMS
        block = self._weights["block"]
        wanted = triton.cdiv(programs, triton.cdiv(self._num_outputs, CARD_TILES[0].outputs))
        num_spans = max(1, min(wanted, _MAX_SPANS, inputs // _MIN_SPAN))
        span = triton.cdiv(inputs, num_spans * block) * block
        self.num_spans: int = triton.cdiv(inputs, span)
        self._weights |= {"num_inputs": inputs, "span": span, "num_spans": self.num_spans}

    @property
    def variant(self) -> str:
        """Names all that Triton compiles for, so that a trial can take one matrix of each kind."""
        arguments = {**self._weights, "bias": self._bias, "outputs": self._num_outputs}
        return str({k: v.dtype if isinstance(v, Tensor) else v for k, v in arguments.items()})

    @property
    def widths(self) -> list[int]:
        """Gives numbers of rows that take every binary between them. None fills its last tile."""
        widest = self.tiles[-1].rows if self.num_spans == 1 else _MAX_NARROW_ROWS
        return [*(tile.rows - 1 for tile in self.tiles), widest + 3]

    def __call__(self, x: Tensor, output: Tensor) -> None:
        """Takes contiguous [rows, inputs], and fills [rows, outputs], which may be some columns."""
        num_rows = x.shape[0]
        tile = next((tile for tile in self.tiles if num_rows <= tile.rows), self.tiles[-1])
        num_tiles = -(-num_rows // tile.rows) * -(-self._num_outputs // tile.outputs)
        num_parts = self.num_spans if num_rows <= _MAX_NARROW_ROWS else 1
        sums = None
        if num_parts > 1:
            sums = x.new_empty((num_parts, num_rows, self._num_outputs), dtype=torch.float32)
        _multiply[num_tiles, num_parts](
            *(x, output, self._bias, sums, self._counters),
            *(num_rows, self._num_outputs, output.stride(0)),
            **self._weights,
            outputs_block=tile.outputs,
            rows_block=tile.rows,
            num_warps=tile.num_warps,
            # Codes of few bits come in long blocks, whose rows would fill the shared memory.
            num_stages=max(2, tile.num_stages + 1 - self._weights["block"] // STRIP),
        )


def tiles_for(dtype: torch.dtype) -> tuple[Tile, ...]:
    if IS_INTERPRETED:
        return _INTERPRETED_TILES
    is_old = triton.runtime.driver.active.get_current_target().arch < 80
    return _PLAIN_TILES if is_old or dtype == torch.float32 else CARD_TILES


_NO_GROUPS: dict[str, Any] = {
    **dict.fromkeys(["scales", "fine_scales", "offsets", "fine_offsets", "zeros", "table"]),
    **dict.fromkeys(["low", "high", "low_size", "size", "zero"], 0),
    **dict.fromkeys(["groups", "scale_spans", "offset_spans", "zero_spans"], 0),
    "is_float8": False,
}


def _describe(stored: StoredPlanes, inputs: int) -> dict[str, Any]:
    """Gives the kernel's arguments for quantised weights."""
    blocks = stored.blocks
    low, high = PLANES[blocks.bits]
    offsets = blocks.offsets or Factors(blocks.scales.coarse)
    num_groups = triton.cdiv(inputs, blocks.group)
    run = STRIP if blocks.group >= inputs else gcd(blocks.group, STRIP)
    return {
        "weights": blocks.codes.view(torch.uint8),
        "scales": blocks.scales.coarse,
        "fine_scales": blocks.scales.fine,
        "offsets": offsets.coarse if blocks.offsets else None,
        "fine_offsets": offsets.fine,
        "zeros": stored.zeros,
        "table": stored.table_words,
        "low": low,
        "high": high,
        "low_size": plane_size(inputs, low),
        "size": blocks.codes.shape[1],
        "groups": (blocks.group, num_groups, run),
        "scale_spans": (blocks.scales.coarse.shape[1], blocks.scales.groups_a_span),
        "offset_spans": (offsets.coarse.shape[1], offsets.groups_a_span),
        "zero_spans": (num_groups, 1),
        "zero": stored.zero,
        "is_float8": blocks.codes.dtype != torch.uint8,
        "block": STRIP * 8 // low,
    }


@_jit
def _load_strip(plane: tl.tensor, strip: tl.tensor) -> tl.tensor:
    """Gives [outputs, 64] of bytes in int32. `plane` is where each output's begins."""
    return tl.load(plane[:, None] + strip * _STRIP + tl.arange(0, _STRIP)[None, :]).to(tl.int32)


@_jit
def _load_factors(
    coarse: tl.tensor,
    fine: tl.tensor | None,
    output: tl.tensor,
    first: tl.tensor,
    groups: tl.constexpr,
    spans: tl.constexpr,
    plus: tl.constexpr = 0,
) -> tl.tensor:
    """Gives `Factors.values`, plus a number, for the 64 inputs from `first`: [outputs, 64].

    Triton has each thread load a short vector for itself. A table of [outputs, groups] would go
    through shared memory, with a barrier and a wait for each.
    """
    group: tl.constexpr = groups[0]
    num_groups: tl.constexpr = groups[1]
    run: tl.constexpr = groups[2]
    factors = tl.full([1, _STRIP], 0, tl.float32)
    for start in tl.static_range(0, _STRIP, run):
        index = tl.minimum((first + start) // group, num_groups - 1)
        values = tl.load(coarse + output * spans[0] + index // spans[1]).to(tl.float32)
        if fine is not None:
            values *= tl.load(fine + output * num_groups + index).to(tl.float32)
        if plus != 0:
            values += plus
        factors = tl.where(tl.arange(0, _STRIP)[None, :] >= start, values[:, None], factors)
    return factors


@_jit
def _look_up(table: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """Reads a table of 16 bytes from four registers."""
    is_odd = codes & 4 != 0
    lower = tl.where(is_odd, tl.load(table + 1), tl.load(table))
    upper = tl.where(is_odd, tl.load(table + 3), tl.load(table + 2))
    return tl.where(codes < 8, lower, upper) >> (codes & 3) * 8 & 255


@_jit
def _from_float8(codes: tl.tensor) -> tl.tensor:
    """Cards before Ada have no float8. Its bits, moved up, are a float16 of a 256th of it."""
    halves = ((codes & 127) << 7 | (codes & 128) << 8).to(tl.int16).to(tl.float16, bitcast=True)
    return halves.to(tl.float32) * 256.0


@_jit
def _multiply(
    x: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor | None,
    sums: tl.tensor | None,  # [spans, rows, outputs], if each span has its own program
    counters: tl.tensor,  # for each tile, its programs that have ended
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    result_stride: tl.tensor,
    weights: tl.tensor,  # dense, or else planes; the rest is as in `Blocks`
    scales: tl.tensor | None,
    fine_scales: tl.tensor | None,
    offsets: tl.tensor | None,
    fine_offsets: tl.tensor | None,
    zeros: tl.tensor | None,
    table: tl.tensor | None,
    low: tl.constexpr,
    high: tl.constexpr,
    low_size: tl.constexpr,  # the bytes of an output's low plane
    size: tl.constexpr,  # and of both
    groups: tl.constexpr,  # their size, their number, and the run of inputs that none ends within
    scale_spans: tl.constexpr,  # an output's coarse factors, and the groups that share one
    offset_spans: tl.constexpr,
    zero_spans: tl.constexpr,
    zero: tl.constexpr,  # taken from every stored number
    is_float8: tl.constexpr,
    num_inputs: tl.constexpr,
    span: tl.constexpr,
    num_spans: tl.constexpr,
    block: tl.constexpr,  # the inputs in a strip of the low plane
    outputs_block: tl.constexpr,
    rows_block: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    # Neighbouring programs take the same weights, which then come from memory once.
    row_tiles = tl.cdiv(num_rows, rows_block)
    row = (tile % row_tiles * rows_block + tl.arange(0, rows_block)).to(tl.int64)
    column = tile // row_tiles * outputs_block + tl.arange(0, outputs_block)
    output = tl.minimum(column, num_outputs - 1)  # so that no weight needs a mask
    own_weights = weights + output.to(tl.int64) * (num_inputs if scales is None else size)
    is_row = row < num_rows
    num_blocks: tl.constexpr = (num_inputs + block - 1) // block
    is_whole: tl.constexpr = num_inputs % block == 0
    base: tl.constexpr = _FLOAT_BASE + zero
    spans_here: tl.constexpr = num_spans if sums is None else 1

    total = tl.full([outputs_block, rows_block], 0, tl.float32)
    for part in range(spans_here):
        start = (tl.program_id(1) + part) * (span // block)
        end = tl.minimum(start + span // block, num_blocks)
        tl.assume(start < end)  # or ptxas makes each of Hopper's products wait for the one before
        span_total = tl.full([outputs_block, rows_block], 0, tl.float32)
        for strip in range(start, end):
            if scales is not None:
                low_bytes = _load_strip(own_weights, strip)
            for place in tl.static_range(block // _STRIP):
                first = strip * block + place * _STRIP
                inputs = first + tl.arange(0, _STRIP)
                is_input = (inputs < num_inputs) | is_whole
                values = tl.load(
                    x + row[None, :] * num_inputs + inputs[:, None],
                    mask=is_row[None, :] & is_input[:, None],
                    other=0.0,
                )
                if scales is None:
                    places = own_weights[:, None] + inputs[None, :]
                    w = tl.load(places, mask=is_input[None, :], other=0.0)
                else:
                    codes = low_bytes >> place * low & (1 << low) - 1
                    if high > 0:
                        bit = (strip * (block // _STRIP) + place) * high
                        high_bytes = _load_strip(own_weights + low_size, strip * high // low)
                        codes |= (high_bytes >> bit % 8 & (1 << high) - 1) << low
                    if table is not None:
                        codes = _look_up(table, codes)
                    if is_float8:
                        w = _from_float8(codes)
                    else:
                        w = (codes | _FLOAT_BITS).to(tl.float32, bitcast=True)
                        if zeros is None:
                            w -= base
                        else:
                            w -= _load_factors(zeros, None, output, first, groups, zero_spans, base)
                    scale = _load_factors(scales, fine_scales, output, first, groups, scale_spans)
                    if offsets is None:
                        w *= scale
                    else:
                        offset = _load_factors(
                            offsets, fine_offsets, output, first, groups, offset_spans
                        )
                        w = tl.fma(w, scale, -offset)
                    if not is_whole:  # the padding's weights might overflow
                        w = tl.where(is_input[None, :], w, 0.0)
                # "ieee" keeps float32 from being rounded to TF32, and is nothing to 16 bits.
                span_total = tl.dot(w.to(values.dtype), values, span_total, input_precision="ieee")
        total += span_total

    is_kept = (column < num_outputs)[:, None] & is_row[None, :]
    if sums is not None:
        kept = sums + row[None, :] * num_outputs + column[:, None]
        apart = num_rows.to(tl.int64) * num_outputs
        tl.store(kept + tl.program_id(1) * apart, total, mask=is_kept)
        tl.debug_barrier()  # one thread counts for all, so all must have written
        if tl.atomic_add(counters + tile, 1, sem="acq_rel") != num_spans - 1:
            return
        tl.debug_barrier()
        tl.store(counters + tile, 0)
        # ".cg" passes by this processor's own cache, which others' writes do not reach.
        total = tl.load(kept, mask=is_kept, other=0.0, cache_modifier=".cg")
        for index in tl.static_range(1, num_spans):
            total += tl.load(kept + index * apart, mask=is_kept, other=0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)[:, None]
    tl.store(
        result + row[None, :] * result_stride + column[:, None],
        total.to(result.dtype.element_ty),
        mask=is_kept,
    )
