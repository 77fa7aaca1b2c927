// Sampling from one row of logits, with the same bits on every processor. See sampling/native.py.
// Nothing is fused, exp and log are ours, and a sum has the same partial sums at any vector width.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 64  // tokens that are looked at, or skipped, together
#define PARTIAL_SUMS 16
#define EACH_TOKEN _Pragma("omp simd") for (int i = 0; i < BLOCK; i++)
#define LN2 0x1.62e42fefa39efp-1
#define NEGLIGIBLE -30.0f  // the log of a mass that no vocabulary adds up to a rounding error

typedef struct {
  double temperature, top_p, min_p;
  int top_k;
} Settings;

static inline int32_t bits_of(float x) { return (union { float x; int32_t bits; }){x}.bits; }
static inline float from_bits(int32_t bits) { return (union { int32_t bits; float x; }){bits}.x; }
static inline float greater(float a, float b) { return a > b ? a : b; }

static inline float choose(int condition, float yes, float no) {
  return from_bits((-condition & bits_of(yes)) | (~-condition & bits_of(no)));
}

// e^x for x <= 0, to float32's precision, or 0 if that is negligible.
static inline float exp_of_negative(float x) {
  const float rounder = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  const float shifted = x * 0x1.715476p0f + rounder, twos = shifted - rounder;
  const float r = x - twos * ln2_high - twos * ln2_low, r2 = r * r;
  const float high = 1.0f / 24 + r * (1.0f / 120) + r2 * (1.0f / 720 + r * (1.0f / 5040));
  const float series = 1 + (r + r2 * (0.5f + r * (1.0f / 6) + r2 * high));
  const uint32_t scaled = (uint32_t)bits_of(series) + ((uint32_t)bits_of(shifted) << 23);
  return choose(x > NEGLIGIBLE, from_bits(scaled), 0);
}

// ln x for x > 0, to float64's precision: twice the series of artanh((m - 1) / (m + 1)).
static inline double logarithm(double x) {
  const int64_t root_of_half = 0x3fe6a09e667f3bcd;
  union { double value; int64_t bits; } m = {x};
  const int64_t twos = (m.bits - root_of_half) >> 52;
  m.bits -= twos * (1ll << 52);
  const double s = (m.value - 1) / (m.value + 1), s2 = s * s, s4 = s2 * s2;
  double even = 0, odd = 0;
  for (int n = 17; n > 0; n -= 4) {
    even = even * s4 + 1.0 / n;
    odd = odd * s4 + 1.0 / (n + 2);
  }
  return twos * LN2 + 2 * s * (even + s2 * odd);
}

// The block that starts at `first`. A short one is copied to `spare`, and filled with -inf.
static inline const float *block_at(const float *row, int width, int first, float *spare) {
  if (first + BLOCK <= width) return row + first;
  for (int i = 0; i < BLOCK; i++) spare[i] = first + i < width ? row[first + i] : -INFINITY;
  return spare;
}

// Whether any value is above `floor`, or is NaN.
static inline int any_above(const float *block, float floor) {
  int all_below = -1;
#pragma GCC unroll 1
  for (int i = 0; i < BLOCK; i++) all_below &= -(block[i] <= floor);
  return !all_below;
}

// Floats as integers in the same order. It is its own inverse.
static inline int32_t ordered(int32_t bits) { return bits < 0 ? INT32_MIN - bits : bits; }

static inline float just_below(float x) {
  return x > -INFINITY ? from_bits(ordered(ordered(bits_of(x)) - 1)) : x;
}

static inline int is_worse(const float *row, int a, int b) {
  return row[a] < row[b] || (row[a] == row[b] && a > b);
}

