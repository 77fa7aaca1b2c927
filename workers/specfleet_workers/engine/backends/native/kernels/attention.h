// Attention over the paged KV cache, for prefill and trees.
//
// A page holds a head's keys as [dim][PAGE] and its values as [PAGE][dim], in float32 or float16.
// Scores are put in order of position before they are summed, so a node gets the very sums that
// its token would get in plain decoding.
#pragma once
#include "batch.h"
#include "dense.h"
#include "rowwise.h"

// A bundle of queries shares one trip through a head's KV, a run of pages at a time.
enum { PAGE = STRIPE, MAX_NODES = 256, BUNDLE = 3 * TILE_ROWS, RUN_PAGES = 4 };

typedef struct {
  char *keys, *values;  // one head's
  int type, dim, window;
  float scale, softcap;
} Head;

// Lines of PAGE numbers, `stride` bytes apart, on a few pages.
typedef struct {
  const char *starts[RUN_PAGES];
  Fetch ahead[RUN_PAGES];
  int count, a_page, stride;
} Lines;

// sums[q][0..PAGE) = the sum over the lines i of factors[q][i] * line i; with `adds`, +=.
INLINE void weigh_tile(Rows sums, Rows factors, Lines *lines, int offset, int adds, int type, int rows) {
  floats held[TILE_ROWS][STRIPE_VECTORS];
  UNROLLED for (int q = 0; q < rows; q++)
    UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++) held[q][v] = adds ? AT(row_of(sums, q) + v * LANES) : splat(0);
  const float *factor = factors.values;
  const size_t stride = lines->stride;
  for (int page = 0, left = lines->count; left > 0; left -= lines->a_page, page++) {
    const char *line = lines->starts[page] + offset * item_bytes(type);
    Fetch fetch = lines->ahead[page];
    for (const float *end = factor + least(left, lines->a_page); factor < end; factor++, line += stride) {
      fetch_lines(&fetch, 1);
      floats loaded[STRIPE_VECTORS];
      UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++) loaded[v] = load_floats(line + v * LANES * item_bytes(type), type);
      UNROLLED for (int q = 0; q < rows; q++)
        UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++)
          held[q][v] = multiply_add(loaded[v], splat(factor[q * factors.stride]), held[q][v]);
    }
    lines->ahead[page] = fetch;
  }
  UNROLLED for (int q = 0; q < rows; q++)
    UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++) AT(row_of(sums, q) + v * LANES) = held[q][v];
}

// The same for any number of rows, in tiles of about equal height.
NOINLINE void weigh(Rows sums, Rows factors, Lines *lines, int offset, int adds, int type, int rows) {
  for (int tiles = divide_up(rows, TILE_ROWS), top = 0, height; tiles; tiles--, top += height) {
    height = tiles == 1 ? rows - top : (rows - top) / tiles;
    UNROLLED for (int fixed = 1; fixed <= TILE_ROWS; fixed++) {
      if (height != fixed) continue;
      if (type == FLOAT32) weigh_tile(from(sums, top, 0), from(factors, top, 0), lines, offset, adds, FLOAT32, fixed);
      else weigh_tile(from(sums, top, 0), from(factors, top, 0), lines, offset, adds, FLOAT16, fixed);
    }
  }
}

// Replaces scores [start, end) with e^(score - largest), and gives their sum with the sink's.
// Those around them, from `cleared` to the end of the last page, become 0.
static float softmax_terms(float *scores, int cleared, int start, int end, Head head, float sink) {
  int padded = divide_up(end, PAGE) * PAGE;
  float scale = head.softcap ? 1 : head.scale;
  if (head.softcap)
    for (float *at = scores + cleared; at < scores + padded; at += LANES) AT(at) = soft_cap(AT(at) * head.scale, head.softcap);
  for (int i = cleared; i < start; i++) scores[i] = -INFINITY;
  for (int i = end; i < padded; i++) scores[i] = -INFINITY;
  floats tops[STRIPE_VECTORS], sums[STRIPE_VECTORS];
  UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++) tops[v] = splat(-INFINITY), sums[v] = splat(0);
  for (float *at = scores + cleared; at < scores + padded;)
    UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++, at += LANES) tops[v] = choose(AT(at) > tops[v], AT(at), tops[v]);
  float top = sink /= scale;
  for (int i = 0; i < STRIPE; i++) top = tops[i / LANES][i % LANES] > top ? tops[i / LANES][i % LANES] : top;
  for (float *at = scores + cleared; at < scores + padded;)
    UNROLLED for (int v = 0; v < STRIPE_VECTORS; v++, at += LANES) sums[v] += AT(at) = exp_of_negative((AT(at) - top) * scale);
  return stripe_sum(sums) + exp_of_negative(splat((sink - top) * scale))[0];
}

