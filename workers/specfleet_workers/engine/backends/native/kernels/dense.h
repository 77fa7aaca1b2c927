// Matrices of floats, multiplied in float32.
//
// A panel is four pairs of vectors wide. All its weights of one input lie together, then those of
// the next. Each sum runs over the inputs in order, so a row's result does not depend on the rows
// beside it.
#pragma once
#include "matrix.h"

// A slice of weights stays in the first cache.
enum { PAIRS = 4, PAIR = 2 * LANES, DENSE_PANEL = PAIRS * PAIR };
enum { SLICE_BYTES = 32768, WIDENED_INPUTS = 4096 / DENSE_PANEL };

// A pair in bfloat16 is interleaved, which makes each half one operation to widen.
INLINE int place_of(int output, int format) {
  int pair = output % DENSE_PANEL / PAIR * PAIR;
  return format == BFLOAT16 ? pair + output % LANES * 2 + output % PAIR / LANES : output % DENSE_PANEL;
}

INLINE floats half_of(const char *pair, int format, int half) {
  if (format != BFLOAT16) return load_floats(pair + half * LANES * item_bytes(format), format);
  return half ? (floats)(*(const words *)pair & 0xffff0000) : (floats)(*(const words *)pair << 16);
}

INLINE void pack_floats_of(const Matrix *m, int first, int count, const char *weights, int size) {
  enum { RUN = 64 };  // of inputs, whose lines stay in the first cache
  for (int run = 0; run < m->inputs; run += RUN)
    for (int row = 0; row < count; row++) {
      char *to = panel_of(m, (first + row) / DENSE_PANEL) + m->start + place_of(first + row, m->format) * size;
      for (size_t i = run, end = least(run + RUN, m->inputs); i < end; i++)
        memcpy(to + i * DENSE_PANEL * size, weights + ((size_t)row * m->inputs + i) * size, size);
    }
}

static void pack_floats(const Matrix *m, int first, int count, const char *weights) {
  UNROLLED for (int size = 1; size <= 4; size *= 2)
    if (item_bytes(m->format) == size) pack_floats_of(m, first, count, weights, size);
}

// Widens a panel's weights for some inputs to float32, with their scales if they have any.
INLINE void widen_slice(const Matrix *m, const char *panel, int first, int count, float *out, int format) {
  int size = item_bytes(format);
  const char *weights = panel + m->start + (size_t)first * DENSE_PANEL * size;
  for (int i = first; i < first + count; i++, weights += DENSE_PANEL * size, out += DENSE_PANEL) {
    const float *scales = (const float *)entry_of(panel, m->scales, i / 16, DENSE_PANEL, sizeof(float));
    UNROLLED for (int v = 0; v < 2 * PAIRS; v++) {
      floats values = half_of(weights + v / 2 * PAIR * size, format, v % 2);
      if (format == FLOAT8) values *= AT(scales + v * LANES);
      AT(out + v * LANES) = values;
    }
  }
}

static void read_floats(const Matrix *m, int output, float *weights) {
  float line[DENSE_PANEL];
  for (int i = 0; i < m->inputs; i++) {
    widen_slice(m, panel_of(m, output / DENSE_PANEL), i, 1, line, m->format);
    weights[i] = line[output % DENSE_PANEL];
  }
}

// Fewer rows take more pairs, so that there are enough sums to keep the multipliers busy.
INLINE int pairs_for(int rows) { return rows == 1 ? 4 : 2 * rows <= TILE_ROWS ? 2 : 1; }

INLINE void dense_tile(const char *slice, int count, Rows x, float *sums, Fetch *ahead, int format, int rows) {
  const int pairs = pairs_for(rows), size = PAIR * item_bytes(format);
  Fetch fetch = *ahead;
  for (int first = 0; first < PAIRS; first += pairs, sums += pairs * PAIR) {
    floats held[TILE_ROWS][2 * PAIRS];
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2 * pairs; v++) held[r][v] = AT(sums + r * DENSE_PANEL + v * LANES);
    const char *weights = slice + first * size;
    const float *input = x.values;
    for (int left = count; left; left--, weights += PAIRS * size, input++) {
      fetch_lines(&fetch, pairs * size);
      UNROLLED for (int p = 0; p < pairs; p++) {
        __asm__("" : "+r"(input));  // or the compiler keeps the inputs in registers, and spills sums
        floats both[2] = {half_of(weights + p * size, format, 0), half_of(weights + p * size, format, 1)};
        UNROLLED for (int r = 0; r < rows; r++)
          UNROLLED for (int h = 0; h < 2; h++)
            held[r][2 * p + h] = multiply_add(both[h], splat(input[r * x.stride]), held[r][2 * p + h]);
      }
    }
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2 * pairs; v++) AT(sums + r * DENSE_PANEL + v * LANES) = held[r][v];
  }
  *ahead = fetch;
}

// A copy of the loop for each format and number of rows, with both as constants.
NOINLINE void any_dense_tile(const char *slice, int count, Rows x, float *sums, Fetch *ahead, int format, int rows) {
  UNROLLED for (int fixed_format = FLOAT32; fixed_format <= FLOAT16; fixed_format++)
    UNROLLED for (int fixed_rows = 1; fixed_rows <= TILE_ROWS; fixed_rows++)
      if (format == fixed_format && rows == fixed_rows)
        dense_tile(slice, count, x, sums, ahead, fixed_format, fixed_rows);
}

// Adds a panel's products to `sums`, which is [rows][DENSE_PANEL].
static void multiply_floats(const Matrix *m, const char *panel, Rows x, int rows, float *sums) {
  _Alignas(CACHE_LINE) float widened[WIDENED_INPUTS * DENSE_PANEL];
  int format = m->format == FLOAT8 ? FLOAT32 : m->format, line_bytes = DENSE_PANEL * item_bytes(m->format);
  int slice_inputs = m->format == FLOAT8 ? WIDENED_INPUTS : SLICE_BYTES / line_bytes;
  int num_sweeps = 0;
  for (int r = 0; r < rows; r += TILE_ROWS) num_sweeps += PAIRS / pairs_for(least(TILE_ROWS, rows - r));
  for (int first = 0; first < m->inputs; first += slice_inputs) {
    const char *slice = panel + m->start + (size_t)first * line_bytes;
    int count = least(slice_inputs, m->inputs - first);
    Fetch ahead = {slice + SLICE_BYTES, divide_up(line_bytes, num_sweeps)};
    if (m->format == FLOAT8) {
      widen_slice(m, panel, first, count, widened, FLOAT8);
      slice = (const char *)widened;
    }
    for (int r = 0; r < rows; r += TILE_ROWS)
      any_dense_tile(slice, count, from(x, r, first), sums + r * DENSE_PANEL, &ahead, format, least(TILE_ROWS, rows - r));
  }
}
