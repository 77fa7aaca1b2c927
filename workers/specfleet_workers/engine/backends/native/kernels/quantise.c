// The quantiser's inner loops. quantiser/groups.py explains them, and has each in torch too.
// A lane holds one group, so no sum crosses lanes, and every processor rounds alike.
#include <math.h>
#include <stdint.h>

#define LANES 16
#define MAX_GROUP 32
#define EACH_LANE _Pragma("omp simd") for (int lane = 0; lane < LANES; lane++)

typedef struct {
  const float *weights;     // [count, size]
  const float *importance;  // [groups_a_row, size]
  float *scales, *offsets;  // [count]
  int count, groups_a_row, size, bits, has_offsets;
} Groups;

static inline float lesser(float a, float b) { return a < b ? a : b; }
static inline float greater(float a, float b) { return a > b ? a : b; }
static inline float inverse(float x) { return fabsf(x) > 0x1p-60f ? 1 / x : 0; }

static inline float nearest_level(float x, float lowest, float highest) {
  const float rounder = 0x1.8p23f;
  return lesser(greater(x, lowest), highest) + rounder - rounder;
}

static void fit_lanes(const Groups *g, int first, const float (*margins)[2], int num_margins) {
  const int size = g->size, count = g->count - first < LANES ? g->count - first : LANES;
  const float lowest = -(1 << (g->bits - 1)), highest = -lowest - 1;
  float x[MAX_GROUP][LANES], importance[MAX_GROUP][LANES];
  for (int lane = 0; lane < LANES; lane++) {
    const int64_t group = first + (lane < count ? lane : 0), column = group % g->groups_a_row;
    for (int i = 0; i < size; i++) {
      x[i][lane] = g->weights[group * size + i];
      importance[i][lane] = g->importance[column * size + i];
    }
  }

  float share[LANES] = {0}, mean[LANES] = {0}, low[LANES], high[LANES], reach[LANES];
  if (g->has_offsets) {
    for (int i = 0; i < size; i++) EACH_LANE {
      share[lane] += importance[i][lane];
      mean[lane] += importance[i][lane] * x[i][lane];
    }
    EACH_LANE share[lane] = 1 / share[lane];
    EACH_LANE mean[lane] *= share[lane];
  }
  EACH_LANE low[lane] = INFINITY;
  EACH_LANE high[lane] = -INFINITY;
  for (int i = 0; i < size; i++) EACH_LANE {
    x[i][lane] -= mean[lane];
    low[lane] = lesser(low[lane], x[i][lane]);
    high[lane] = greater(high[lane], x[i][lane]);
  }
  float best_gain[LANES], best_scale[LANES] = {0}, best_total[LANES] = {0};
  EACH_LANE {
    const float peak = high[lane] > -low[lane] ? high[lane] : low[lane];
    reach[lane] = inverse(g->has_offsets ? high[lane] - low[lane] : peak);
    best_gain[lane] = reach[lane] == 0 ? INFINITY : 0;
  }

  for (int m = 0; m < num_margins; m++) {
    const float bottom = lowest - margins[m][0], top = highest + margins[m][1];
    float slope[LANES], shift[LANES] = {0};
    EACH_LANE slope[lane] = reach[lane] * (g->has_offsets ? top - bottom : bottom);
    if (g->has_offsets) EACH_LANE shift[lane] = bottom - low[lane] * slope[lane];
    float total[LANES] = {0}, squares[LANES] = {0}, products[LANES] = {0};
    for (int i = 0; i < size; i++) EACH_LANE {
      const float level = nearest_level(x[i][lane] * slope[lane] + shift[lane], lowest, highest);
      const float weighted = importance[i][lane] * level;
      total[lane] += weighted;
      squares[lane] += weighted * level;
      products[lane] += weighted * x[i][lane];
    }
    float scale[LANES];
    EACH_LANE {
      const float spread = squares[lane] - total[lane] * total[lane] * share[lane];
      scale[lane] = products[lane] / greater(spread, 0x1p-60f);
    }
    EACH_LANE {
      const float gain = scale[lane] * products[lane];
      const int is_better = gain > best_gain[lane];
      best_gain[lane] = greater(gain, best_gain[lane]);
      best_scale[lane] = is_better ? scale[lane] : best_scale[lane];
      best_total[lane] = is_better ? total[lane] : best_total[lane];
    }
  }
  for (int lane = 0; lane < count; lane++) {
    g->scales[first + lane] = best_scale[lane];
    g->offsets[first + lane] = best_scale[lane] * best_total[lane] * share[lane] - mean[lane];
  }
}

void fit_groups(const Groups *g, const float (*margins)[2], int num_margins, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 32)
  for (int first = 0; first < g->count; first += LANES) fit_lanes(g, first, margins, num_margins);
}

void encode_groups(const Groups *g, uint8_t *codes, int threads) {
  const float lowest = -(1 << (g->bits - 1)), highest = -lowest - 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic, 2048)
  for (int64_t group = 0; group < g->count; group++) {
    const float slope = inverse(g->scales[group]), offset = g->offsets[group];
    const int size = g->size;
    for (int64_t first = group * size; first < (group + 1) * size; first += LANES) {
      const float *x = g->weights + first;
      int32_t wide[LANES];
      EACH_LANE wide[lane] = nearest_level((x[lane] + offset) * slope, lowest, highest) - lowest;
      EACH_LANE codes[first + lane] = wide[lane];
    }
  }
}