// Attends for a bundle of queries on one head. `rows` has each one's row in the segment, rising.
// A sink is the score of a key that has no value, or -inf.
static void attend(const Batch *batch, const Segment *segment, Head head, Rows queries,
                   const int *rows, const float *sinks, int count, Rows scores, Rows out) {
  const int *pages = batch->lists + segment->pages, *parents = batch->lists + segment->parents;
  int first_key = segment->num_keys - segment->num_rows, num_tokens = segment->num_tokens;
  int size = item_bytes(head.type), fetch_step = divide_up(PAGE * size, divide_up(count, TILE_ROWS));
  size_t page_bytes = PAGE * head.dim * size;
  int starts[BUNDLE], ends[BUNDLE], earliest = segment->num_keys;
  for (int q = 0; q < count; q++) {
    ends[q] = batch->positions[segment->first_row + rows[q]] + 1;
    starts[q] = head.window ? most(0, ends[q] - head.window) : 0;
    earliest = least(earliest, starts[q] / PAGE * PAGE);
  }

  int first_page = earliest / PAGE, last_page = (first_key + rows[count - 1]) / PAGE;
  Lines lines = {.count = head.dim, .a_page = head.dim, .stride = PAGE * size};
  for (int page = first_page; page <= last_page; page++) {
    int next = page + RUN_PAGES;  // after the last keys come the first values
    const char *pool = next <= last_page ? head.keys : head.values;
    if (next > last_page) next = least(first_page + next - last_page - 1, last_page);
    lines.starts[0] = head.keys + pages[page] * page_bytes;
    lines.ahead[0] = (Fetch){pool + pages[next] * page_bytes, fetch_step};
    weigh(from(scores, 0, page * PAGE), queries, &lines, 0, 0, head.type, count);
  }

  int paths[BUNDLE][MAX_NODES];  // the keys of each query's ancestors, and of itself
  float totals[BUNDLE];
  for (int q = 0; q < count; q++) {
    float *row_scores = row_of(scores, q);
    int depth = ends[q] - num_tokens, node = first_key + rows[q] - num_tokens;
    for (int i = depth - 1; i >= 0; i--, node = parents[node]) paths[q][i] = num_tokens + node;
    for (int i = 0; i < depth; i++) row_scores[num_tokens + i] = row_scores[paths[q][i]];
    totals[q] = softmax_terms(row_scores, earliest, starts[q], ends[q], head, sinks[q]);
    memset(row_of(out, q), 0, head.dim * sizeof(float));
  }

  int shared = least(ends[0], num_tokens);  // positions that every query of the bundle has
  lines.a_page = PAGE;
  lines.stride = head.dim * size;
  for (int key = earliest; key < shared; key += RUN_PAGES * PAGE) {
    lines.count = least(RUN_PAGES * PAGE, shared - key);
    for (int i = 0; i * PAGE < lines.count; i++) {
      lines.starts[i] = head.values + pages[key / PAGE + i] * page_bytes;
      lines.ahead[i] = (Fetch){head.values + pages[least(key / PAGE + i + RUN_PAGES, last_page)] * page_bytes, fetch_step};
    }
    for (int d = 0; d < head.dim; d += PAGE) weigh(from(out, 0, d), from(scores, 0, key), &lines, d, 1, head.type, count);
  }
  for (int q = 0; q < count; q++) {
    float *result = row_of(out, q);
    for (int position = most(shared, starts[q]); position < ends[q]; position++) {
      int key = position < num_tokens ? position : paths[q][position - num_tokens];
      const char *value = head.values + pages[key / PAGE] * page_bytes + key % PAGE * lines.stride;
      floats score = splat(row_of(scores, q)[position]);
      for (int d = 0; d < head.dim; d += LANES) {
        floats loaded = head.type == FLOAT32 ? load_floats(value + d * 4, FLOAT32) : load_floats(value + d * 2, FLOAT16);
        AT(result + d) = multiply_add(loaded, score, AT(result + d));
      }
    }
    for (int d = 0; d < head.dim; d += LANES) AT(result + d) /= totals[q];
  }
}

// Writes one token's key and value into a slot of a head.
static void store_kv(Head head, size_t slot, const float *key, const float *value) {
  size_t first = (slot - slot % PAGE) * head.dim + slot % PAGE;
  if (head.type == FLOAT32) {
    for (int d = 0; d < head.dim; d++) ((float *)head.keys)[first + d * PAGE] = key[d];
    memcpy((float *)head.values + slot * head.dim, value, head.dim * sizeof(float));
    return;
  }
  uint16_t narrow[head.dim], *values = (uint16_t *)head.values + slot * head.dim;
  for (int d = 0; d < head.dim; d++) narrow[d] = float16_of(key[d]);
  for (int d = 0; d < head.dim; d++) values[d] = float16_of(value[d]);
  for (int d = 0; d < head.dim; d++) ((uint16_t *)head.keys)[first + d * PAGE] = narrow[d];
}