// Finds up to `count` tokens with the highest values, of which the first is the worst: a heap.
// Returns how many are not barred, or 0 if the row holds NaN or +inf.
int top_tokens(const float *row, int width, int count, int32_t *heap) {
  float spare[BLOCK], floor = -INFINITY;
  int size = 0;
  for (int first = 0; first < width; first += BLOCK) {
    const float *block = block_at(row, width, first, spare);
    if (!any_above(block, floor)) continue;
    for (int token = first; token < first + BLOCK; token++) {
      if (block[token - first] <= floor) continue;
      if (!isfinite(row[token])) return 0;
      int at = 0;
      if (size < count) {
        for (at = size++; at && is_worse(row, token, heap[(at - 1) / 2]); at = (at - 1) / 2)
          heap[at] = heap[(at - 1) / 2];
      } else {
        for (int child = 1; child < size; at = child, child = 2 * at + 1) {
          child += child + 1 < size && is_worse(row, heap[child + 1], heap[child]);
          if (is_worse(row, token, heap[child])) break;
          heap[at] = heap[child];
        }
      }
      heap[at] = token;
      if (size == count) floor = row[heap[0]];
    }
  }
  return size;
}

static inline void add_block(double *sums, const float *x) {
#pragma omp simd
  for (int i = 0; i < PARTIAL_SUMS; i++) sums[i] += (x[i] + x[i + 16]) + (x[i + 32] + x[i + 48]);
}

static double add_up(const double *sums) {
  double total = 0;
  for (int lane = 0; lane < PARTIAL_SUMS; lane++) total += sums[lane];
  return total;
}

// The sum of e^((value - peak) / temperature) over the values above `floor`.
static double total_mass(const float *row, int width, float peak, float temperature, float floor) {
  const float coldness = 1 / temperature;
  float spare[BLOCK], masses[BLOCK];
  double sums[PARTIAL_SUMS] = {0};
  floor = greater(floor, just_below(peak + NEGLIGIBLE * temperature));
  for (int first = 0; first < width; first += BLOCK) {
    const float *block = block_at(row, width, first, spare);
    if (!any_above(block, floor)) continue;
    EACH_TOKEN {
      const float mass = exp_of_negative((block[i] - peak) * coldness);
      masses[i] = choose(block[i] > floor, mass, 0);
    }
    add_block(sums, masses);
  }
  return add_up(sums);
}

// The log of the sum of e^value, in a row whose highest value is `peak`.
double log_total(const float *row, int width, float peak) {
  return peak + logarithm(total_mass(row, width, peak, 1, -INFINITY));
}

static double log_total_or_nan(const float *row, int width) {
  int32_t best;
  return top_tokens(row, width, 1, &best) ? log_total(row, width, row[best]) : NAN;
}

// Keeps the values whose bit in `bits`, after `flip`, is set. `out` has room for whole blocks.
static void keep(const float *row, int width, const uint32_t *bits, uint32_t flip, float *out) {
  float spare[BLOCK];
  int32_t bit[32];
  for (int i = 0; i < 32; i++) bit[i] = 1u << i;
  for (int first = 0; first < width; first += BLOCK) {
    const float *block = block_at(row, width, first, spare);
    for (int half = 0; half < BLOCK; half += 32) {
      const int32_t word = bits[(first + half) / 32] ^ flip;
#pragma omp simd
      for (int i = 0; i < 32; i++)
        out[first + half + i] = choose((word & bit[i]) != 0, block[half + i], -INFINITY);
    }
  }
}

// Bars the tokens outside `mask`. Those in `closers`, if any, keep their unmasked probability.
void apply_mask(const float *row, int width, const uint32_t *mask, const uint32_t *closers,
                float *out) {
  if (!closers) return keep(row, width, mask, 0, out);
  keep(row, width, closers, -1, out);
  const double before = log_total_or_nan(out, width);
  keep(out, width, mask, 0, out);
  const double kept = log_total_or_nan(out, width);
  const float change = isnan(kept) ? 0 : kept - before;
  for (int first = 0; first < width; first += 32)
    for (uint32_t left = closers[first / 32] & mask[first / 32]; left; left &= left - 1) {
      const int token = first + __builtin_ctz(left);
      out[token] = row[token] + change;
    }
}

