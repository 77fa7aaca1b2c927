// Multiplies rows by a packed matrix, in float32 or, for a drafter, in integers.
//
// A pass of few rows is bound by memory, so the next block of weights is fetched while this
// one is in use, and the arithmetic hides behind it. Each sum runs over the inputs in order,
// so a row's result does not depend on the rows beside it.
#pragma once
#include "matrix.h"

// A tile's sums fill the registers. A block of weights stays in the first cache.
// The rows of a band stay in the second.
enum { TILE_ROWS = LANES == 16 ? 8 : 6, BAND_ROWS = 8 * TILE_ROWS, BLOCK_BYTES = 32768 };

typedef struct {
  float *values;
  size_t stride;
} Rows;

INLINE float *row_of(Rows rows, size_t row) { return rows.values + row * rows.stride; }
INLINE Rows from(Rows rows, int row, int column) { return (Rows){row_of(rows, row) + column, rows.stride}; }

// Fewer rows take more panels, so that there are enough sums to keep the multipliers busy.
INLINE int panels_for(int rows) { return rows == 1 ? 4 : 2 * rows <= TILE_ROWS ? 2 : 1; }

typedef struct {
  const char *weights;
  int num_steps;
  const char *fetch;  // moves on by `fetch_step` with each step of each sweep
  int fetch_step;
} Block;

INLINE floats add_product(floats weights, const float *input, floats sums, int format) {
  if (format != INT8) return multiply_add(weights, splat(*input), sums);
  int32_t pair;
  memcpy(&pair, input, sizeof pair);
  ints added = multiply_pairs((ints)weights, pair + (ints){0}, (ints)sums);
  return (floats)added;
}

INLINE void multiply_tile(Block *block, Rows x, float (*sums)[GROUP], int format, int rows) {
  const int panels = panels_for(rows), size = panel_bytes(format), fetch_step = block->fetch_step;
  const char *fetch = block->fetch;
  for (int first = 0; first < PANELS; first += panels) {
    floats held[TILE_ROWS][2 * PANELS];
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2 * panels; v++) held[r][v] = AT(sums[r] + first * PANEL + v * LANES);
    const char *weights = block->weights + first * size;
    const float *input = x.values;
    for (int left = block->num_steps; left; left--, weights += PANELS * size, fetch += fetch_step) {
      UNROLLED for (int line = 0; line < panels * size; line += CACHE_LINE)
        __builtin_prefetch(fetch + line, 0, 2);
      UNROLLED for (int p = 0; p < panels; p++) {
        __asm__("" : "+r"(input));  // or the compiler keeps the inputs in registers, and spills sums
        floats halves[2] = {unpack(weights + p * size, format, 0), unpack(weights + p * size, format, 1)};
        UNROLLED for (int r = 0; r < rows; r++)
          UNROLLED for (int h = 0; h < 2; h++)
            held[r][2 * p + h] = add_product(halves[h], input + r * x.stride, held[r][2 * p + h], format);
      }
      input++;
    }
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < 2 * panels; v++) AT(sums[r] + first * PANEL + v * LANES) = held[r][v];
  }
  block->fetch = fetch;
}

INLINE void multiply_rows(Block *block, Rows x, float (*sums)[GROUP], int format, int rows) {
  UNROLLED for (int fixed = 1; fixed <= TILE_ROWS; fixed++)
    if (rows == fixed) multiply_tile(block, x, sums, format, fixed);
}

// A copy of the loop for each format and number of rows, with both as constants.
static __attribute__((noinline)) void multiply_any(Block *block, Rows x, float (*sums)[GROUP],
                                                   int format, int rows) {
  if (format == FLOAT32) multiply_rows(block, x, sums, FLOAT32, rows);
  if (format == BFLOAT16) multiply_rows(block, x, sums, BFLOAT16, rows);
  if (format == FLOAT16) multiply_rows(block, x, sums, FLOAT16, rows);
  if (format == INT8) multiply_rows(block, x, sums, INT8, rows);
}

