// Runs passes of a random model that has every kind of step and matrix, and prints the logits' bits.
// It needs no Python, so it can run under an emulator.
#include <stdio.h>

#include "decoder.c"

enum { WIDTH = 80, INNER = 1104, DIM = 48, HEADS = 4, KV_HEADS = 2, LAYERS = 5, VOCAB = 75, SLOTS = 128, PROMPT = 101 };
enum { ANGLE_COUNT = 20, EXPERTS = 3, EXPERT_INNER = 48, KEY_HEADS = 2, VALUE_HEADS = 4, KEY_DIM = 32, TAPS = 4 };
enum { CHANNELS = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * DIM, STATE = VALUE_HEADS * KEY_DIM * DIM + (TAPS - 1) * CHANNELS };
enum { X = LOGITS + 1, SLIM, WIDE, COS_SIN, SCORES, BUFFERS };

static uint32_t draw(void) {
  static uint64_t state = 1;
  return (state = state * 6364136223846793005u + 1442695040888963407u) >> 33;
}

static float *draw_floats(int count, float middle, float spread) {
  float *values = malloc(count * sizeof(float));
  for (int i = 0; i < count; i++) values[i] = middle + spread * (draw() % 2001 / 1000.0f - 1);
  return values;
}

static void *draw_typed(int count, int type, float spread) {
  float *values = draw_floats(count, 0, spread);
  uint16_t *narrow = malloc(count * 2);
  for (int i = 0; i < count; i++) narrow[i] = type == FLOAT16 ? float16_of(values[i]) : bits_of(values[i]) >> 16;
  return type == FLOAT32 ? (void *)values : narrow;
}

static uint8_t *draw_bytes(int count, int mask) {
  uint8_t *bytes = malloc(count);
  for (int i = 0; i < count; i++) bytes[i] = draw() & mask;
  return bytes;
}

// Each call makes the next of all kinds of matrix.
static const Linear *next_linear(int inputs, int outputs) {
  static int turn;
  int format = turn % (TABLE4 + 1), is_second = turn++ / (TABLE4 + 1) % 2, width = panel_width(format);
  Matrix *m = calloc(1, sizeof *m);
  *m = (Matrix){.format = format, .inputs = inputs, .outputs = outputs, .bias = draw_floats(outputs, 0, 0.1f)};
  m->group = is_second || format == CODES6 || format == FLOAT8 ? 16 : 32;
  m->zero = has_codes(format) && !is_signed(format) ? 1 << (code_bits(format) - 1) : 0;
  memcpy(m->table, draw_bytes(16, 255), 16);
  int blocks = divide_up(inputs, BLOCK), groups = blocks * BLOCK / m->group;
  Column *columns[] = {&m->scales, &m->fine_scales, &m->offsets, &m->fine_offsets, &m->zeros};
  int num_columns = format < FLOAT8 ? 0 : format == FLOAT8 ? 1 : is_second ? 2 : 5, sizes[5];
  for (int i = 0; i < 5; i++) {
    int is_coarse = i == 0 || i == 2, type = format == FLOAT8 ? FLOAT32 : turn % 3;
    *columns[i] = (Column){i < num_columns ? m->start : -1, type, is_coarse ? 3 : 0};
    sizes[i] = is_coarse ? item_bytes(type) : 1;
    if (i < num_columns) m->start += groups * width * sizes[i];
  }
  m->panel_bytes = m->start + (has_codes(format) ? blocks * block_bytes(format) : inputs * width * item_bytes(format));
  m->panels = calloc(num_panels_of(m), m->panel_bytes);
  for (int i = 0, count = outputs * groups; i < num_columns; i++) {
    void *numbers = sizes[i] > 1 ? draw_typed(count, columns[i]->type, 1e-3f) : draw_bytes(count, 7);
    pack_column(m, 0, outputs, columns[i], numbers, groups, sizes[i]);
  }
  int mask = format == FLOAT8 ? 0xfe : (1 << code_bits(most(format, CODES4))) - 1, count = outputs * inputs;
  pack_weights(m, 0, outputs, format < FLOAT8 ? draw_typed(count, format, 0.2f) : draw_bytes(count, mask));
  Linear *linear = malloc(sizeof *linear);
  *linear = (Linear){m, 1, inputs, outputs};
  return linear;
}

static Step steps[20 * LAYERS];
static Attention attentions[LAYERS];
static Program program = {steps, (const int[]){VOCAB, WIDTH, HEADS * DIM, 2 * INNER, 2 * ANGLE_COUNT, EXPERTS}, 0, BUFFERS, INNER};

static Step *add(int kind, int in, int out, int width, const void *with) {
  steps[program.num_steps] = (Step){kind, {in}, {COS_SIN}, {out}, width, 1, .number = 1e-5f, .with = with};
  return steps + program.num_steps++;
}

static void add_attention(int layer) {
  const float *norm = draw_floats(DIM, 1, 0.5f);
  const int is_gated = layer == 1, keys = HEADS * DIM << is_gated;
  attentions[layer] = (Attention){
      calloc(KV_HEADS * SLOTS * DIM, sizeof(float)), calloc(KV_HEADS * SLOTS * DIM, sizeof(float)),
      norm, norm, layer == 0 ? norm : NULL, layer == 1 ? draw_floats(HEADS, 0, 3) : NULL,
      SLOTS, FLOAT32, HEADS, KV_HEADS, DIM, layer % 2 * 37, ANGLE_COUNT, is_gated, keys, keys + KV_HEADS * DIM,
      0.14f, layer == 3 ? 2 : 0, 1e-5f};
  add(MULTIPLY, SLIM, WIDE, 0, next_linear(WIDTH, keys + 2 * KV_HEADS * DIM));
  add(STORE, WIDE, WIDE, 0, attentions + layer);
  add(ATTEND, WIDE, SLIM, 0, attentions + layer);
}

