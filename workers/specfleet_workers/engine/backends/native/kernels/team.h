// Threads that take work from each other, so that one that has lost its core delays nobody.
//
// The leader runs the pass, and offers each step as a range of items. A thread works through its
// own range from the front. One that has none takes the back half of the largest. A step is over
// when its items are done, whether or not every thread has seen it.
#pragma once
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

// Steps follow each other within microseconds. A longer wait means that a thread has lost its
// core, and sleeping offers it this one. A helper makes way even sooner, while it holds no item.
#define SPIN_S 50e-6
#define HELPER_SPIN_S 2e-6

// Less work than this is not worth the trip between two cores.
enum { GRAIN_SIZE = 4096 };

typedef struct {
  _Alignas(CACHE_LINE) _Atomic uint64_t bounds;  // the next item, and the end above it
} Range;

typedef void Work(const void *task, int item, int thread);

typedef struct {
  int size;
  Range *ranges;  // only its own thread fills one
  Work *work;     // these two are read only by a thread that holds an item
  const void *task;
  atomic_int grain;
  _Alignas(CACHE_LINE) atomic_int num_undone;
  _Alignas(CACHE_LINE) atomic_int step;  // -1 ends the pass
  atomic_int num_asleep;
  pthread_mutex_t lock;
  pthread_cond_t changed;
} Team;

INLINE uint64_t bounds_of(uint32_t next, uint32_t end) { return (uint64_t)end << 32 | next; }
INLINE int length_of(uint64_t bounds) { return (bounds >> 32) - (uint32_t)bounds; }

static void wait_while(Team *team, atomic_int *watched, int value) {
  for (double start = omp_get_wtime(), waited; (waited = omp_get_wtime() - start) < SPIN_S;) {
    if (*watched != value) return;
    if (watched == &team->step && waited > HELPER_SPIN_S) sched_yield();
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
  pthread_mutex_lock(&team->lock);
  team->num_asleep++;
  while (*watched == value) pthread_cond_wait(&team->changed, &team->lock);
  team->num_asleep--;
  pthread_mutex_unlock(&team->lock);
}

static void wake(Team *team) {
  if (!team->num_asleep) return;
  pthread_mutex_lock(&team->lock);
  pthread_mutex_unlock(&team->lock);
  pthread_cond_broadcast(&team->changed);
}

// Fills a thread's empty range from another's. Returns 0 if no items are left.
static int steal(Team *team, int thread) {
  for (;;) {
    uint64_t largest = 0;
    Range *victim = NULL;
    for (Range *range = team->ranges; range < team->ranges + team->size; range++) {
      uint64_t bounds = range->bounds;
      if (length_of(bounds) > length_of(largest)) largest = bounds, victim = range;
    }
    if (!victim) return 0;
    uint32_t end = largest >> 32, middle = end - divide_up(length_of(largest), 2);
    if (atomic_compare_exchange_strong(&victim->bounds, &largest, bounds_of(largest, middle))) {
      team->ranges[thread].bounds = bounds_of(middle, end);
      return 1;
    }
  }
}

static void take_items(Team *team, int thread) {
  _Atomic uint64_t *mine = &team->ranges[thread].bounds;
  int num_done = 0;
  do {
    for (uint64_t bounds; length_of(bounds = *mine);) {
      int first = (uint32_t)bounds, count = least(team->grain, divide_up(length_of(bounds), 2));
      if (!atomic_compare_exchange_strong(mine, &bounds, bounds + count)) continue;
      for (int item = first; item < first + count; item++) team->work(team->task, item, thread);
      num_done += count;
    }
  } while (steal(team, thread));
  if (num_done && (team->num_undone -= num_done) == 0 && thread) wake(team);
}

// Calls `work` for each item, and returns when all are done. For the leader only.
// `size` is an item's work, as the floats that a simple loop would get through in that time.
static void share_out(Team *team, Work *work, const void *task, int num_items, size_t size) {
  int grain = 1 + GRAIN_SIZE / size;
  if (team->size == 1 || num_items <= grain) {
    for (int item = 0; item < num_items; item++) work(task, item, 0);
    return;
  }
  team->work = work;
  team->task = task;
  team->grain = grain;
  team->num_undone = num_items;
  team->ranges[0].bounds = bounds_of(0, num_items);
  team->step++;
  wake(team);
  take_items(team, 0);
  for (int num_undone; (num_undone = team->num_undone);) wait_while(team, &team->num_undone, num_undone);
}

// Runs `lead` on this thread, with helpers. They are OpenMP's, and so the same as torch's.
static void with_team(int size, void lead(Team *, const void *), const void *task) {
  Range ranges[size];
  for (int thread = 0; thread < size; thread++) atomic_init(&ranges[thread].bounds, 0);
  Team team = {size, ranges, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
#pragma omp parallel num_threads(size)
  if (omp_get_thread_num() == 0) {
    lead(&team, task);
    team.step = -1;
    wake(&team);
  } else {
    for (int step; (step = team.step) >= 0; wait_while(&team, &team.step, step))
      take_items(&team, omp_get_thread_num());
  }
}
