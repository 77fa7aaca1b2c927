// Samples and quantises made-up numbers, and prints a hash of every bit that comes out.
#include <stdio.h>

#include "quantise.c"
#define greater sampling_greater  // each file has its own
#include "sampling.c"

#define WIDTH 5003
#define ROOM 5056

static uint64_t state = 1, hash;

static uint32_t random_bits(void) { return (state = state * 6364136223846793005u + 1) >> 32; }
static float random_float(void) { return (int32_t)random_bits() * 0x1p-31f; }

static void add(const void *data, size_t size) {
  for (size_t n = 0; n < size; n++) hash = (hash ^ ((const uint8_t *)data)[n]) * 0x100000001b3u;
}

static void sample(const Settings *settings) {
  static float row[WIDTH], masked[ROOM], scores[ROOM];
  static uint32_t mask[ROOM / 32], closers[ROOM / 32];
  static int32_t heap[ROOM];
  for (int n = 0; n < WIDTH; n++) row[n] = 9 * random_float();
  for (int n = 0; n < WIDTH / 32; n++) mask[n] = random_bits();
  for (int n = 0; n < WIDTH / 32; n++) closers[n] = random_bits() & 0x101;
  apply_mask(row, WIDTH, mask, closers, masked);
  score_tokens(masked, WIDTH, settings, state, 12, scores, heap);
  const int size = top_tokens(scores, WIDTH, 3, heap);
  add(heap, size * sizeof *heap);
  top_tokens(masked, WIDTH, 1, heap);
  const double total = log_total(masked, WIDTH, masked[heap[0]]);
  add(&total, sizeof total);
  add(masked, sizeof row);
  add(scores, sizeof row);
}

static void quantise(int bits, int size, int has_offsets) {
  enum { COUNT = 111, GROUPS_A_ROW = 3 };
  static float weights[COUNT * 32], importance[GROUPS_A_ROW * 32], scales[COUNT], offsets[COUNT];
  static uint8_t codes[COUNT * 32];
  const float margins[][2] = {{-0.2f, 0.3f}, {0.3f, 0.3f}, {0, 0}};
  for (int n = 0; n < COUNT * 32; n++) weights[n] = 0.1f * random_float();
  for (int n = 0; n < GROUPS_A_ROW * 32; n++) importance[n] = 9 + 8 * random_float();
  const Groups groups = {
      weights, importance, scales, offsets, COUNT, GROUPS_A_ROW, size, bits, has_offsets};
  fit_groups(&groups, margins, 3, 2);
  encode_groups(&groups, codes, 2);
  add(scales, sizeof scales);
  add(offsets, sizeof offsets);
  add(codes, sizeof codes);
}

int main(void) {
  const Settings settings[] = {{1, 1, 0, 0}, {0.7, 0.9, 0, 0}, {1.3, 0.8, 0.01, 50}};
  for (int n = 0; n < 60; n++) sample(&settings[n % 3]);
  printf("sampling %016lx\n", (unsigned long)hash);
  hash = 0;
  for (int bits = 4; bits <= 8; bits++) quantise(bits, bits == 6 ? 16 : 32, bits < 6);
  printf("quantising %016lx\n", (unsigned long)hash);
}
