// Multiplies rows by a matrix of integer codes.
//
// Each row is rounded by itself to 8 bits, in blocks of 32 inputs. A group's products are summed
// exactly in integers, and the groups are added in order, in float32. So a row's result depends
// neither on the rows beside it nor on the instruction set.
#pragma once
#include "rounding.h"

// Memory is kept busy in every phase of a slice: by so many bytes while its factors are read, and
// in the loop over offsets, which runs so many times faster than that over codes.
enum { FACTORS_FETCH = 16 * CACHE_LINE, OFFSETS_SPEED = 4 };

typedef struct {
  const words *codes;
  int num_blocks, has_offsets;
  Fetch ahead;
  _Alignas(CACHE_LINE) floats scales[SLICE_GROUPS][2], offsets[SLICE_GROUPS][2];
} Slice;

INLINE void code_tile(Slice *slice, const Rounded *rounded, float *sums, int loop, int format, int rows) {
  const int groups = groups_a_block(loop), steps = STEPS / groups;
  const int has_levels = loop >= LEVELS_BY_32, num_blocks = slice->num_blocks;
  const words *block = slice->codes;
  const Rounded *x = rounded;
  Fetch fetch = slice->ahead;
  for (int b = 0; b < num_blocks; b++, block += 2 * code_bits(format), x += rows) {
    fetch_lines(&fetch, block_bytes(format) + 2 * sizeof(words));
    UNROLLED for (int g = 0; g < groups; g++) {
      words held[TILE_ROWS][2];
      UNROLLED for (int r = 0; r < rows; r++)
        held[r][0] = held[r][1] = (words){0} + (uint32_t)x[r].starts[g];
      UNROLLED for (int step = g * steps; step < (g + 1) * steps; step++) {
        __asm__("" : "+r"(block));  // load the codes again, rather than hold them in registers
        words weights[2] = {unfold(block, step, NULL, format), unfold(block + 1, step, NULL, format)};
        UNROLLED for (int r = 0; r < rows; r++)
          UNROLLED for (int v = 0; v < 2; v++) {
            words inputs = (words){0} + x[r].codes[step];
            if (loop == NIBBLES && !step) held[r][v] = first_products(weights[v], inputs);
            else held[r][v] = add_products(held[r][v], weights[v], inputs, has_levels);
          }
      }
      UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) {
          floats sum = __builtin_convertvector(finish(held[r][v], has_levels), floats);
          float *at = sums + r * PANEL + v * LANES;
          AT(at) = multiply_add(sum, slice->scales[b * groups + g][v] * x[r].scale, AT(at));
        }
      __asm__("" : "+r"(sums));  // the same for these sums
    }
  }
  slice->ahead = fetch;
  if (!slice->has_offsets) return;
  floats held[TILE_ROWS][2];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < 2; v++) held[r][v] = AT(sums + r * PANEL + v * LANES);
  fetch.step /= OFFSETS_SPEED;
  for (int b = 0; b < num_blocks; b++, rounded += rows) {
    fetch_lines(&fetch, sizeof(words) * 2);
    UNROLLED for (int g = 0; g < groups; g++)
      UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++)
          held[r][v] = multiply_add(slice->offsets[b * groups + g][v], splat(rounded[r].totals[g]), held[r][v]);
  }
  slice->ahead.at = fetch.at;
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < 2; v++) AT(sums + r * PANEL + v * LANES) = held[r][v];
}

// A copy of the tile for each loop and number of rows, with both as constants.
NOINLINE void any_code_tile(Slice *slice, const Rounded *rounded, float *sums, int loop, int rows) {
  UNROLLED for (int fixed_loop = NIBBLES; fixed_loop <= LEVELS_BY_16; fixed_loop++)
    UNROLLED for (int fixed_rows = 1; fixed_rows <= most_rows(fixed_loop); fixed_rows++)
      if (loop == fixed_loop && rows == fixed_rows)
        code_tile(slice, rounded, sums, fixed_loop, fixed_loop == NIBBLES ? CODES4 : CODES8, fixed_rows);
}

// For so few rows, five and six bits are unfolded in registers. For more, once, into the first cache.
enum { FEW_ROWS = 4 };

