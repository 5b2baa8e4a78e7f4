// Calls one exported model from several threads at once, and counts the allocations of the whole process meanwhile.
// The model takes float32 [rows, 64] and gives float32 [rows, 32].
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "model.h"

enum { CALLERS = 4, CALLS = 200, MOST_ROWS = 300 };

static atomic_int allocations;
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);
static void* counted(void* memory) {
  allocations++;
  return memory;
}
void* malloc(size_t bytes) { return counted(__libc_malloc(bytes)); }
void* calloc(size_t count, size_t bytes) { return counted(__libc_calloc(count, bytes)); }
void* realloc(void* old, size_t bytes) { return counted(__libc_realloc(old, bytes)); }
void* aligned_alloc(size_t step, size_t bytes) { return counted(__libc_memalign(step, bytes)); }

static model_model* model;
static pthread_barrier_t barrier;
static atomic_int wrong;

typedef struct {
  model_sizes sizes;
  float x[MOST_ROWS * 64];
  float alone[MOST_ROWS * 32];
  float y[MOST_ROWS * 32];
  void* workspace;
  size_t bytes;
} caller;

static int run(caller* own, float* y) {
  return model_run(model, &own->sizes, (void*[]){own->x, y}, own->workspace, own->bytes, NULL);
}

static void* call(void* argument) {
  caller* own = argument;
  pthread_barrier_wait(&barrier);
  for (int i = 0; i < CALLS; i++) {
    memset(own->y, 0, sizeof own->y);
    wrong += run(own, own->y) != MODEL_OK || memcmp(own->y, own->alone, sizeof own->y) != 0;
  }
  pthread_barrier_wait(&barrier);
  pthread_barrier_wait(&barrier);
  return NULL;
}

int main(int count, char** arguments) {
  static caller callers[CALLERS];
  pthread_t threads[CALLERS];
  const int at_start = allocations;
  if (count != 2 || model_load(arguments[1], &(model_options){.threads = 3}, &model) != MODEL_OK) return 1;
  const int loading = allocations - at_start;
  pthread_barrier_init(&barrier, NULL, CALLERS + 1);
  for (int i = 0; i < CALLERS; i++) {
    caller* own = &callers[i];
    own->sizes.rows = MOST_ROWS - 77 * i;
    for (int j = 0; j < MOST_ROWS * 64; j++) own->x[j] = (float)((j * 7 + i) % 13) / 13;
    if (model_workspace_bytes(model, &own->sizes, &own->bytes) || model_allocate(model, own->bytes, &own->workspace) ||
        run(own, own->alone) || pthread_create(&threads[i], NULL, call, own)) {
      return 1;
    }
  }
  const int before = allocations;
  pthread_barrier_wait(&barrier);
  pthread_barrier_wait(&barrier);
  const int calling = allocations - before;
  pthread_barrier_wait(&barrier);
  for (int i = 0; i < CALLERS; i++) pthread_join(threads[i], NULL);
  model_free(model);
  printf("%d %d %d\n", loading, calling, wrong);
  return 0;
}
