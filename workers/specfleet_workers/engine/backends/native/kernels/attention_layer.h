// An attention layer's work between its matrices: norms, RoPE, storing KV, and attending.
#pragma once
#include "attention.h"
#include "linear.h"

// A row holds each head's query, with its gate behind it if it has one; then the keys and values.
typedef struct {
  char *keys, *values;                                      // [kv heads][slots * dim]
  const float *query_norm, *key_norm, *value_norm, *sinks;  // any may be absent
  size_t num_slots;
  int kv_type, num_heads, num_kv_heads, dim, window;
  int num_angles;  // RoPE turns so many pairs, at the start of a head
  int is_gated;
  int key_column, value_column;  // unless an earlier layer has stored them
  float scale, softcap, eps;
} Attention;

typedef struct {
  const Attention *layer;
  const Batch *batch;
  Rows in, cos_sin, out;
  Rows scores;               // a bundle's for each thread
  const int *first_bundles;  // of each segment, and then their number
  int bundle_size;
} Attending;

// Fewer queries than this are not worth another thread's trip through the KV.
enum { SMALLEST_BUNDLE = 4 };

static Head head_of(const Attention *layer, int kv_head) {
  size_t offset = kv_head * layer->num_slots * layer->dim * item_bytes(layer->kv_type);
  return (Head){layer->keys + offset, layer->values + offset, layer->kv_type, layer->dim, layer->window, layer->scale,
                layer->softcap};
}

INLINE float *query_of(const Attention *layer, float *row, int head) { return row + head * (layer->dim << layer->is_gated); }

static void rotate(const Attention *layer, float *restrict x, const float *norm, const float *cos_sin) {
  if (norm) rms_norm(x, norm, x, layer->dim, layer->eps, 0);
  for (int i = 0, half = layer->num_angles; i < half; i++) {
    float a = x[i], b = x[half + i];
    x[i] = a * cos_sin[i] - b * cos_sin[half + i];
    x[half + i] = b * cos_sin[i] + a * cos_sin[half + i];
  }
}

static void store_head(const void *task, int kv_head, int thread) {
  const Attending *a = task;
  const Attention *layer = a->layer;
  float value[layer->dim];  // a copy, since it may be the very numbers of the key
  for (int r = 0; r < a->batch->num_rows; r++) {
    float *head = row_of(a->in, r) + kv_head * layer->dim;
    memcpy(value, head + layer->value_column, sizeof value);
    if (layer->value_norm) rms_norm(value, layer->value_norm, value, layer->dim, layer->eps, 0);
    rotate(layer, head + layer->key_column, layer->key_norm, row_of(a->cos_sin, r));
    store_kv(head_of(layer, kv_head), a->batch->slots[r], head + layer->key_column, value);
  }
}

static void store_rows(Team *team, const Attention *layer, const Batch *batch, Rows in, Rows cos_sin) {
  share_out(team, store_head, &(Attending){layer, batch, in, cos_sin}, layer->num_kv_heads, 16 * batch->num_rows * layer->dim);
}

// Attends for one bundle. Heads that share their keys go in one, so the keys are read once.
static void attend_bundle(const void *task, int item, int thread) {
  const Attending *a = task;
  const Attention *layer = a->layer;
  const int *first = a->first_bundles, num_bundles = first[a->batch->num_segments];
  int kv_head = item / num_bundles, bundle = item % num_bundles;
  while (first[1] <= bundle) first++;
  const Segment *segment = a->batch->segments + (first - a->first_bundles);
  int dim = layer->dim, group = layer->num_heads / layer->num_kv_heads;
  int start = (bundle - *first) * a->bundle_size, count = least(a->bundle_size, segment->num_rows * group - start);
  int rows[BUNDLE], heads[BUNDLE];
  float queries[BUNDLE * dim], results[BUNDLE * dim], sinks[BUNDLE];
  for (int q = 0; q < count; q++) {
    rows[q] = (start + q) / group;
    heads[q] = kv_head * group + (start + q) % group;
    int row = segment->first_row + rows[q];
    memcpy(queries + q * dim, query_of(layer, row_of(a->in, row), heads[q]), dim * sizeof(float));
    rotate(layer, queries + q * dim, layer->query_norm, row_of(a->cos_sin, row));
    sinks[q] = layer->sinks ? layer->sinks[heads[q]] : -INFINITY;
  }
  attend(a->batch, segment, head_of(layer, kv_head), (Rows){queries, dim}, rows, sinks, count,
         from(a->scores, thread * BUNDLE, 0), (Rows){results, dim});
  for (int q = 0; q < count; q++) {
    int row = segment->first_row + rows[q];
    const float *result = results + q * dim, *gate = query_of(layer, row_of(a->in, row), heads[q]) + dim;
    float *out = row_of(a->out, row) + heads[q] * dim;
    for (int d = 0; d < dim; d += LANES) AT(out + d) = layer->is_gated ? times_sigmoid(AT(result + d), AT(gate + d)) : AT(result + d);
  }
}

// Returns 0 if memory ran out.
static int attend_rows(Team *team, const Attention *layer, const Batch *batch, Rows in, Rows cos_sin, Rows out) {
  int size = least(BUNDLE, most(SMALLEST_BUNDLE, divide_up(batch->num_rows * layer->num_heads, team->size)));
  int first_bundles[batch->num_segments + 1], longest = 0;
  first_bundles[0] = 0;
  for (int s = 0; s < batch->num_segments; s++) {
    int num_queries = batch->segments[s].num_rows * layer->num_heads / layer->num_kv_heads;
    first_bundles[s + 1] = first_bundles[s] + divide_up(num_queries, size);
    longest = most(longest, batch->segments[s].num_keys);
  }
  Attending task = {layer, batch, in, cos_sin, out, allocate_rows(team->size * BUNDLE, longest), first_bundles, size};
  if (!task.scores.values) return 0;
  share_out(team, attend_bundle, &task, layer->num_kv_heads * first_bundles[batch->num_segments], SIZE_MAX);
  free(task.scores.values);
  return 1;
}