static void multiply_group(const Matrix *m, int group, Rows x, int rows, float (*sums)[GROUP]) {
  int step_bytes = PANELS * panel_bytes(m->format);
  int num_steps = m->inputs / inputs_a_step(m->format), block_steps = BLOCK_BYTES / step_bytes;
  int num_sweeps = 0;
  for (int r = 0; r < rows; r += TILE_ROWS)
    num_sweeps += PANELS / panels_for(least(TILE_ROWS, rows - r));
  int fetch_step = divide_up(step_bytes, num_sweeps);
  memset(sums, 0, rows * sizeof *sums);
  for (int step = 0; step < num_steps; step += block_steps) {
    const char *weights = m->weights + group * group_bytes(m) + (size_t)step * step_bytes;
    Block block = {weights, least(block_steps, num_steps - step), weights + BLOCK_BYTES, fetch_step};
    for (int r = 0; r < rows; r += TILE_ROWS)
      multiply_any(&block, from(x, r, step), sums + r, m->format, least(TILE_ROWS, rows - r));
  }
}

// Quantises a row in place: 16-bit integers in its first half, then their scale. They are as
// large as they can be with no sum passing 32 bits.
static void narrow_row(float *x, int count) {
  floats tops = splat(1e-20f), totals = splat(0);
  for (int i = 0; i < count; i += LANES) {
    floats sizes = (floats)((words)AT(x + i) & 0x7fffffff);
    tops = choose(sizes > tops, sizes, tops), totals += sizes;
  }
  float scale = lane_sum(totals) * (128 / 2e9f);
  for (int lane = 0; lane < LANES; lane++) scale = tops[lane] / 32767 > scale ? tops[lane] / 32767 : scale;
  for (int i = 0; i < count; i += LANES) {
    ints rounded = (ints)(AT(x + i) * (1 / scale) + 0x1.8p23f);  // the integer is in the low bits
    *(narrow *)(x + i / 2) = __builtin_convertvector(rounded, narrow);
  }
  x[count / 2] = scale;
}

// y = x W' + bias, or with `adds`, y += that. Every thread of the team calls it.
// An INT8 matrix overwrites x.
static void multiply(const Matrix *m, Rows x, Rows y, int rows, int adds) {
  if (m->format == INT8) {
#pragma omp for schedule(static)
    for (int r = 0; r < rows; r++) narrow_row(row_of(x, r), m->inputs);
  }
  int num_groups = divide_up(m->outputs, GROUP);
  float sums[2 * BAND_ROWS][GROUP] __attribute__((aligned(CACHE_LINE)));
  for (int start = 0, height; start < rows; start += height) {
    // A last band of few rows would be bound by memory, so it joins the one before.
    height = rows - start <= 2 * BAND_ROWS ? rows - start : BAND_ROWS;
#pragma omp for schedule(static) nowait
    for (int group = 0; group < num_groups; group++) {
      multiply_group(m, group, from(x, start, 0), height, sums);
      int first = group * GROUP, width = least(GROUP, m->outputs - first);
      for (int r = 0; r < height; r++) {
        float *out = row_of(y, start + r) + first;
        float scale = row_of(x, start + r)[m->inputs / 2];
        for (int i = 0; i < width; i++) {
          float sum = sums[r][i];
          if (m->format == INT8) sum = (int32_t)bits_of(sum) * scale * m->scales[first + i];
          if (m->bias) sum += m->bias[first + i];
          out[i] = adds ? out[i] + sum : sum;
        }
      }
    }
  }
#pragma omp barrier
}

void linear(const Matrix *m, float *x, float *y, int rows, int threads) {
#pragma omp parallel num_threads(threads)
  multiply(m, (Rows){x, m->inputs}, (Rows){y, m->outputs}, rows, 0);
}