NOINLINE void folded_code_tile(Slice *slice, const Rounded *rounded, float *sums, int format, int rows) {
  UNROLLED for (int fixed_rows = 1; fixed_rows <= FEW_ROWS; fixed_rows++) {
    if (rows == fixed_rows && format == CODES5) code_tile(slice, rounded, sums, CODES_BY_32, CODES5, fixed_rows);
    if (rows == fixed_rows && format == CODES6) code_tile(slice, rounded, sums, CODES_BY_16, CODES6, fixed_rows);
  }
}

INLINE void unfold_slice(const Matrix *m, Slice *slice, words *out, int format) {
  const words *block = slice->codes;
  Fetch fetch = slice->ahead;
  slice->codes = out;
  for (int left = slice->num_blocks; left; left--, block += 2 * code_bits(format), out += 2 * STEPS) {
    fetch_lines(&fetch, block_bytes(format) / 2 + sizeof(words));
    UNROLLED for (int i = 0; i < 2 * STEPS; i++) out[i] = unfold(block + i % 2, i / 2, m->table, format);
  }
  slice->ahead = fetch;
}

INLINE void read_slice_factors(const Matrix *m, const char *panel, int first, int count, int zero, Slice *slice) {
  read_factors(panel, m->scales, m->fine_scales, first, count, slice->scales);
  int has_zeros = zero || m->zeros.start >= 0, has_offsets = m->offsets.start >= 0;
  if (has_offsets) read_factors(panel, m->offsets, m->fine_offsets, first, count, slice->offsets);
  if (has_zeros)
    for (int g = 0; g < count; g++)
      UNROLLED for (int v = 0; v < 2; v++) {
        floats shift = slice->scales[g][v] * zeros_of(m, panel, first + g, v, zero);
        if (has_offsets) shift += slice->offsets[g][v];
        slice->offsets[g][v] = shift;
      }
  slice->has_offsets = has_zeros || has_offsets;
}

// Adds a panel's products to `sums`, which is [rows][PANEL]. Meanwhile it fetches a panel's worth
// of memory from `next`.
static void multiply_codes(const Matrix *m, const char *panel, const char *next, const Rounded *x, int rows,
                           float *sums) {
  _Alignas(CACHE_LINE) words unfolded[UNFOLDED_BLOCKS * 2 * STEPS];
  int loop = loop_for(m), groups = groups_a_block(loop), num_blocks = divide_up(m->inputs, BLOCK);
  int stays_folded = rows <= FEW_ROWS && m->format == (loop == CODES_BY_32 ? CODES5 : CODES6);
  int needs_unfolding = loop != NIBBLES && m->format != CODES8 && !stays_folded;
  int height = tile_height(loop, rows), num_sweeps = divide_up(rows, height) + needs_unfolding;
  int step = divide_up(m->panel_bytes, num_blocks * num_sweeps);
  Slice slice;
  slice.ahead.at = next;
  for (int first = 0; first < num_blocks; first += slice_blocks(loop)) {
    slice.ahead.step = FACTORS_FETCH;
    fetch_lines(&slice.ahead, FACTORS_FETCH);
    slice.codes = (const words *)(panel + m->start + first * block_bytes(m->format));
    slice.num_blocks = least(slice_blocks(loop), num_blocks - first);
    read_slice_factors(m, panel, first * groups, slice.num_blocks * groups, m->zero - centre_of(loop), &slice);
    slice.ahead.step = most(0, step - FACTORS_FETCH / (slice.num_blocks * num_sweeps));
    if (slice.has_offsets) slice.ahead.step = divide_up(slice.ahead.step * OFFSETS_SPEED, OFFSETS_SPEED + 1);
    UNROLLED for (int format = CODES4; format <= TABLE4; format++)
      if (needs_unfolding && m->format == format) unfold_slice(m, &slice, unfolded, format);
    for (int r = 0; r < rows; r += height)
      if (stays_folded) folded_code_tile(&slice, x + tile_start(loop, first, r, rows), sums, m->format, rows);
      else any_code_tile(&slice, x + tile_start(loop, first, r, rows), sums + r * PANEL, loop, least(height, rows - r));
  }
}
