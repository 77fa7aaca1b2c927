// A mixture of experts, which reads only those that its rows chose.
//
// A tie between two experts goes to the lower number, and a row adds its experts in the order of
// their numbers. So a row's sum is the same in any batch.
#pragma once
#include "linear.h"
#include "rowwise.h"

typedef struct {
  const Linear *gate_ups, *downs;  // one of each for each expert
  const float *scales;             // of each expert's share, or absent
  int num_experts, num_chosen;
  int renormalises;  // the softmax is over the chosen experts alone
  Activation activation;
} Mixture;

typedef struct {
  const Mixture *mixture;
  Rows in, scores, out;
  Rows slim, wide;  // for the rows of one expert
  int *rows;        // which those are
  int expert, adds;
} Mixing;

// Replaces a row's scores with the chosen experts' shares, and -1 for the rest.
static void route_row(const void *task, int row, int thread) {
  const Mixing *m = task;
  const int count = m->mixture->num_experts;
  float *scores = row_of(m->scores, row), top = 0, total = 0;
  char is_chosen[count];
  memset(is_chosen, 0, count);
  for (int n = 0; n < m->mixture->num_chosen; n++) {
    int best = -1;
    for (int e = 0; e < count; e++)
      if (!is_chosen[e] && (best < 0 || scores[e] > scores[best])) best = e;
    is_chosen[best] = 1;
    if (!n) top = scores[best];
  }
  for (int e = 0; e < count; e++)
    if (is_chosen[e] || !m->mixture->renormalises) total += scores[e] = exp_of_negative(splat(scores[e] - top))[0];
  for (int e = 0; e < count; e++) scores[e] = is_chosen[e] ? scores[e] / total : -1;
  if (!m->adds) memset(row_of(m->out, row), 0, m->mixture->downs->outputs * sizeof(float));
}

static void gather_row(const void *task, int item, int thread) {
  const Mixing *m = task;
  memcpy(row_of(m->slim, item), row_of(m->in, m->rows[item]), m->mixture->gate_ups->inputs * sizeof(float));
}

static void activate_row(const void *task, int item, int thread) {
  const Mixing *m = task;
  float *row = row_of(m->wide, item);
  activate(m->mixture->activation, row, row + m->mixture->downs->inputs, row, m->mixture->downs->inputs);
}

static void scatter_row(const void *task, int item, int thread) {
  const Mixing *m = task;
  float share = row_of(m->scores, m->rows[item])[m->expert], *out = row_of(m->out, m->rows[item]);
  if (m->mixture->scales) share *= m->mixture->scales[m->expert];
  for (int i = 0; i < m->mixture->downs->outputs; i += LANES)
    AT(out + i) = multiply_add(AT(row_of(m->slim, item) + i), splat(share), AT(out + i));
}

// out = the experts' sum, or with `adds`, out += that. `scores` are the router's, and are
// overwritten. Returns 0 if memory ran out.
static int mix(Team *team, const Mixture *mixture, Rows in, Rows scores, Rows out, int rows, int adds, Scratch scratch) {
  const int width = mixture->downs->outputs, inner = mixture->downs->inputs;
  Mixing m = {mixture, in, scores, out, allocate_rows(rows, width), allocate_rows(rows, 2 * inner), malloc(rows * sizeof(int)), .adds = adds};
  int can_run = m.slim.values && m.wide.values && m.rows;
  if (can_run) share_out(team, route_row, &m, rows, 8 * mixture->num_chosen * mixture->num_experts);
  for (; can_run && m.expert < mixture->num_experts; m.expert++) {
    int count = 0;
    for (int r = 0; r < rows; r++)
      if (row_of(scores, r)[m.expert] != -1) m.rows[count++] = r;
    if (!count) continue;
    share_out(team, gather_row, &m, count, width / 2);
    multiply(team, mixture->gate_ups + m.expert, m.slim, m.wide, count, 0, scratch);
    share_out(team, activate_row, &m, count, 2 * inner);
    multiply(team, mixture->downs + m.expert, m.wide, m.slim, count, 0, scratch);
    share_out(team, scatter_row, &m, count, width / 2);
  }
  free(m.slim.values), free(m.wide.values), free(m.rows);
  return can_run;
}