// Raises `floor` to just below the fewest tokens that together reach `top_p`, by bisection.
static float nucleus_floor(const float *row, int width, const Settings *s, float peak, float floor,
                           float *restrict values, float *restrict masses) {
  const float coldness = 1 / (float)s->temperature;
  const double total = total_mass(row, width, peak, s->temperature, floor);
  // All the tokens below this have less than half of the mass that is to be left out.
  const double least_mass = (1 - s->top_p) * total / width / 2;
  floor = greater(floor, just_below(peak + s->temperature * logarithm(least_mass)));
  float spare[BLOCK];
  int count = 0;
  for (int first = 0; first < width; first += BLOCK) {
    const float *block = block_at(row, width, first, spare);
    if (!any_above(block, floor)) continue;
    for (int i = 0; i < BLOCK; i++) {
      values[count] = block[i];
      count += block[i] > floor;
    }
  }
  while (count % BLOCK) values[count++] = -INFINITY;
  for (int n = 0; n < count; n++) masses[n] = exp_of_negative((values[n] - peak) * coldness);

  int64_t enough = ordered(bits_of(floor)), too_high = ordered(bits_of(peak));
  while (too_high - enough > 1) {
    const int64_t middle = (enough + too_high) / 2;
    const float trial = from_bits(ordered(middle));
    double sums[PARTIAL_SUMS] = {0};
    for (int first = 0; first < count; first += BLOCK) {
      float kept[BLOCK];
      EACH_TOKEN kept[i] = choose(values[first + i] > trial, masses[first + i], 0);
      add_block(sums, kept);
    }
    *(add_up(sums) >= s->top_p * total ? &enough : &too_high) = middle;
  }
  return from_bits(ordered(enough));
}

// SplitMix64, as in sampling/noise.py, but for its last step, which leaves the top 31 bits alone.
static inline uint64_t mixed(uint64_t key, int token) {
  uint64_t bits = key + token * 0x9E3779B97F4A7C15u;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
  return (bits ^ bits >> 27) * 0x94D049BB133111EBu;
}

static inline float gumbel(uint64_t bits) {
  const double uniform = ((int64_t)((bits ^ bits >> 31) >> 12) + 0.5) * 0x1p-52;
  return -logarithm(-logarithm(uniform));
}

// More than the noise, for no logarithm: -ln(-ln u) < -ln(1 - u), and a float's bits bound its log.
static inline float above_gumbel(uint64_t bits) {
  const float tail = (int32_t)(~bits >> 33);
  return (127 + 31.01f - bits_of(tail) * 0x1p-23f) * (float)LN2;
}

// Truncates the row, and adds its noise. A score more than `depth` below the best may come out as
// -inf, which spares nearly every token its logarithms. `out` and `heap` each have room for the row
// in whole blocks. Returns 0 for a row that has no finite peak.
int score_tokens(const float *row, int width, const Settings *s, uint64_t key, float depth,
                 float *out, int32_t *heap) {
  const int has_top_k = 0 < s->top_k && s->top_k < width;
  const int size = top_tokens(row, width, has_top_k ? s->top_k : 1, heap);
  if (!size) return 0;
  int best = heap[0];
  for (int n = 1; n < size; n++) best = is_worse(row, best, heap[n]) ? heap[n] : best;
  const float temperature = s->temperature, peak = row[best];
  float floor = has_top_k ? just_below(row[heap[0]]) : -INFINITY;
  if (s->min_p > 0)
    floor = greater(floor, just_below(peak + (float)(s->temperature * logarithm(s->min_p))));
  if (s->top_p < 1) floor = nucleus_floor(row, width, s, peak, floor, out, (float *)heap);

  float spare[BLOCK], bounds[BLOCK];
  float needed = just_below(peak + temperature * gumbel(mixed(key, best)) - depth);
  for (int first = 0; first < width; first += BLOCK) {
    const float *block = block_at(row, width, first, spare);
    EACH_TOKEN out[first + i] = -INFINITY;
    if (!any_above(block, floor)) continue;
    EACH_TOKEN {
      const float bound = block[i] + temperature * above_gumbel(mixed(key, first + i));
      bounds[i] = choose(block[i] > floor, bound, -INFINITY);
    }
    if (!any_above(bounds, needed)) continue;
    for (int i = 0; i < BLOCK; i++) {
      if (bounds[i] <= needed) continue;
      out[first + i] = block[i] + temperature * gumbel(mixed(key, first + i));
      needed = greater(needed, just_below(out[first + i] - depth));
    }
  }
  return 1;
}
