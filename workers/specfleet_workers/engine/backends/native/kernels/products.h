// Exact sums of products of bytes, on each instruction set.
//
// A lane holds four weights of one output, and every lane meets the same four inputs. A sum begins
// at `start_of`, takes `add_products` for up to 32 inputs, and is read by `finish`. Weights are
// either signed bytes, or codes under 64 that stand for themselves less a centre.
#pragma once
#include "vector.h"

#if LANES == 16 && defined(__AVX512BW__)
#define X86(operation, ...) (words)_mm512_##operation(__VA_ARGS__)
typedef __m512i Register;
#elif LANES == 8 && defined(__AVX2__)
#define X86(operation, ...) (words)_mm256_##operation(__VA_ARGS__)
typedef __m256i Register;
#endif

#if (LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__))

// VNNI's weights are unsigned, so signed ones are raised by 128.
INLINE int32_t start_of(int first_pairs, int second_pairs, int centre, int is_signed) {
  return -(is_signed ? 128 : centre) * (first_pairs + second_pairs);
}

INLINE words add_products(words sums, words weights, words inputs, int is_signed) {
  if (is_signed) weights ^= 0x80808080;
#if LANES == 16
  return X86(dpbusd_epi32, (Register)sums, (Register)weights, (Register)inputs);
#else
  return X86(dpbusd_avx_epi32, (Register)sums, (Register)weights, (Register)inputs);
#endif
}

INLINE ints finish(words sums, int is_signed) { return (ints)sums; }

#elif defined(X86)

// Without VNNI, codes are summed in the two 16-bit halves of a lane. They may wrap on the way, but
// the centred sum fits: 16 products of 16 and 127, or 8 of 32 and 127.
INLINE int32_t start_of(int first_pairs, int second_pairs, int centre, int is_signed) {
  return (uint16_t)(-centre * first_pairs) | (uint32_t)(-centre * second_pairs) << 16;
}

INLINE words add_halves(words sums) { return X86(madd_epi16, (Register)sums, (Register)((words){0} + 0x10001)); }

INLINE words add_products(words sums, words weights, words inputs, int is_signed) {
  Register w = (Register)weights, x = (Register)inputs;
  if (!is_signed) {
    // Written out, or the compiler regroups a tile's additions, and spills them.
    __asm__("vpaddw %1, %0, %0" : "+v"(sums) : "v"(X86(maddubs_epi16, w, x)));
    return sums;
  }
#if LANES == 16
  x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
#else
  x = _mm256_sign_epi8(x, w);
#endif
  __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(add_halves(X86(maddubs_epi16, (Register)X86(abs_epi8, w), x))));
  return sums;
}

#define HAS_FIRST_PRODUCTS
INLINE words first_products(words codes, words inputs) { return X86(maddubs_epi16, (Register)codes, (Register)inputs); }

INLINE ints finish(words sums, int is_signed) { return (ints)(is_signed ? sums : add_halves(sums)); }

#else

INLINE int32_t start_of(int first_pairs, int second_pairs, int centre, int is_signed) {
  return -centre * (first_pairs + second_pairs);
}

INLINE words add_products(words sums, words weights, words inputs, int is_signed) {
#if LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
  return (words)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#else
  VECTOR(int16_t, shorts, 2 * LANES);
  VECTOR(uint16_t, unsigned_shorts, 2 * LANES);
  shorts even = ((shorts)((unsigned_shorts)weights << 8) >> 8) * ((shorts)((unsigned_shorts)inputs << 8) >> 8);
  words pairs = (words)(even + ((shorts)weights >> 8) * ((shorts)inputs >> 8));
  return sums + (words)(((ints)(pairs << 16) >> 16) + ((ints)pairs >> 16));
#endif
}

INLINE ints finish(words sums, int is_signed) { return (ints)sums; }

#endif

// Replaces each byte, which is under 16, with that entry of `table`.
INLINE words look_up_bytes(const int8_t table[16], words codes) {
#if LANES == 16 && defined(X86)
  return X86(shuffle_epi8, _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (Register)codes);
#elif defined(X86)
  return X86(shuffle_epi8, _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (Register)codes);
#elif LANES == 4 && defined(__aarch64__)
  return (words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
#else
  for (int i = 0; i < 4 * LANES; i++) ((int8_t *)&codes)[i] = table[((int8_t *)&codes)[i]];
  return codes;
#endif
}

// Begins a sum of codes that need no centre.
#ifndef HAS_FIRST_PRODUCTS
INLINE words first_products(words codes, words inputs) { return add_products((words){0}, codes, inputs, 0); }
#endif
