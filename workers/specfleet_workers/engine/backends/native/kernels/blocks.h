// How a matrix of integer codes is stored.
//
// A panel is two vectors wide, and a lane holds four neighbouring codes of one output. So a block
// of 32 inputs takes eight pairs of vectors, which are folded into as many pairs as a code has bits.
#pragma once
#include "matrix.h"
#include "products.h"

enum { PANEL = 2 * LANES, BLOCK = 32, STEPS = BLOCK / 4 };

INLINE int code_bits(int format) { return format == CODES8 ? 8 : format == TABLE4 ? 4 : 4 + format - CODES4; }
INLINE int block_bytes(int format) { return code_bits(format) * 2 * sizeof(words); }

// Whether the format unfolds to its signed levels. The others unfold to their codes.
INLINE int is_signed(int format) { return format == CODES8 || format == TABLE4; }

// Folds one output's block: eight words of codes, into its lane of the stored vectors.
INLINE void fold(const uint32_t codes[STEPS], uint32_t *lane, int format) {
  uint32_t fifths = 0;
  UNROLLED for (int i = 0; i < STEPS; i++) {
    if (format == CODES8) lane[i * PANEL] = codes[i] ^ 0x80808080;
    // Every fourth word of six bits is spread over the tops of the three before it.
    else if (format == CODES6 && i % 4 < 3) lane[(i - i / 4) * PANEL] = codes[i] | (codes[i | 3] << (6 - i % 4 * 2) & 0xc0c0c0c0);
    else if (format != CODES6 && i % 2) lane[i / 2 * PANEL] = (codes[i - 1] & 0x0f0f0f0f) | (codes[i] & 0x0f0f0f0f) << 4;
    fifths |= (codes[i] >> 4 & 0x01010101) << i;
  }
  if (format == CODES5) lane[4 * PANEL] = fifths;
}

// Gives a byte a weight, for inputs 4 * step to 4 * step + 3 of the vector at `block`.
INLINE words unfold(const words *block, int step, const int8_t *table, int format) {
  if (format == CODES8) return block[2 * step];
  if (format == CODES6) {
    const words *three = block + step / 4 * 6;
    if (step % 4 < 3) return three[step % 4 * 2] & 0x3f3f3f3f;
    return (three[0] >> 6 & 0x03030303) | (three[2] >> 4 & 0x0c0c0c0c) | (three[4] >> 2 & 0x30303030);
  }
  words low = block[step / 2 * 2] >> step % 2 * 4 & 0x0f0f0f0f;
  if (format == CODES5) return low | ((step < 4 ? block[8] << (4 - step) : block[8] >> (step - 4)) & 0x10101010);
  return format == TABLE4 ? look_up_bytes(table, low) : low;
}

INLINE void pack_codes_of(const Matrix *m, int output, const uint8_t *codes, int format) {
  char *lane = panel_of(m, output / PANEL) + m->start + output % PANEL * sizeof(uint32_t);
  for (int i = 0; i < m->inputs; i += BLOCK, lane += block_bytes(format)) {
    uint32_t block[STEPS] = {0};
    if (i + BLOCK <= m->inputs) memcpy(block, codes + i, BLOCK);
    else memcpy(block, codes + i, m->inputs - i);
    fold(block, (uint32_t *)lane, format);
  }
}

static void pack_codes(const Matrix *m, int first, int count, const uint8_t *codes) {
  for (int row = 0; row < count; row++)
    UNROLLED for (int format = CODES4; format <= TABLE4; format++)
      if (m->format == format) pack_codes_of(m, first + row, codes + (size_t)row * m->inputs, format);
}

INLINE void read_factors_of(const char *panel, Column coarse, Column fine, int group, int count, floats (*out)[2], int type) {
  const int size = item_bytes(type), end = group + count;
  if (fine.start < 0) {
    for (; group < end; group++, out++)
      UNROLLED for (int v = 0; v < 2; v++) (*out)[v] = load_floats(entry_of(panel, coarse, group, PANEL, size) + v * LANES * size, type);
    return;
  }
  const char *fines = panel + fine.start + group * PANEL;  // these are never shifted
  while (group < end) {
    const char *entry = entry_of(panel, coarse, group, PANEL, size);
    floats both[2] = {load_floats(entry, type), load_floats(entry + LANES * size, type)};
    int left = least(end, ((group >> coarse.shift) + 1) << coarse.shift) - group;
    group += left;
    _Pragma("GCC unroll 4") for (; left; left--, out++, fines += PANEL)
      UNROLLED for (int v = 0; v < 2; v++) (*out)[v] = both[v] * load_int8(fines + v * LANES);
  }
}

// Gives coarse * fine for `count` groups of a panel from `first`.
NOINLINE void read_factors(const char *panel, Column coarse, Column fine, int first, int count, floats (*out)[2]) {
  if (coarse.type == FLOAT16) read_factors_of(panel, coarse, fine, first, count, out, FLOAT16);
  else if (coarse.type == BFLOAT16) read_factors_of(panel, coarse, fine, first, count, out, BFLOAT16);
  else read_factors_of(panel, coarse, fine, first, count, out, FLOAT32);
}

// What to take from the bytes that `unfold` gives for a group, before they are scaled.
INLINE floats zeros_of(const Matrix *m, const char *panel, int group, int v, int zero) {
  if (m->zeros.start < 0) return splat(zero);
  return load_int8(entry_of(panel, m->zeros, group, PANEL, 1) + v * LANES) + (float)zero;
}

static void read_codes(const Matrix *m, int output, float *weights) {
  const char *panel = panel_of(m, output / PANEL);
  int v = output % PANEL / LANES, lane = output % LANES;
  for (int first = 0; first < m->inputs; first += m->group) {
    floats scales[1][2], offsets[1][2] = {0};
    int group = first / m->group;
    read_factors(panel, m->scales, m->fine_scales, group, 1, scales);
    if (m->offsets.start >= 0) read_factors(panel, m->offsets, m->fine_offsets, group, 1, offsets);
    float zero = zeros_of(m, panel, group, v, m->zero)[lane];
    const words *block = (const words *)(panel + m->start + first / BLOCK * block_bytes(m->format));
    for (int i = first; i < least(first + m->group, m->inputs); i += 4) {
      uint32_t four = unfold(block + v, i % BLOCK / 4, m->table, m->format)[lane];
      for (int j = 0; j < least(4, m->inputs - i); j++)
        weights[i + j] = ((int8_t)(four >> 8 * j) - zero) * scales[0][v][lane] - offsets[0][v][lane];
    }
  }
}
