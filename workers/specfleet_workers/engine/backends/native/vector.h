// Vectors as wide as the processor's, in the compiler's portable notation.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define CACHE_LINE 64

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t shorts __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t narrow __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

#define AT(pointer) (*(floats *)(pointer))

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats choose(ints mask, floats yes, floats no) {
  return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

// a * b + c. The compiler is told to fuse nothing itself, because a row's sums must round the
// same way in every variant of a loop.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8 && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif LANES == 4 && defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Each lane of `a` and `b` is two 16-bit integers. Adds both their products to that lane of `c`.
INLINE ints multiply_pairs(ints a, ints b, ints c) {
#if LANES == 16 && defined(__AVX512VNNI__)
  return (ints)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
#elif LANES == 16 && defined(__AVX512BW__)
  return c + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8 && defined(__AVX2__)
  return c + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif LANES == 4 && defined(__x86_64__)
  return c + (ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  ints low_a = (ints)((words)a << 16) >> 16, low_b = (ints)((words)b << 16) >> 16;
  return c + low_a * low_b + (a >> 16) * (b >> 16);
#endif
}

INLINE float lane_sum(floats v) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += v[lane];
  return sum;
}

// e^x for x <= 0, to float32's precision. Under e^-60 it gives 0, since denormals are slow.
INLINE floats exp_of_negative(floats x) {
  const float rounder = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  floats shifted = x * 0x1.715476p0f + rounder, twos = shifted - rounder;
  floats rest = x - twos * ln2_high - twos * ln2_low, series = splat(1.0f / 5040);
  const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(terms[i]));
  return choose(x < -60, splat(0), series * (floats)(((words)shifted + 127) << 23));
}
