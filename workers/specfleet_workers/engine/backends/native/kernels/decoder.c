// A model's whole forward pass, on one team of threads: a list of steps, which program.py writes.
#include "attention_layer.h"
#include "delta_net.h"
#include "mixture.h"

enum {
  NORM,      // out = rms_norm(in) * `with`, in `repeats` pieces of `width`; `number` is the epsilon
  ACTIVATE,  // out = the Activation of in, times other
  SCALE,     // out = in * `number`
  SOFT_CAP,  // of the logits, at `number`
  ANGLES,    // out = the cosines and sines of `width` frequencies, times `number`
  MULTIPLY,  // out = in times a Linear
  STORE,     // an Attention's keys and values from in; other has the angles
  ATTEND,    // out = that Attention for the queries of in
  RECUR,     // out = a DeltaNet of in
  MIX,       // out = a Mixture of in; other has the router's scores
  NARROW,    // drops the rows that need no logits, once no later step stores anything of theirs
};

// The buffer that has rows only for logits, and that of the tapped states, whose rows never move.
enum { LOGITS, HIDDEN };

typedef struct {
  int buffer, column;
} Place;

typedef struct {
  int kind;
  Place in, other, out;
  int width, repeats;
  int adds;  // NORM, SCALE, MULTIPLY and MIX then add to out
  float number;
  const void *with;
} Step;

typedef struct {
  const Step *steps;
  const int *widths;  // of the buffers
  int num_steps, num_buffers;
  int most_inputs;  // of any matrix
} Program;

typedef struct {
  const Program *program;
  Batch batch;
  Rows *buffers;
  Scratch scratch;
  int *positions;     // room for those of the narrowed batch
  Segment *segments;  // likewise
  int has_failed;
} Pass;

typedef struct {
  const Step *step;
  const Batch *batch;
  Rows in, other, out;
} Operands;

static void run_row(const void *task, int row, int thread) {
  const Operands *o = task;
  const Step *step = o->step;
  const int width = step->width;
  float *in = row_of(o->in, row), *out = row_of(o->out, row);
  if (step->kind == NORM) {
    for (int i = 0; i < step->repeats * width; i += width) rms_norm(in + i, step->with, out + i, width, step->number, step->adds);
  } else if (step->kind == ACTIVATE) {
    activate(*(const Activation *)step->with, in, row_of(o->other, row), out, width);
  } else if (step->kind == SCALE) {
    for (int i = 0; i < width; i += LANES) AT(out + i) = AT(in + i) * step->number + (step->adds ? AT(out + i) : splat(0));
  } else {
    fill_cos_sin(o->batch->positions[row], step->with, width, step->number, out);
  }
}

// A piece of the logits, which lie end to end. Those that were not worked out stay -inf.
static void cap_piece(const void *task, int item, int thread) {
  const Operands *o = task;
  size_t total = (size_t)o->batch->num_rows * o->step->width, first = (size_t)item * GRAIN_SIZE;
  int count = total - first < GRAIN_SIZE ? total - first : GRAIN_SIZE;
  float piece[GRAIN_SIZE] = {0};
  memcpy(piece, o->out.values + first, count * sizeof(float));
  for (float *at = piece; at < piece + count; at += LANES) AT(at) = choose(AT(at) == -INFINITY, AT(at), soft_cap(AT(at), o->step->number));
  memcpy(o->out.values + first, piece, count * sizeof(float));
}

// Moves the rows that need logits to the top. They are the last of their segments.
static void narrow(Pass *pass) {
  Batch *batch = &pass->batch;
  int kept = 0;
  for (int s = 0; s < batch->num_segments; s++) {
    Segment segment = batch->segments[s];
    int first = kept;
    for (; kept < batch->num_logit_rows && batch->logit_rows[kept] < segment.first_row + segment.num_rows; kept++) {
      int row = batch->logit_rows[kept];
      pass->positions[kept] = batch->positions[row];
      for (int b = HIDDEN + 1; row != kept && b < pass->program->num_buffers; b++)
        memcpy(row_of(pass->buffers[b], kept), row_of(pass->buffers[b], row), pass->program->widths[b] * sizeof(float));
    }
    segment.first_row = first;
    segment.num_rows = kept - first;
    pass->segments[s] = segment;
  }
  batch->num_rows = kept;
  batch->positions = pass->positions;
  batch->segments = pass->segments;
}

static Rows rows_at(const Pass *pass, Place place) { return from(pass->buffers[place.buffer], 0, place.column); }

// Returns 0 if memory ran out.
static int run_step(Team *team, Pass *pass, const Step *step) {
  const Batch *batch = &pass->batch;
  const Operands o = {step, batch, rows_at(pass, step->in), rows_at(pass, step->other), rows_at(pass, step->out)};
  const int rows = batch->num_rows;
  switch (step->kind) {
  case ATTEND: return attend_rows(team, step->with, batch, o.in, o.other, o.out);
  case RECUR: return recur(team, step->with, batch, o.in, o.out);
  case MIX: return mix(team, step->with, o.in, o.other, o.out, rows, step->adds, pass->scratch);
  case STORE: store_rows(team, step->with, batch, o.in, o.other); break;
  case NARROW: narrow(pass); break;
  case SOFT_CAP: share_out(team, cap_piece, &o, ((size_t)rows * step->width + GRAIN_SIZE - 1) / GRAIN_SIZE, GRAIN_SIZE); break;
  case MULTIPLY:
    if (step->out.buffer == LOGITS && batch->wanted)
      multiply_wanted(team, ((const Linear *)step->with)->parts, o.in, o.out, rows, pass->scratch, batch->wanted);
    else multiply(team, step->with, o.in, o.out, rows, step->adds, pass->scratch);
    break;
  default: share_out(team, run_row, &o, rows, step->width * (step->kind == ANGLES ? 32 : step->kind == ACTIVATE ? 2 : step->repeats));
  }
  return 1;
}

static void lead_pass(Team *team, const void *task) {
  Pass *pass = (Pass *)task;
  for (int i = 0; i < pass->program->num_steps && pass->batch.num_rows && !pass->has_failed; i++)
    pass->has_failed = !run_step(team, pass, pass->program->steps + i);
}

// Runs one pass. The first buffers are the caller's, with no gaps between their rows: the logits,
// the tapped states, then those that hold the embeddings, which are overwritten. Returns 0 if memory ran out.
int forward(const Program *program, const Batch *batch, float **given, int num_given, int threads) {
  Rows buffers[program->num_buffers];
  Segment segments[batch->num_segments];
  Pass pass = {program, *batch, buffers, allocate_scratch(batch->num_rows, program->most_inputs), malloc(batch->num_rows * sizeof(int)), segments};
  pass.has_failed = !has_room(pass.scratch) || !pass.positions;
  for (int b = 0; b < program->num_buffers; b++) {
    buffers[b] = b < num_given ? (Rows){given[b], program->widths[b]} : allocate_rows(batch->num_rows, program->widths[b]);
    pass.has_failed |= b >= num_given && !buffers[b].values;
  }
  with_team(threads, lead_pass, &pass);
  for (int b = num_given; b < program->num_buffers; b++) free(buffers[b].values);
  free_scratch(pass.scratch), free(pass.positions);
  return !pass.has_failed;
}

// Whether the processor lacks a fused multiply-add, which makes every kernel several times slower.
int emulates_fma(void) {
#ifdef EMULATES_FMA
  return 1;
#else
  return 0;
#endif
}
