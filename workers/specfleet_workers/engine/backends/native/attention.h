// Attention over the paged KV cache, for prefill and trees.
//
// A page holds a head's keys as [dim][PAGE] and its values as [PAGE][dim]. Scores are put in
// order of position before they are summed, so a node gets the very sums that its token would
// get in plain decoding.
#pragma once
#include "multiply.h"

enum { PAGE = 16, SPAN = PAGE / LANES, MAX_NODES = 256 };

// One sequence's rows. Its keys are `num_tokens` tokens and then its nodes; the rows are the last.
typedef struct {
  int first_row, num_rows, num_keys, num_tokens;
  int pages, parents;  // where its page table and its tree begin in `Batch.lists`
} Segment;

typedef struct {
  int num_rows, num_segments, num_logit_rows;
  const int *positions, *slots, *logit_rows, *lists;
  const Segment *segments;
} Batch;

typedef struct {
  float *keys, *values;  // one head's
  int dim, window;
  float scale;
} Head;

// sums[q][0..PAGE) += the sum over i < count of factors[q][i] * lines[i * stride ...]
INLINE void weigh_tile(Rows sums, Rows factors, const float *lines, size_t stride, int count,
                       const float *fetch, int rows) {
  floats held[TILE_ROWS][SPAN];
  UNROLLED for (int q = 0; q < rows; q++)
    UNROLLED for (int v = 0; v < SPAN; v++) held[q][v] = AT(row_of(sums, q) + v * LANES);
  for (int i = 0; i < count; i++) {
    __builtin_prefetch(fetch + i * PAGE, 0, 2);
    UNROLLED for (int q = 0; q < rows; q++)
      UNROLLED for (int v = 0; v < SPAN; v++)
        held[q][v] = multiply_add(AT(lines + i * stride + v * LANES), splat(row_of(factors, q)[i]), held[q][v]);
  }
  UNROLLED for (int q = 0; q < rows; q++)
    UNROLLED for (int v = 0; v < SPAN; v++) AT(row_of(sums, q) + v * LANES) = held[q][v];
}

INLINE void weigh(Rows sums, Rows factors, const float *lines, size_t stride, int count,
                  const float *fetch, int rows) {
  UNROLLED for (int fixed = 1; fixed <= TILE_ROWS; fixed++)
    if (rows == fixed) weigh_tile(sums, factors, lines, stride, count, fetch, fixed);
}

// Replaces scores [start, end) with e^(score - largest), and gives their sum. Those around
// them, from `cleared` to the end of the last vector, become 0.
static float softmax_terms(float *scores, int cleared, int start, int end, float scale) {
  int padded = divide_up(end, LANES) * LANES;
  for (int i = cleared; i < start; i++) scores[i] = -INFINITY;
  for (int i = end; i < padded; i++) scores[i] = -INFINITY;
  floats tops = splat(-INFINITY), sums = splat(0);
  for (int i = cleared; i < padded; i += LANES) tops = choose(AT(scores + i) > tops, AT(scores + i), tops);
  float top = -INFINITY;
  for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
  for (int i = cleared; i < padded; i += LANES)
    sums += AT(scores + i) = exp_of_negative((AT(scores + i) - top) * scale);
  return lane_sum(sums);
}

// Attends for a tile of queries on one head. `rows` has each one's row in the segment, rising.
static void attend(const Batch *batch, const Segment *segment, Head head, Rows queries,
                   const int *rows, int count, Rows scores, Rows out) {
  const int *pages = batch->lists + segment->pages, *parents = batch->lists + segment->parents;
  int first_key = segment->num_keys - segment->num_rows, num_tokens = segment->num_tokens;
  size_t page_size = PAGE * head.dim;
  int starts[TILE_ROWS], ends[TILE_ROWS], earliest = segment->num_keys;
  for (int q = 0; q < count; q++) {
    ends[q] = batch->positions[segment->first_row + rows[q]] + 1;
    starts[q] = head.window ? most(0, ends[q] - head.window) : 0;
    earliest = least(earliest, starts[q] / PAGE * PAGE);
  }

  int last_page = (first_key + rows[count - 1]) / PAGE;
  for (int q = 0; q < count; q++)
    memset(row_of(scores, q) + earliest, 0, ((last_page + 1) * PAGE - earliest) * sizeof(float));
  for (int page = earliest / PAGE; page <= last_page; page++)
    weigh(from(scores, 0, page * PAGE), queries, head.keys + pages[page] * page_size, PAGE, head.dim,
          head.keys + pages[least(page + 2, last_page)] * page_size, count);

  int paths[TILE_ROWS][MAX_NODES];  // the keys of each query's ancestors, and of itself
  float totals[TILE_ROWS];
  for (int q = 0; q < count; q++) {
    float *row_scores = row_of(scores, q);
    int depth = ends[q] - num_tokens, node = first_key + rows[q] - num_tokens;
    for (int i = depth - 1; i >= 0; i--, node = parents[node]) paths[q][i] = num_tokens + node;
    for (int i = 0; i < depth; i++) row_scores[num_tokens + i] = row_scores[paths[q][i]];
    totals[q] = softmax_terms(row_scores, earliest, starts[q], ends[q], head.scale);
    memset(row_of(out, q), 0, head.dim * sizeof(float));
  }

  int shared = least(ends[0], num_tokens);  // positions that every query of the tile has
  for (int key = earliest; key < shared; key += PAGE) {
    const float *values = head.values + pages[key / PAGE] * page_size;
    const float *fetch = head.values + pages[least(key / PAGE + 2, last_page)] * page_size;
    for (int d = 0; d < head.dim; d += PAGE)
      weigh(from(out, 0, d), from(scores, 0, key), values + d, head.dim, least(PAGE, shared - key),
            fetch + d * PAGE, count);
  }
  for (int q = 0; q < count; q++) {
    float *result = row_of(out, q);
    for (int position = most(shared, starts[q]); position < ends[q]; position++) {
      int key = position < num_tokens ? position : paths[q][position - num_tokens];
      const float *value = head.values + pages[key / PAGE] * page_size + key % PAGE * head.dim;
      for (int d = 0; d < head.dim; d += LANES)
        AT(result + d) = multiply_add(AT(value + d), splat(row_of(scores, q)[position]), AT(result + d));
    }
    for (int d = 0; d < head.dim; d++) result[d] /= totals[q];
  }
}
