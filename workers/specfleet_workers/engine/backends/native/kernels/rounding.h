// Rounds rows to 8 bits, in the form and the order that a matrix's loop in integer.h reads them.
#pragma once
#include "blocks.h"

// The loops: for four bits, which they unfold themselves; and for a byte a weight, by its kind and group.
enum { NIBBLES, CODES_BY_32, CODES_BY_16, LEVELS_BY_32, LEVELS_BY_16 };

INLINE int loop_for(const Matrix *m) {
  if (m->format == CODES4 && m->group == BLOCK) return NIBBLES;
  return (is_signed(m->format) ? LEVELS_BY_32 : CODES_BY_32) + (m->group < BLOCK);
}

INLINE int centre_of(int loop) { return loop == CODES_BY_32 ? 16 : loop == CODES_BY_16 ? 32 : 0; }
INLINE int groups_a_block(int loop) { return loop == CODES_BY_16 || loop == LEVELS_BY_16 ? 2 : 1; }

// A slice of a panel meets every row while it is in the first cache. Offsets are taken off after
// each slice, so its length is part of the order of the sums.
enum { SLICE_GROUPS = 32, UNFOLDED_BLOCKS = 16 };
INLINE int slice_blocks(int loop) { return loop == NIBBLES ? SLICE_GROUPS : UNFOLDED_BLOCKS; }

// A tile's sums fill the registers. Rows are cut into tiles of one height, and a last that may be lower.
INLINE int most_rows(int loop) { return loop == NIBBLES || TILE_ROWS > 6 ? TILE_ROWS : 5; }
INLINE int tile_height(int loop, int rows) { return divide_up(rows, divide_up(rows, most_rows(loop))); }

// A block of one row. The last two fields have an entry for each group in it.
typedef struct {
  uint32_t codes[STEPS];
  float scale;
  int32_t starts[2];  // of its integer sums
  float totals[2];    // minus the sum of its rounded inputs, which is what an offset meets
} Rounded;

INLINE size_t num_rounded(int inputs, int rows) { return (size_t)(divide_up(inputs, BLOCK) + SLICE_GROUPS) * rows; }

// Rounded blocks lie in the order in which they are read: by slice, tile, block and row.
INLINE size_t tile_start(int loop, int first_block, int top, int rows) {
  return (size_t)first_block * rows + top * slice_blocks(loop);
}

INLINE void round_block(const float *x, int loop, Rounded *out) {
  int largest = bits_of(1e-30f);  // compared as integers, so that a NaN wins and is passed on
  for (int i = 0; i < BLOCK; i++) largest = most(largest, bits_of(x[i]) & 0x7fffffff);
  float scale = float_of(largest) / 127, factor = 127 / float_of(largest);
  int8_t codes[BLOCK];
  for (int i = 0; i < BLOCK; i++) codes[i] = bits_of(x[i] * factor + 0x1.8p23f);  // the integer is in the low bits
  memcpy(out->codes, codes, BLOCK);
  out->scale = scale;
  // For each half of the block, the sums of the first and of the second pairs of its words.
  int sums[2][2];
  UNROLLED for (int half = 0; half < 2; half++) {
    uint64_t raised[2], even = 0x00ff00ff00ff00ff, pairs = 0;
    memcpy(raised, codes + 16 * half, sizeof raised);
    UNROLLED for (int i = 0; i < 2; i++) {
      raised[i] ^= 0x8080808080808080;
      pairs += (raised[i] & even) + (raised[i] >> 8 & even);
    }
    pairs += pairs >> 32;
    sums[half][0] = (uint16_t)pairs - 8 * 128;
    sums[half][1] = (uint16_t)(pairs >> 16) - 8 * 128;
  }
  if (groups_a_block(loop) == 1) sums[0][0] += sums[1][0], sums[0][1] += sums[1][1];
  UNROLLED for (int g = 0; g < 2; g++) {
    out->starts[g] = start_of(sums[g][0], sums[g][1], centre_of(loop), loop >= LEVELS_BY_32);
    out->totals[g] = -scale * (sums[g][0] + sums[g][1]);
  }
}

static void round_row(const Matrix *m, const float *x, int row, int rows, Rounded *rounded) {
  int loop = loop_for(m), top = row - row % tile_height(loop, rows);
  int height = least(tile_height(loop, rows), rows - top);
  for (int first = 0; first * BLOCK < m->inputs; first += slice_blocks(loop)) {
    Rounded *out = rounded + tile_start(loop, first, top, rows) + row - top;
    int end = least(m->inputs, (first + slice_blocks(loop)) * BLOCK);
    for (int i = first * BLOCK; i < end; i += BLOCK, out += height) {
      float padded[BLOCK];
      if (i + BLOCK > end)
        for (int j = 0; j < BLOCK; j++) padded[j] = i + j < end ? x[i + j] : 0;
      round_block(i + BLOCK > end ? padded : x + i, loop, out);
    }
  }
}
