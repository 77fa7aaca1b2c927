// A linear layer: matrices whose outputs lie side by side, each in its own format.
#pragma once
#include <stdlib.h>

#include "dense.h"
#include "integer.h"
#include "team.h"

// The rows of a band stay in the processor's caches while every panel passes over them.
enum { BAND_ROWS = 96 };
// How far ahead of its use a panel of codes is fetched, in bytes.
enum { FETCH_AHEAD = 4096 };

typedef struct {
  const Matrix *parts;
  int num_parts, inputs, outputs;
} Linear;

// Room for a band's inputs, as one part wants them.
typedef struct {
  Rounded *rounded;
  Rows shuffled;
} Scratch;

// Allocates rows of an odd number of cache lines, so that they do not evict each other.
static Rows allocate_rows(size_t rows, int width) {
  size_t stride = (divide_up(width, STRIPE) | 1) * STRIPE;
  return (Rows){aligned_alloc(CACHE_LINE, rows * stride * sizeof(float)), stride};
}

static Scratch allocate_scratch(int rows, int inputs) {
  rows = least(rows, BAND_ROWS);
  return (Scratch){malloc(num_rounded(inputs, rows) * sizeof(Rounded)), allocate_rows(rows, inputs)};
}

static int has_room(Scratch scratch) { return scratch.rounded && scratch.shuffled.values; }
static void free_scratch(Scratch scratch) { free(scratch.rounded), free(scratch.shuffled.values); }

typedef struct {
  const Matrix *m;
  Rows x, y;
  int rows, adds;
  Scratch scratch;
  const int *panels;  // those to work out, and then one more to fetch; without it, all
} Product;

static void prepare_row(const void *task, int row, int thread) {
  const Product *p = task;
  const float *x = row_of(p->x, row);
  if (p->m->order) {
    for (int i = 0; i < p->m->inputs; i++) row_of(p->scratch.shuffled, row)[i] = x[p->m->order[i]];
    x = row_of(p->scratch.shuffled, row);
  }
  if (has_codes(p->m->format)) round_row(p->m, x, row, p->rows, p->scratch.rounded);
}

static void multiply_panel(const void *task, int item, int thread) {
  const Product *p = task;
  const Matrix *m = p->m;
  int index = p->panels ? p->panels[item] : item, width = panel_width(m->format);
  const char *panel = panel_of(m, index);
  _Alignas(CACHE_LINE) float sums[BAND_ROWS * DENSE_PANEL];
  for (int r = 0; r < p->rows; r++) __builtin_prefetch(row_of(p->y, r) + index * width, 1);
  memset(sums, 0, p->rows * width * sizeof(float));
  if (has_codes(m->format)) {
    const char *next = p->panels ? panel_of(m, p->panels[item + 1]) : panel + m->start + FETCH_AHEAD;
    multiply_codes(m, panel, next, p->scratch.rounded, p->rows, sums);
  } else {
    multiply_floats(m, panel, m->order ? p->scratch.shuffled : p->x, p->rows, sums);
  }
  int first = index * width, count = least(width, m->outputs - first);
  for (int r = 0; r < p->rows; r++) {
    float *restrict out = row_of(p->y, r) + first;
    for (int i = 0; i < count; i++) {
      float sum = m->bias ? sums[r * width + i] + m->bias[first + i] : sums[r * width + i];
      out[i] = p->adds ? out[i] + sum : sum;
    }
  }
}

// Works out `num_panels` of a matrix for all rows, in bands of about equal height.
static void multiply_bands(Team *team, Product whole, int num_panels) {
  enum { UNIT = 24 };  // whole tiles of any kind
  int height = UNIT * divide_up(whole.rows, UNIT * most(1, divide_up(whole.rows, BAND_ROWS)));
  for (int top = 0; top < whole.rows; top += height) {
    Product band = whole;
    band.x = from(whole.x, top, 0);
    band.y = from(whole.y, top, 0);
    band.rows = least(height, whole.rows - top);
    if (whole.m->order || has_codes(whole.m->format)) share_out(team, prepare_row, &band, band.rows, 2 * whole.m->inputs);
    share_out(team, multiply_panel, &band, num_panels, (band.rows + 4) * whole.m->panel_bytes / 32 + 1);
  }
}

INLINE int num_panels_of(const Matrix *m) { return divide_up(m->outputs, panel_width(m->format)); }

// y = x W' + bias, or with `adds`, y += that.
static void multiply(Team *team, const Linear *linear, Rows x, Rows y, int rows, int adds, Scratch scratch) {
  for (const Matrix *m = linear->parts; m < linear->parts + linear->num_parts; y.values += m++->outputs)
    multiply_bands(team, (Product){m, x, y, rows, adds, scratch}, num_panels_of(m));
}

// y = x W' + bias for a layer of one part, but only in the panels that hold an output whose bit is
// set in `wanted`. The rest of y is -inf.
static void multiply_wanted(Team *team, const Matrix *m, Rows x, Rows y, int rows, Scratch scratch, const uint8_t *wanted) {
  int panels[num_panels_of(m) + 1], count = 0, bytes = panel_width(m->format) / 8;
  for (int i = 0; i < divide_up(m->outputs, 8); i++)
    if (wanted[i]) panels[count++] = i / bytes, i |= bytes - 1;
  panels[count] = 0;
  for (int r = 0; r < rows; r++)
    for (int i = 0, outputs = m->outputs; i < outputs; i++) row_of(y, r)[i] = -INFINITY;
  multiply_bands(team, (Product){m, x, y, rows, 0, scratch, panels}, count);
}

// Stores [count][inputs] floats of the matrix's format, or codes of a byte each.
void pack_weights(const Matrix *m, int first, int count, const void *weights) {
  if (has_codes(m->format)) pack_codes(m, first, count, weights);
  else pack_floats(m, first, count, weights);
}

// Gives back the weights of `count` outputs, or returns 0 if one does not exist.
int read_weights(const Linear *linear, const int64_t *outputs, int count, float *weights) {
  for (int i = 0; i < count; i++, weights += linear->inputs) {
    if (outputs[i] < 0 || outputs[i] >= linear->outputs) return 0;
    const Matrix *m = linear->parts;
    int output = outputs[i];
    while (output >= m->outputs) output -= m++->outputs;
    float stored[m->inputs];
    if (has_codes(m->format)) read_codes(m, output, stored);
    else read_floats(m, output, stored);
    for (int j = 0; j < m->inputs; j++) weights[m->order ? m->order[j] : j] = stored[j];
  }
  return 1;
}

typedef struct {
  const Linear *linear;
  float *x, *y;
  int rows;
  Scratch scratch;
  const uint8_t *wanted;
} Call;

static void lead_call(Team *team, const void *task) {
  const Call *c = task;
  const Rows x = {c->x, c->linear->inputs}, y = {c->y, c->linear->outputs};
  if (c->wanted) multiply_wanted(team, c->linear->parts, x, y, c->rows, c->scratch, c->wanted);
  else multiply(team, c->linear, x, y, c->rows, 0, c->scratch);
}

// y = x W' + bias, or with `wanted`, as in `multiply_wanted`. Returns 0 if memory ran out.
int run_linear(const Linear *linear, float *x, float *y, int rows, int threads, const uint8_t *wanted) {
  Call call = {linear, x, y, rows, allocate_scratch(most(1, rows), linear->inputs), wanted};
  int can_run = has_room(call.scratch);
  if (can_run) with_team(threads, lead_call, &call);
  free_scratch(call.scratch);
  return can_run;
}
