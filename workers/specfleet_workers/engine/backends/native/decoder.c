// A Llama-shaped model's whole forward pass, on one team of threads.
#include <omp.h>
#include <stdlib.h>

#include "attention.h"

typedef struct {
  const Matrix *qkv, *output, *gate_up, *down;
  const float *attention_norm, *mlp_norm, *query_norm, *key_norm;  // the last two may be absent
  float *keys, *values;                                            // [kv heads][slots * dim]
  int window;
} Layer;

typedef struct {
  const Layer *layers;
  const Matrix *head;
  const float *norm, *frequencies;
  size_t num_slots;
  int num_layers, num_heads, num_kv_heads, dim;
  float eps, rope_scale;
} Model;

static void rms_norm(const float *x, const float *weight, float *out, int width, float eps) {
  floats squares = splat(0);
  for (int i = 0; i < width; i += LANES) squares = multiply_add(AT(x + i), AT(x + i), squares);
  float factor = 1 / sqrtf(lane_sum(squares) / width + eps);
  for (int i = 0; i < width; i += LANES) AT(out + i) = AT(x + i) * factor * AT(weight + i);
}

static void norm_rows(const Model *model, Rows x, const float *weight, Rows out, int rows) {
#pragma omp for schedule(static)
  for (int r = 0; r < rows; r++)
    rms_norm(row_of(x, r), weight, row_of(out, r), model->head->inputs, model->eps);
}

// Gives each row the cosines of its RoPE angles, then their sines.
static void fill_cos_sin(const Model *model, const Batch *batch, Rows cos_sin) {
#pragma omp for schedule(static) nowait
  for (int r = 0; r < batch->num_rows; r++)
    for (int i = 0, half = model->dim / 2; i < half; i++) {
      float angle = batch->positions[r] * model->frequencies[i];
      row_of(cos_sin, r)[i] = cosf(angle) * model->rope_scale;
      row_of(cos_sin, r)[half + i] = sinf(angle) * model->rope_scale;
    }
}

static void rotate(float *x, const float *norm, const float *cos_sin, int dim, float eps) {
  if (norm) rms_norm(x, norm, x, dim, eps);
  for (int i = 0, half = dim / 2; i < half; i++) {
    float a = x[i], b = x[half + i];
    x[i] = a * cos_sin[i] - b * cos_sin[half + i];
    x[half + i] = b * cos_sin[i] + a * cos_sin[half + i];
  }
}

static Head head_of(const Model *model, const Layer *layer, int kv_head) {
  size_t offset = kv_head * model->num_slots * model->dim;
  return (Head){layer->keys + offset, layer->values + offset, model->dim, layer->window,
                1 / sqrtf(model->dim)};
}

static void rotate_and_store(const Model *model, const Layer *layer, const Batch *batch, Rows qkv,
                             Rows cos_sin) {
  int dim = model->dim, group = model->num_heads / model->num_kv_heads;
#pragma omp for schedule(static) collapse(2)
  for (int h = 0; h < model->num_kv_heads; h++)
    for (int r = 0; r < batch->num_rows; r++) {
      float *row = row_of(qkv, r), *key = row + (model->num_heads + h) * dim;
      for (int q = h * group; q < (h + 1) * group; q++)
        rotate(row + q * dim, layer->query_norm, row_of(cos_sin, r), dim, model->eps);
      rotate(key, layer->key_norm, row_of(cos_sin, r), dim, model->eps);
      Head head = head_of(model, layer, h);
      size_t slot = batch->slots[r], place = slot % PAGE;
      for (int d = 0; d < dim; d++) head.keys[(slot - place) * dim + d * PAGE + place] = key[d];
      memcpy(head.values + slot * dim, key + model->num_kv_heads * dim, dim * sizeof(float));
    }
}

