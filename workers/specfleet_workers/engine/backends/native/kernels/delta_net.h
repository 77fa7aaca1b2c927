// A gated delta net, over each sequence's tree of strides. models/delta_net.py gives the rule.
//
// Every token takes the same sums, whether it is in a prompt, a tree or a replay. A matrix's
// columns do not depend on each other, so a strip of them goes through a whole walk while it is in
// the first cache, and is copied only where the tree branches.
//
// A layer's state is [value heads][strips][key dim][STRIPE], and then its window, [taps - 1][channels].
#pragma once
#include "batch.h"
#include "linear.h"
#include "rowwise.h"

typedef struct {
  const float *taps;                 // [taps][channels], the oldest first
  const float *rates, *rate_biases;  // of each value head's decay
  int layer;                         // among the recurrent ones
  int num_key_heads, num_value_heads, key_dim, value_dim, num_taps;
} DeltaNet;

// What a stride needs of the tree.
typedef struct {
  int last_child;  // that is needed; -1 if none is
  int strip;       // where its matrix goes, among its thread's
  int is_needed;
} Branch;

typedef struct {
  const DeltaNet *net;
  const Batch *batch;
  Rows in, out;
  int num_keys, num_channels, num_inputs;  // in a row: of queries or keys; with the values; with the gates
  size_t state_start, window_start;        // of this layer, in a state
  Branch *branches;
  // For each stride: its channels after the convolution; then by value head, beta and the decay;
  // then by key head, the product of its query and key.
  Rows prepared;
  Rows strips;  // a row for each thread
} Walking;

// Gives the inputs of the token that came `back` before a stride. Those in the window have no gates.
static const float *inputs_before(const Walking *w, int index, int back) {
  const Stride *stride = w->batch->strides + index;
  for (; back && stride->parent >= 0; back--) stride = w->batch->strides + stride->parent;
  if (back) return stride->state + w->window_start + (w->net->num_taps - 1 - back) * w->num_channels;
  return stride->row < 0 ? stride->inputs + w->net->layer * w->num_inputs : row_of(w->in, stride->row);
}

static void scale_to_length(float *x, int width, float length) {
  float factor = length / sqrtf(dot(x, x, width) + 1e-6f);
  for (int i = 0; i < width; i += LANES) AT(x + i) *= factor;
}

static void prepare_stride(const void *task, int index, int thread) {
  const Walking *w = task;
  const DeltaNet *net = w->net;
  const Stride *stride = w->batch->strides + index;
  if (!w->branches[index].is_needed) return;
  const int is_row = stride->row >= 0, channels = w->num_channels, heads = net->num_value_heads;
  const float *window[net->num_taps], *inputs = inputs_before(w, index, 0);
  for (int tap = 0; tap < net->num_taps; tap++) window[tap] = inputs_before(w, index, net->num_taps - 1 - tap);
  if (is_row && stride->inputs) memcpy(stride->inputs + net->layer * w->num_inputs, inputs, w->num_inputs * sizeof(float));
  for (int tap = 1; stride->stop && tap < net->num_taps; tap++)
    memcpy(stride->stop + w->window_start + (tap - 1) * channels, window[tap], channels * sizeof(float));

  float *out = row_of(w->prepared, index);
  for (int i = is_row ? 0 : w->num_keys; i < channels; i += LANES) {  // a replay needs no query
    floats sum = splat(0);
    for (int tap = 0; tap < net->num_taps; tap++) sum = multiply_add(AT(window[tap] + i), AT(net->taps + tap * channels + i), sum);
    AT(out + i) = times_sigmoid(sum, sum);
  }
  for (int head = 0; head < heads; head++) {
    out[channels + head] = times_sigmoid(splat(1), splat(inputs[channels + head]))[0];
    float rate = net->rates[head] * softplus(inputs[channels + heads + head] + net->rate_biases[head]);
    out[channels + heads + head] = exp_of_negative(splat(-rate))[0];
  }
  for (int head = 0; head < net->num_key_heads; head++) {
    float *query = out + head * net->key_dim, *key = query + w->num_keys;
    scale_to_length(key, net->key_dim, 1);
    if (!is_row) continue;
    scale_to_length(query, net->key_dim, 1 / sqrtf(net->key_dim));
    out[w->num_inputs + head] = dot(query, key, net->key_dim);
  }
}

// sums = the sum over the strip's lines i of factors[i] * line i, in four parts to hide the latency.
INLINE void weigh_strip(const float *strip, const float *factors, int lines, floats sums[STRIPE_VECTORS], Fetch *fetch) {
  floats parts[4][STRIPE_VECTORS] = {0};
  for (int i = 0; i < lines; i += 4) {
    fetch_lines(fetch, 1);
    UNROLLED for (int p = 0; p < 4; p++)
      UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++)
        parts[p][v] = multiply_add(AT(strip + (i + p) * STRIPE + v * LANES), splat(factors[i + p]), parts[p][v]);
  }
  UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++) sums[v] = (parts[0][v] + parts[1][v]) + (parts[2][v] + parts[3][v]);
}

