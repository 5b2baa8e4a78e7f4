// The host's memory, and the threads that run a processor's kernels.
#ifndef PELLUCID_POOL_H
#define PELLUCID_POOL_H

#include <fenv.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "pellucid_tables.h"

enum { PEL_HUGE_PAGE = 2 << 20, PEL_SPIN_NANOSECONDS = 500000, PEL_SPIN_ALONE_NANOSECONDS = 30000 };

#ifdef __x86_64__
#include <cpuid.h>

// Older compilers' __builtin_cpu_supports does not know this feature.
static inline int pel_has_f16c(void) {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C) != 0;
}
#endif

static size_t pel_round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

// Packed operands are sized for the L2 cache, and only a huge page spreads them evenly over its sets.
static void* pel_host_allocate(size_t bytes) {
  if (bytes > SIZE_MAX / 2) return NULL;
  const size_t step = bytes > PEL_HUGE_PAGE / 8 ? PEL_HUGE_PAGE : 1024;
  const size_t whole = pel_round_up(bytes + !bytes, step);
  void* memory = aligned_alloc(step, whole);
  if (memory && step == PEL_HUGE_PAGE) madvise(memory, whole, MADV_HUGEPAGE);
  return memory;
}

typedef struct {
  pel_entry* entry;
  void* const* buffers;
  const int64_t* scalars;
  int64_t blocks;
} pel_job;

// One thread's share of a job: the blocks from `end - remaining` up to `end`. Whoever lowers `remaining` keeps the job
// from ending, and only then reads it. So the caller never waits for a thread that is asleep, or lost to a fork.
typedef struct {
  _Alignas(128) _Atomic int64_t remaining;
  int64_t end;
  pel_job job;
  _Atomic uint32_t asleep;
  char* local;
  struct pel_pool* pool;
  pthread_t thread;
} pel_lane;

typedef struct pel_pool {
  _Alignas(128) _Atomic int64_t unfinished;
  _Alignas(128) atomic_int taken;
  atomic_int stopping;
  int threads;  // The caller's included, whose lane is the first.
  pid_t process;
  pel_lane* lanes;
} pel_pool;

// One step of waiting that began when `*start` was 0. Gives the nanoseconds since.
static int64_t pel_spin(int64_t* start, unsigned* steps) {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
  if (++*steps % 64 != 0) return 0;
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
  if (*start == 0) *start = now;
  if (now - *start > PEL_SPIN_ALONE_NANOSECONDS) sched_yield();
  return now - *start;
}

// Spans shrink towards the end of a share, so that threads finish together. Gives how many blocks it ran.
static int64_t pel_drain(pel_lane* lane, char* local) {
  int64_t done = 0;
  for (int64_t remaining = atomic_load_explicit(&lane->remaining, memory_order_relaxed); remaining > 0;) {
    const int64_t take = (remaining + 1) / 2;
    if (!atomic_compare_exchange_weak(&lane->remaining, &remaining, remaining - take)) continue;
    const int64_t first = lane->end - remaining;
    lane->job.entry(lane->job.buffers, lane->job.scalars, first, first + take, local);
    done += take;
    remaining -= take;
  }
  return done;
}

static void pel_help_others(pel_pool* pool, pel_lane* own, int64_t done) {
  const int64_t count = own->job.blocks < pool->threads ? own->job.blocks : pool->threads;
  for (int64_t i = 1; i < count; i++) done += pel_drain(&pool->lanes[(own - pool->lanes + i) % count], own->local);
  atomic_fetch_sub(&pool->unfinished, done);
}

static void pel_wake(pel_lane* lane) {
  if (lane->asleep && atomic_exchange(&lane->asleep, 0))
    syscall(SYS_futex, &lane->asleep, FUTEX_WAKE_PRIVATE, 1, 0, 0, 0);
}

static void* pel_serve(void* argument) {
  pel_lane* lane = argument;
  pel_pool* pool = lane->pool;
  fesetenv(FE_DFL_ENV);
  int64_t start = 0;
  for (unsigned steps = 0; !pool->stopping;) {
    const int64_t done = pel_drain(lane, lane->local);
    if (done != 0) {
      pel_help_others(pool, lane, done);
      start = 0;
    } else if (pel_spin(&start, &steps) > PEL_SPIN_NANOSECONDS) {
      lane->asleep = 1;
      if (lane->remaining <= 0 && !pool->stopping) syscall(SYS_futex, &lane->asleep, FUTEX_WAIT_PRIVATE, 1, 0, 0, 0);
      lane->asleep = 0;
      start = 0;
    }
  }
  return NULL;
}

// For the thread that has set `taken`.
static void pel_pool_run(pel_pool* pool, pel_job job) {
  const int64_t count = job.blocks < pool->threads ? job.blocks : pool->threads;
  atomic_store_explicit(&pool->unfinished, job.blocks, memory_order_relaxed);
  for (int64_t i = 0, end = 0; i < count; i++) {
    const int64_t share = job.blocks / count + (i < job.blocks % count);
    pool->lanes[i].job = job;
    pool->lanes[i].end = end += share;
    atomic_store_explicit(&pool->lanes[i].remaining, share, memory_order_release);
  }
  // Against a worker that is about to sleep: either it sees its share, or we see that it sleeps.
  atomic_thread_fence(memory_order_seq_cst);
  for (int64_t i = 1; i < count; i++) pel_wake(&pool->lanes[i]);
  pel_help_others(pool, pool->lanes, pel_drain(pool->lanes, pool->lanes->local));
  int64_t start = 0;
  for (unsigned steps = 0; pool->unfinished != 0;) pel_spin(&start, &steps);
}

static void pel_pool_close(pel_pool* pool) {
  pool->stopping = 1;
  for (int i = 0; i < pool->threads; i++) {
    pel_wake(&pool->lanes[i]);
    if (i > 0 && pool->process == getpid()) pthread_join(pool->lanes[i].thread, NULL);
    free(pool->lanes[i].local);
  }
  free(pool->lanes);
}

// `pool` is zeroed, and must be closed also if this fails.
static int pel_pool_open(pel_pool* pool, int threads, size_t local_bytes) {
  cpu_set_t allowed;
  if (threads == 0) threads = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  pool->process = getpid();
  pool->lanes = pel_host_allocate(threads * sizeof(pel_lane));
  if (!pool->lanes) return PEL_NO_MEMORY;
  memset(pool->lanes, 0, threads * sizeof(pel_lane));
  for (; pool->threads < threads; pool->threads++) {
    pel_lane* lane = &pool->lanes[pool->threads];
    lane->pool = pool;
    lane->local = pel_host_allocate(local_bytes);
    if (!lane->local || (pool->threads > 0 && pthread_create(&lane->thread, NULL, pel_serve, lane) != 0)) {
      free(lane->local);
      return PEL_NO_MEMORY;
    }
  }
  return PEL_OK;
}

#endif