// Attends for every row. Heads that share their keys go in one tile, so the keys are read once.
static void attend_rows(const Model *model, const Layer *layer, const Batch *batch, Rows qkv,
                        Rows scores, Rows out) {
  int dim = model->dim, group = model->num_heads / model->num_kv_heads;
  float queries[TILE_ROWS * dim], results[TILE_ROWS * dim];
  for (int s = 0; s < batch->num_segments; s++) {
    const Segment *segment = batch->segments + s;
    int total = segment->num_rows * group, num_tiles = divide_up(total, TILE_ROWS);
#pragma omp for schedule(dynamic) collapse(2) nowait
    for (int h = 0; h < model->num_kv_heads; h++)
      for (int tile = 0; tile < num_tiles; tile++) {
        int first = (int64_t)total * tile / num_tiles, rows[TILE_ROWS], columns[TILE_ROWS];
        int count = (int64_t)total * (tile + 1) / num_tiles - first;
        for (int q = 0; q < count; q++) {
          rows[q] = (first + q) / group, columns[q] = (h * group + (first + q) % group) * dim;
          memcpy(queries + q * dim, row_of(qkv, segment->first_row + rows[q]) + columns[q], dim * sizeof(float));
        }
        attend(batch, segment, head_of(model, layer, h), (Rows){queries, dim}, rows, count, scores,
               (Rows){results, dim});
        for (int q = 0; q < count; q++)
          memcpy(row_of(out, segment->first_row + rows[q]) + columns[q], results + q * dim, dim * sizeof(float));
      }
  }
#pragma omp barrier
}

// In place: a row's first half becomes silu(first half) * second half.
static void gate(Rows x, int rows, int width) {
#pragma omp for schedule(static)
  for (int i = 0; i < width; i += PAGE)
    for (int r = 0; r < rows; r++)
      for (float *at = row_of(x, r) + i; at < row_of(x, r) + i + PAGE; at += LANES) {
        floats value = AT(at), small = exp_of_negative(choose(value < 0, value, -value));
        AT(at) = choose(value < 0, value * small, value) / (1 + small) * AT(at + width);
      }
}

// Allocates rows of an odd number of cache lines, so that they do not evict each other.
static Rows allocate(size_t rows, int width) {
  size_t stride = (divide_up(width, PAGE) | 1) * PAGE;
  return (Rows){aligned_alloc(CACHE_LINE, rows * stride * sizeof(float)), stride};
}

// Runs one pass. `embedded` is [rows, width], and is overwritten. Returns 0 if memory ran out.
int forward(const Model *model, const Batch *batch, float *embedded, float *logits, int threads) {
  const Layer *shapes = model->layers;
  int rows = batch->num_rows, width = model->head->inputs, longest = 0;
  for (int s = 0; s < batch->num_segments; s++) longest = most(longest, batch->segments[s].num_keys);
  Rows x = {embedded, width};
  Rows cos_sin = allocate(rows, model->dim);
  Rows slim = allocate(rows, most(width, shapes->output->inputs));
  Rows wide = allocate(rows, most(shapes->qkv->outputs, shapes->gate_up->outputs));
  Rows scores = allocate(threads * TILE_ROWS, longest);
  int has_memory = cos_sin.values && slim.values && wide.values && scores.values;
  if (has_memory)
#pragma omp parallel num_threads(threads)
  {
    Rows thread_scores = from(scores, omp_get_thread_num() * TILE_ROWS, 0);
    fill_cos_sin(model, batch, cos_sin);
    for (const Layer *layer = model->layers; layer < model->layers + model->num_layers; layer++) {
      norm_rows(model, x, layer->attention_norm, slim, rows);
      multiply(layer->qkv, slim, wide, rows, 0);
      rotate_and_store(model, layer, batch, wide, cos_sin);
      attend_rows(model, layer, batch, wide, thread_scores, slim);
      multiply(layer->output, slim, x, rows, 1);
      norm_rows(model, x, layer->mlp_norm, slim, rows);
      multiply(layer->gate_up, slim, wide, rows, 0);
      gate(wide, rows, layer->down->inputs);
      multiply(layer->down, wide, x, rows, 1);
    }
#pragma omp for schedule(static)
    for (int r = 0; r < batch->num_logit_rows; r++)
      rms_norm(row_of(x, batch->logit_rows[r]), model->norm, row_of(slim, r), width, model->eps);
    multiply(model->head, slim, (Rows){logits, model->head->outputs}, batch->num_logit_rows, 0);
  }
  free(cos_sin.values), free(slim.values), free(wide.values), free(scores.values);
  return has_memory;
}
