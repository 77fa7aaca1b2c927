// What is done to each row by itself: norms, activations and the angles of RoPE.
#pragma once
#include "vector.h"

enum { SILU, GELU, CLAMPED_SILU, SIGMOID_OF_FIRST };

typedef struct {
  int kind;
  float steepness, limit;  // of CLAMPED_SILU
} Activation;

static float dot(const float *a, const float *b, int width) {
  floats sums[STRIPE_VECTORS] = {0};
  for (int i = 0; i < width;)
    UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++, i += LANES) sums[v] = multiply_add(AT(a + i), AT(b + i), sums[v]);
  return stripe_sum(sums);
}

// With `adds`, the result is added to `out`.
static void rms_norm(const float *x, const float *weight, float *out, int width, float eps, int adds) {
  float factor = 1 / sqrtf(dot(x, x, width) / width + eps);
  for (int i = 0; i < width; i += LANES) {
    floats normed = AT(x + i) * factor * AT(weight + i);
    if (adds) normed += AT(out + i);
    AT(out + i) = normed;
  }
}

INLINE floats minus_abs(floats x) { return choose(x < 0, x, -x); }

// value * sigmoid(x)
INLINE floats times_sigmoid(floats value, floats x) {
  floats small = exp_of_negative(minus_abs(x));
  return choose(x < 0, value * small, value) / (1 + small);
}

// cap * tanh(x / cap)
INLINE floats soft_cap(floats x, float cap) {
  floats small = exp_of_negative(minus_abs(x) * (2 / cap)), size = cap * (1 - small) / (1 + small);
  return choose(x < 0, -size, size);
}

// log(1 + e^x), by the series of 2 atanh(z) = log((1 + z) / (1 - z)).
static float softplus(float x) {
  double small = exp_of_negative(minus_abs(splat(x)))[0], z = small / (2 + small), series = 0;
  UNROLLED for (int n = 17; n > 0; n -= 2) series = series * z * z + 1.0 / n;
  return (x > 0 ? x : 0) + 2 * z * series;
}

// out = activation(gate) * up
static void activate(Activation how, const float *gate, const float *up, float *out, int width) {
  const floats first = splat(*gate), limit = splat(how.limit);
  for (int i = 0; i < width; i += LANES) {
    floats x = how.kind == SIGMOID_OF_FIRST ? first : AT(gate + i), factor = AT(up + i);
    if (how.kind == SILU) x = times_sigmoid(x, x);
    else if (how.kind == GELU) x = times_sigmoid(x, 1.5957691f * (x + 0.044715f * x * x * x));  // its form with tanh
    else if (how.kind == SIGMOID_OF_FIRST) x = times_sigmoid(splat(1), x);
    else {
      x = choose(x > limit, limit, x);
      x = times_sigmoid(x, how.steepness * x);
      factor = choose(factor > limit, limit, choose(factor < -limit, -limit, factor)) + 1;
    }
    AT(out + i) = x * factor;
  }
}

// Gives the cosines of a position's RoPE angles, then their sines. They come from Taylor's series
// in doubles, since the last bits of the C library's differ from one machine to the next.
static void fill_cos_sin(float position, const float *frequencies, int count, float scale, float *out) {
  const double two_pi_high = 0x1.921fb5p2, two_pi_low = 0x1.110b4611a6263p-24, rounder = 0x1.8p52;
  for (int i = 0; i < count; i++) {
    double angle = position * frequencies[i];  // a float, as in transformers
    double turns = angle * (1 / two_pi_high) + rounder - rounder;
    double rest = angle - turns * two_pi_high - turns * two_pi_low, cosine = 1, sine = 1;
    UNROLLED for (int n = 24; n; n -= 2) {
      cosine = 1 - rest * rest * (1.0 / (n * (n - 1))) * cosine;
      sine = 1 - rest * rest * (1.0 / (n * (n + 1))) * sine;
    }
    out[i] = (float)cosine * scale;
    out[count + i] = (float)(sine * rest) * scale;
  }
}
