// The input of a pass. See batch.py and cache/recurrence.py.
#pragma once
#include <stdint.h>

// One sequence's rows. Its keys are `num_tokens` tokens and then its nodes; the rows are the last.
typedef struct {
  int first_row, num_rows, num_keys, num_tokens;
  int pages, parents;  // where its page table and its tree begin in `Batch.lists`
} Segment;

// A token or node that the recurrent layers go through. Each pointer is to all layers' numbers.
typedef struct {
  int64_t parent;      // among all strides; -1 is the state
  int64_t row;         // -1 if it is replayed
  const float *state;  // from which its walk starts
  float *inputs;       // those to replay, or where to keep a row's, if anywhere
  float *stop;         // where to write the state after it, if anywhere
} Stride;

typedef struct {
  int num_rows, num_segments, num_logit_rows;
  const int *positions, *slots, *logit_rows, *lists;
  const Segment *segments;
  const int *first_strides;  // of each segment's walk, and then their number
  const Stride *strides;
  const uint8_t *wanted;  // a bit for each token whose logit is needed; without it, all are
} Batch;
