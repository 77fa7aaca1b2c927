// A weight matrix, laid out so that one stream from memory serves any number of rows.
//
// Its outputs are cut into groups of four panels, and a panel is two vectors wide. Within a
// group, all weights of one input lie together, then those of the next.
#pragma once
#include <math.h>

#include "vector.h"

enum { PANELS = 4, PANEL = 2 * LANES, GROUP = PANELS * PANEL };
enum { FLOAT32, BFLOAT16, FLOAT16, INT8 };

typedef struct {
  char *weights;
  float *scales;  // of each output, for INT8
  const float *bias;
  int format, inputs, outputs;
} Matrix;

// INT8 takes two inputs at a time, as 16-bit integers.
INLINE int inputs_a_step(int format) { return format == INT8 ? 2 : 1; }
INLINE int panel_bytes(int format) { return (format == FLOAT32 ? 2 : 1) * sizeof(floats); }

INLINE size_t group_bytes(const Matrix *m) {
  return (size_t)divide_up(m->inputs, inputs_a_step(m->format)) * PANELS * panel_bytes(m->format);
}

size_t packed_bytes(const Matrix *m) { return divide_up(m->outputs, GROUP) * group_bytes(m); }

// One half of a panel. For INT8, each lane is a pair of 16-bit integers.
INLINE floats unpack(const char *panel, int format, int half) {
  if (format == FLOAT32) return ((const floats *)panel)[half];
  words word = *(const words *)panel;
  if (format == BFLOAT16) return half ? (floats)(word & 0xffff0000) : (floats)(word << 16);
  if (format == INT8 && half) return (floats)((shorts)word >> 8);
  if (format == INT8) return (floats)((shorts)(word << 8) >> 8);
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)panel + half));
#elif LANES == 8 && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)panel + half));
#else
  typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
  words bits = __builtin_convertvector(((const halves *)panel)[half], words);
  return (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// The smallest format that changes no weight.
int exact_format(const float *weights, size_t count) {
  uint32_t low_bits = 0;
  for (size_t i = 0; i < count; i++) low_bits |= bits_of(weights[i]) & 0xffff;
  if (!low_bits) return BFLOAT16;
  if (low_bits & 0x1fff) return FLOAT32;
  int fits = 1;  // float16's range, and its smallest step
  for (size_t i = 0; i < count; i++) {
    float steps = weights[i] * 0x1p24f;
    fits &= (fabsf(weights[i]) <= 65504) & (steps == rintf(steps));
  }
  return fits ? FLOAT16 : FLOAT32;
}

INLINE uint16_t float16_of(float exact) {
  uint32_t bits = bits_of(fabsf(exact));
  uint32_t size = fabsf(exact) < 0x1p-14f ? (uint32_t)(fabsf(exact) * 0x1p24f) : (bits >> 13) - (112 << 10);
  return (bits_of(exact) >> 16 & 0x8000) | size;
}

INLINE void pack_lane(char *panel, int format, int lane, const float values[4]) {
  UNROLLED for (int half = 0; half < 2; half++) {
    if (format == FLOAT32) ((float *)panel)[half * LANES + lane] = values[half];
    if (format == FLOAT16) ((uint16_t *)panel)[half * LANES + lane] = float16_of(values[half]);
    if (format == BFLOAT16) ((uint16_t *)panel)[2 * lane + half] = bits_of(values[half]) >> 16;
  }
  if (format == INT8)
    UNROLLED for (int i = 0; i < 4; i++) ((int8_t *)panel)[4 * lane + i] = rintf(values[i]);
}

INLINE void pack_as(const Matrix *m, const float *weights, int format) {
  int per_step = inputs_a_step(format), num_steps = divide_up(m->inputs, per_step);
  for (int first = 0; first < divide_up(m->outputs, GROUP) * GROUP; first += PANEL)
    for (int lane = 0; lane < LANES; lane++) {
      const float *rows[2];
      float factors[2] = {1, 1};
      for (int half = 0; half < 2; half++) {
        int output = least(first + half * LANES + lane, m->outputs - 1);  // padding repeats it
        rows[half] = weights + (size_t)output * m->inputs;
        if (format != INT8) continue;
        float largest = 1e-20f;
        for (int i = 0; i < m->inputs; i++)
          largest = fabsf(rows[half][i]) > largest ? fabsf(rows[half][i]) : largest;
        factors[half] = 127 / largest;
        m->scales[output] = largest / 127;
      }
      char *panel = m->weights + first / GROUP * group_bytes(m);
      panel += first % GROUP / PANEL * panel_bytes(format);
      for (int step = 0; step < num_steps; step++, panel += PANELS * panel_bytes(format)) {
        float values[4] = {0};
        UNROLLED for (int i = 0; i < 2 * per_step; i++)
          values[i] = rows[i % 2][step * per_step + i / 2] * factors[i % 2];
        pack_lane(panel, format, lane, values);
      }
    }
}

// `weights` is [outputs, inputs]. INT8 needs a multiple of 16 inputs.
void pack(const Matrix *m, const float *weights) {
  if (m->format == FLOAT32) pack_as(m, weights, FLOAT32);
  if (m->format == BFLOAT16) pack_as(m, weights, BFLOAT16);
  if (m->format == FLOAT16) pack_as(m, weights, FLOAT16);
  if (m->format == INT8) pack_as(m, weights, INT8);
}
