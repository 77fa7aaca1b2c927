// Vectors of floats as wide as the processor's. Every function gives the same bits at any width.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifndef LANES
#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define VECTOR(type, name, lanes) \
  typedef type name __attribute__((vector_size(sizeof(type) * (lanes)), aligned(1), may_alias))

VECTOR(float, floats, LANES);
VECTOR(int32_t, ints, LANES);
VECTOR(uint32_t, words, LANES);
VECTOR(uint16_t, halves, LANES);

// A sum along a row is kept in STRIPE partial sums, whatever the width of a vector.
enum { CACHE_LINE = 64, STRIPE = 16, STRIPE_VECTORS = STRIPE / LANES };
enum { FLOAT32, BFLOAT16, FLOAT16, FLOAT8 };

#define AT(pointer) (*(floats *)(pointer))

typedef struct {
  float *values;
  size_t stride;
} Rows;

INLINE float *row_of(Rows rows, size_t row) { return rows.values + row * rows.stride; }
INLINE Rows from(Rows rows, int row, int column) { return (Rows){row_of(rows, row) + column, rows.stride}; }

INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int item_bytes(int type) { return type == FLOAT32 ? 4 : type == FLOAT8 ? 1 : 2; }

INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

INLINE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

INLINE floats splat(float value) { return value - (floats){0}; }

INLINE floats choose(ints mask, floats yes, floats no) {
  return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

// a * b + c, rounded once. The compiler is told to fuse nothing itself, because a row's sums must
// round the same way in every variant of a loop.
#if LANES == 16 && defined(__AVX512F__)
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
#elif LANES == 8 && defined(__FMA__)
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
#elif LANES == 4 && defined(__aarch64__)
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
#else
#define EMULATES_FMA
// A double holds the product exactly. Its sum is rounded to odd, so that rounding it again to a
// float does no harm (Boldo and Melquiond, 2008).
NOINLINE floats multiply_add(floats a, floats b, floats c) {
  VECTOR(double, doubles, LANES);
  VECTOR(int64_t, longs, LANES);
  doubles product = __builtin_convertvector(a, doubles) * __builtin_convertvector(b, doubles);
  doubles addend = __builtin_convertvector(c, doubles);
  doubles sum = product + addend, kept = sum - product;
  doubles lost = (product - (sum - kept)) + (addend - kept);
  longs is_inexact = (lost < 0) | (lost > 0), is_too_large = is_inexact & ((lost < 0) ^ (sum < 0));
  return __builtin_convertvector((doubles)(((longs)sum + is_too_large) | (is_inexact & 1)), floats);
}
#endif

INLINE floats widen_float16(halves values) {
#if LANES == 16 && defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)values);
#elif LANES == 8 && defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)values);
#elif LANES == 4 && defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)values);
#else
  words bits = __builtin_convertvector(values, words);
  floats finite = (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
  return (floats)((ints)finite | (((bits & 0x7c00) == 0x7c00) & 0x7f800000));
#endif
}

// Loads LANES signed bytes. The compiler's own conversion would take them one at a time.
INLINE floats load_int8(const void *at) {
#if LANES == 16 && defined(__AVX512F__)
  ints values = (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(at));
#elif LANES == 8 && defined(__AVX2__)
  ints values = (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(at));
#else
  VECTOR(int8_t, narrowest, LANES);
  VECTOR(int16_t, narrow, LANES);
  ints values = __builtin_convertvector(__builtin_convertvector(*(const narrowest *)at, narrow), ints);
#endif
  return __builtin_convertvector(values, floats);
}

INLINE floats load_floats(const void *at, int type) {
  if (type == FLOAT32) return AT(at);
  if (type == FLOAT16) return widen_float16(*(const halves *)at);
  if (type == BFLOAT16) return (floats)(__builtin_convertvector(*(const halves *)at, words) << 16);
  // The bits of a float8 (e4m3), moved up, are those of a float16 that is 256 times smaller.
  VECTOR(int8_t, narrowest, LANES);
  return widen_float16(__builtin_convertvector(*(const narrowest *)at, halves) << 7 & 0xbfff) * 256;
}

// The nearest finite float16, with ties to even. A value that is not finite gives NaN.
INLINE uint16_t float16_of(float value) {
  int size = least(bits_of(value) & 0x7fffffff, bits_of(65504));
  float rounder = float_of(most(size & 0x7f800000, bits_of(0x1p-14f))) * 0x1p13f;
  uint32_t steps = bits_of(float_of(size) + rounder) - bits_of(rounder);
  uint32_t spoilt = (bits_of(value) & 0x7f800000) == 0x7f800000 ? 0x7e00 : 0;
  return (bits_of(value) >> 16 & 0x8000) | (((bits_of(rounder) >> 23) - 126) * 1024 + steps) | spoilt;
}

INLINE float stripe_sum(const floats stripe[STRIPE_VECTORS]) {
  float sums[STRIPE];
  memcpy(sums, stripe, sizeof sums);
  UNROLLED for (int half = STRIPE / 2; half; half /= 2)
    UNROLLED for (int i = 0; i < half; i++) sums[i] += sums[half + i];
  return sums[0];
}

// e^x for x <= 0, to float32's precision. Under e^-60 it gives 0, since denormals are slow.
INLINE floats exp_of_negative(floats x) {
  const float rounder = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  floats shifted = multiply_add(x, splat(0x1.715476p0f), splat(rounder)), twos = shifted - rounder;
  floats rest = multiply_add(twos, splat(-ln2_low), multiply_add(twos, splat(-ln2_high), x));
  floats series = splat(1.0f / 5040);
  const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  UNROLLED for (int i = 0; i < 7; i++) series = multiply_add(series, rest, splat(terms[i]));
  return choose(x < -60, splat(0), series * (floats)(((words)shifted + 127) << 23));
}