static void walk_strip(const void *task, int item, int thread) {
  const Walking *w = task;
  const DeltaNet *net = w->net;
  const int num_strips = net->num_value_heads * net->value_dim / STRIPE, lines = net->key_dim, size = lines * STRIPE;
  const int *bounds = w->batch->first_strides + item / num_strips, column = item % num_strips * STRIPE;
  const int head = column / net->value_dim, key_head = head / (net->num_value_heads / net->num_key_heads);
  const size_t start = w->state_start + (size_t)column * lines;
  const float *first = w->batch->strides[bounds[0]].state + start;
  float *strips = row_of(w->strips, thread);
  Fetch next = {(const char *)(first + size), CACHE_LINE};
  for (int index = bounds[0]; index < bounds[1]; index++) {
    const Stride stride = w->batch->strides[index];
    const Branch branch = w->branches[index];
    if (!branch.is_needed) continue;
    if (next.at >= (const char *)(first + 2 * size)) next.step = 0;
    const float *before = stride.parent < 0 ? first : strips + w->branches[stride.parent].strip * size;
    const float *row = row_of(w->prepared, index), *query = row + key_head * lines, *key = query + w->num_keys;
    const float beta = row[w->num_channels + head], decay = row[w->num_channels + net->num_value_heads + head];
    floats corrections[STRIPE_VECTORS], recalled[STRIPE_VECTORS];
    weigh_strip(before, key, lines, recalled, &next);
    UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++)
      corrections[v] = beta * (AT(row + 2 * w->num_keys + column + v * LANES) - decay * recalled[v]);
    if (stride.row >= 0) {
      weigh_strip(before, query, lines, recalled, &next);
      UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++)
        AT(row_of(w->out, stride.row) + column + v * LANES) = decay * recalled[v] + row[w->num_inputs + key_head] * corrections[v];
    }
    if (branch.last_child < 0 && !stride.stop) continue;
    float *after = strips + branch.strip * size;
    _Pragma("GCC unroll 4") for (int i = 0; i < lines; i++) {
      floats factor = splat(key[i]);
      UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++)
        AT(after + i * STRIPE + v * LANES) = multiply_add(factor, corrections[v], decay * AT(before + i * STRIPE + v * LANES));
    }
    if (stride.stop) memcpy(stride.stop + start, after, size * sizeof(float));
  }
}

// Fills in the branches, and gives the most strips that a walk needs. A last child takes its parent's.
static int plan_branches(const Batch *batch, Branch *branches) {
  int most_strips = 1, num_strides = batch->first_strides[batch->num_segments];
  for (int i = 0; i < num_strides; i++) branches[i].last_child = -1;
  for (int i = num_strides - 1; i >= 0; i--) {
    const Stride *stride = batch->strides + i;
    branches[i].is_needed = stride->row >= 0 || stride->stop || branches[i].last_child >= 0;
    if (branches[i].is_needed && stride->parent >= 0) branches[stride->parent].last_child = most(i, branches[stride->parent].last_child);
  }
  for (int i = 0, count = 0; i < num_strides; i++) {
    int parent = batch->strides[i].parent;
    if (parent < 0) count = 1, branches[i].strip = 0;
    else if (branches[parent].last_child == i || branches[i].last_child < 0) branches[i].strip = branches[parent].strip;
    else branches[i].strip = count++;
    most_strips = most(most_strips, count);
  }
  return most_strips;
}

// Takes rows of inputs, and gives each its value heads' outputs. Returns 0 if memory ran out.
static int recur(Team *team, const DeltaNet *net, const Batch *batch, Rows in, Rows out) {
  const int num_strides = batch->first_strides[batch->num_segments], num_values = net->num_value_heads * net->value_dim;
  Walking w = {net, batch, in, out, .num_keys = net->num_key_heads * net->key_dim};
  w.num_channels = 2 * w.num_keys + num_values;
  w.num_inputs = w.num_channels + 2 * net->num_value_heads;
  const size_t matrices = (size_t)num_values * net->key_dim;
  w.state_start = net->layer * (matrices + (net->num_taps - 1) * w.num_channels);
  w.window_start = w.state_start + matrices;
  if (!(w.branches = malloc(num_strides * sizeof(Branch)))) return 0;
  w.strips = allocate_rows(team->size, plan_branches(batch, w.branches) * net->key_dim * STRIPE);
  w.prepared = allocate_rows(num_strides, w.num_inputs + net->num_key_heads);
  int can_run = w.strips.values && w.prepared.values;
  if (can_run) {
    share_out(team, prepare_stride, &w, num_strides, 8 * w.num_channels);
    share_out(team, walk_strip, &w, batch->num_segments * num_values / STRIPE, net->key_dim * STRIPE);
  }
  free(w.branches), free(w.strips.values), free(w.prepared.values);
  return can_run;
}
