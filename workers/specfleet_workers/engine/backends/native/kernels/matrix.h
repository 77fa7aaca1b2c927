// A weight matrix, laid out so that one stream from memory serves any number of rows.
//
// Its outputs are cut into panels. A panel holds all that its outputs need, side by side in the
// lanes of a few vectors, and is one item of work. dense.h and blocks.h give the two layouts.
#pragma once
#include "vector.h"

// The formats of integer codes. Those of floats come before them.
enum { CODES4 = FLOAT8 + 1, CODES5, CODES6, CODES8, TABLE4 };

// The most rows of a tile, which has two vectors of sums for each in registers.
enum { TILE_ROWS = LANES == 16 ? 8 : 6 };

// Numbers that a panel holds for its groups of inputs, as [groups >> shift][outputs].
typedef struct {
  int start;  // in bytes from the panel's; -1 if it has none
  int type, shift;
} Column;

typedef struct {
  char *panels;
  const float *bias;
  const int *order;  // the input that each weight meets, if they are shuffled
  size_t panel_bytes;
  int format, inputs, outputs;
  int start;  // of the weights in a panel, after its columns
  // A weight is scale * (level - zero) - offset. See weights/quantised.py.
  int group, zero;
  Column scales, fine_scales, offsets, fine_offsets, zeros;
  int8_t table[16];
} Matrix;

INLINE int has_codes(int format) { return format >= CODES4; }

int panel_width(int format) { return (has_codes(format) ? 2 : 8) * LANES; }

INLINE char *panel_of(const Matrix *m, int panel) { return m->panels + panel * m->panel_bytes; }

INLINE const char *entry_of(const char *panel, Column column, int group, int width, int size) {
  return panel + column.start + (group >> column.shift) * width * size;
}

// Stores [count][length] numbers of `size` bytes in a column, for the outputs from `first`.
void pack_column(const Matrix *m, int first, int count, const Column *column, const char *numbers,
                 int length, int size) {
  int width = panel_width(m->format);
  for (int output = first; output < first + count; output++) {
    char *to = panel_of(m, output / width) + column->start + output % width * size;
    for (int i = 0; i < length; i++, to += width * size, numbers += size) {
      if (size == 1) *to = *numbers;
      if (size == 2) memcpy(to, numbers, 2);
      if (size == 4) memcpy(to, numbers, 4);
    }
  }
}

// What a tile should fetch from memory as it works: a pointer that moves on by `step` each time.
// A pass of few rows is bound by memory, and the arithmetic hides behind it.
typedef struct {
  const char *at;
  int step;
} Fetch;

INLINE void fetch_lines(Fetch *fetch, int bytes) {
  UNROLLED for (int line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch(fetch->at + line, 0, 2);
  fetch->at += fetch->step;
}