static void add_delta_net(void) {
  static DeltaNet net = {.layer = 0, KEY_HEADS, VALUE_HEADS, KEY_DIM, DIM, TAPS};
  net.taps = draw_floats(TAPS * CHANNELS, 0, 1);
  net.rates = draw_floats(VALUE_HEADS, 0.3f, 0.3f);
  net.rate_biases = draw_floats(VALUE_HEADS, 0, 2);
  add(MULTIPLY, SLIM, WIDE, 0, next_linear(WIDTH, CHANNELS + 2 * VALUE_HEADS));
  add(RECUR, WIDE, SLIM, 0, &net);
  add(NORM, SLIM, SLIM, DIM, draw_floats(DIM, 1, 0.5f))->repeats = VALUE_HEADS;
}

static void add_mixture(void) {
  static Linear gate_ups[EXPERTS], downs[EXPERTS];
  static Mixture mixture = {gate_ups, downs, NULL, EXPERTS, 2, 0, {CLAMPED_SILU, 1.702f, 1}};
  for (int e = 0; e < EXPERTS; e++) {
    gate_ups[e] = *next_linear(WIDTH, 2 * EXPERT_INNER);
    downs[e] = *next_linear(EXPERT_INNER, WIDTH);
  }
  add(MULTIPLY, SLIM, SCORES, 0, next_linear(WIDTH, EXPERTS));
  Step *step = add(MIX, SLIM, X, 0, &mixture);
  step->other.buffer = SCORES;
  step->adds = 1;
}

static void run(int first, int rows, int num_tokens, const int *parents) {
  static float states[2][STATE];  // before the prompt, and after it
  int positions[SLOTS], slots[SLOTS], logit_rows[SLOTS], lists[SLOTS] = {0, 1, 2, 3, 4, 5, 6, 7};
  Stride strides[SLOTS];
  for (int r = 0; r < rows; r++) {
    int node = first + r - num_tokens, parent = node < 0 ? r - 1 : r - node + parents[node];
    positions[r] = node < 0 ? first + r : positions[parent] + 1;
    if (node >= 0) lists[8 + node] = parents[node];
    slots[r] = first + r;
    logit_rows[r] = r;
    strides[r] = (Stride){parent, r, states[first > 0], NULL, first + r == PROMPT - 1 ? states[1] : NULL};
  }
  Segment segment = {0, rows, first + rows, num_tokens, 0, 8};
  Batch batch = {rows, 1, rows, positions, slots, logit_rows, lists, &segment, (const int[]){0, rows}, strides};
  float *logits = malloc(rows * VOCAB * sizeof(float));
  if (!forward(&program, &batch, (float *[]){logits, draw_floats(rows * WIDTH, 0, 1)}, 2, 2)) exit(1);
  for (int i = 0; i < rows * VOCAB; i++) printf("%08x\n", bits_of(logits[i]));
}

int main(void) {
  static const Activation activations[LAYERS] = {{SILU}, {GELU}, {SIGMOID_OF_FIRST}, {SILU}, {GELU}};
  add(ANGLES, X, COS_SIN, ANGLE_COUNT, draw_floats(ANGLE_COUNT, 500, 500))->number = 1.1f;
  for (int layer = 0; layer < LAYERS; layer++) {
    add(NORM, X, SLIM, WIDTH, draw_floats(WIDTH, 1, 0.5f));
    if (layer == 2) add_delta_net();
    else add_attention(layer);
    add(MULTIPLY, SLIM, X, 0, next_linear(HEADS * DIM, WIDTH))->adds = 1;
    add(NORM, X, SLIM, WIDTH, draw_floats(WIDTH, 1, 0.5f));
    add(MULTIPLY, SLIM, WIDE, 0, next_linear(WIDTH, 2 * INNER));
    add(ACTIVATE, WIDE, WIDE, INNER, activations + layer)->other = (Place){WIDE, INNER};
    add(MULTIPLY, WIDE, X, 0, next_linear(INNER, WIDTH))->adds = 1;
    add(SCALE, X, X, WIDTH, NULL)->number = 0.7f;
  }
  add(NORM, X, SLIM, WIDTH, draw_floats(WIDTH, 1, 0.5f));
  add_mixture();
  add(NARROW, X, X, 0, NULL);
  add(NORM, X, SLIM, WIDTH, draw_floats(WIDTH, 1, 0.5f));
  add(MULTIPLY, SLIM, LOGITS, 0, next_linear(WIDTH, VOCAB));
  add(SOFT_CAP, LOGITS, LOGITS, VOCAB, NULL)->number = 30;
  for (int pass = 0; pass < 2; pass++) {
    for (int layer = 0; layer < LAYERS; layer++) attentions[layer].kv_type = pass ? FLOAT16 : FLOAT32;
    run(0, PROMPT, PROMPT, NULL);
    for (int rows = 1; rows <= 9; rows++) run(PROMPT, rows, PROMPT + 1, (const int[]){-1, -1, 0, 1, 1, 4, 2, 5});
  }
}
