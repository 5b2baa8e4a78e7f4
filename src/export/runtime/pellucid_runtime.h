// Loads and runs an exported function. Everything is static, so that one program may hold several.
#ifndef PELLUCID_RUNTIME_H
#define PELLUCID_RUNTIME_H

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "pellucid_cuda.h"
#include "pellucid_pool.h"

enum { PEL_ALIGNMENT = 256, PEL_LOCAL_ALIGNMENT = 1024, PEL_GPU_ALIGNMENT = 16 };

typedef struct {
  pel_pool pool;
  pel_gpu gpu;
  const pel_variant* variant;
  size_t local_bytes;
  char* weight_memory;
  char** weights;
} pel_model;

static int pel_on_gpu(const pel_model* model) { return model->gpu.context != NULL; }

static int pel_allocate(const pel_model* model, size_t bytes, void** memory) {
  *memory = NULL;
  if (!pel_on_gpu(model)) return (*memory = pel_host_allocate(bytes)) ? PEL_OK : PEL_NO_MEMORY;
  const pel_gpu* gpu = &model->gpu;
  const int status = pel_gpu_enter(gpu);
  return status != PEL_OK ? status : pel_gpu_leave(gpu, pel_cuda_status(gpu->cuMemAlloc(memory, bytes + !bytes)));
}

static void pel_release(const pel_model* model, void* memory) {
  if (!pel_on_gpu(model)) {
    free(memory);
  } else if (memory && pel_gpu_enter(&model->gpu) == PEL_OK) {
    pel_gpu_leave(&model->gpu, model->gpu.cuMemFree(memory));
  }
}

static int pel_copy_bytes(const pel_model* model, void* to, const void* from, size_t bytes) {
  if (bytes == 0) return PEL_OK;
  if (!pel_on_gpu(model)) return memmove(to, from, bytes), PEL_OK;
  const pel_gpu* gpu = &model->gpu;
  const int status = pel_gpu_enter(gpu);
  if (status != PEL_OK) return status;
  const int result = gpu->cuMemcpyAsync(to, from, bytes, PEL_THREADS_STREAM);
  return pel_gpu_leave(gpu, pel_cuda_status(result != 0 ? result : gpu->cuStreamSynchronize(PEL_THREADS_STREAM)));
}

static int pel_read(int file, uint64_t position, void* to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pread(file, (char*)to + done, bytes - done, (off_t)(position + done));
    if (count == 0) return PEL_DAMAGED_WEIGHTS;
    if (count < 0 && errno != EINTR) return PEL_UNREADABLE_WEIGHTS;
    if (count > 0) done += count;
  }
  return PEL_OK;
}

static int pel_check_file(int file, const pel_file_header* expected) {
  pel_file_header header;
  struct stat facts;
  if (fstat(file, &facts) != 0) return PEL_UNREADABLE_WEIGHTS;
  const int status = pel_read(file, 0, &header, sizeof header);
  if (status == PEL_UNREADABLE_WEIGHTS) return status;
  if (status != PEL_OK || memcmp(&header, expected, sizeof header) != 0) return PEL_FOREIGN_WEIGHTS;
  return (uint64_t)facts.st_size == header.bytes ? PEL_OK : PEL_DAMAGED_WEIGHTS;
}

// The file pads each weight with zeros to PEL_ALIGNMENT, and its checksum covers that.
static int pel_read_weight(int file, const pel_weight* weight, void* to) {
  const size_t bytes = pel_round_up(weight->bytes, PEL_ALIGNMENT);
  const int status = pel_read(file, weight->position, to, bytes);
  if (status != PEL_OK) return status;
  uint64_t sum = 0;
  for (size_t i = 0; i < bytes; i += sizeof sum) {
    uint64_t word;
    memcpy(&word, (const char*)to + i, sizeof word);
    sum = ((sum << 29 | sum >> 35) ^ word) * UINT64_C(0x9e3779b97f4a7c15);
  }
  return sum == weight->checksum ? PEL_OK : PEL_DAMAGED_WEIGHTS;
}

static int pel_read_weights(pel_model* model, int file) {
  const pel_variant* variant = model->variant;
  size_t total = 0;
  size_t largest = 0;
  for (int i = 0; i < variant->weight_count; i++) {
    const size_t bytes = pel_round_up(variant->weights[i].bytes, PEL_ALIGNMENT);
    total += bytes;
    largest = bytes > largest ? bytes : largest;
  }
  model->weights = calloc(variant->weight_count + 1, sizeof(char*));
  void* staging = pel_on_gpu(model) ? malloc(largest + 1) : NULL;
  int status = pel_allocate(model, total, (void**)&model->weight_memory);
  if (!model->weights || (pel_on_gpu(model) && !staging)) status = PEL_NO_MEMORY;
  total = 0;
  for (int i = 0; status == PEL_OK && i < variant->weight_count; i++) {
    const pel_weight* weight = &variant->weights[i];
    model->weights[i] = model->weight_memory + total;
    total += pel_round_up(weight->bytes, PEL_ALIGNMENT);
    status = pel_read_weight(file, weight, staging ? staging : model->weights[i]);
    if (status == PEL_OK && staging) status = pel_copy_bytes(model, model->weights[i], staging, weight->bytes);
  }
  free(staging);
  return status;
}

static int pel_open_variant(pel_model* model, const pel_variant* variant, int threads, int gpu) {
  model->variant = variant;
  if (!variant->runs_here) {
    const int status = pel_gpu_open(&model->gpu, gpu, variant);
    if (status != PEL_OK) pel_gpu_close(&model->gpu);
    return status;
  }
  if (!variant->runs_here()) return PEL_NO_TARGET;
  for (int i = 0; i < variant->kernel_count; i++) {
    const size_t bytes = pel_round_up(variant->kernels[i].local_bytes, PEL_LOCAL_ALIGNMENT);
    model->local_bytes = bytes > model->local_bytes ? bytes : model->local_bytes;
  }
  return pel_pool_open(&model->pool, threads, model->local_bytes);
}

static void pel_close(pel_model* model) {
  pel_release(model, model->weight_memory);
  free(model->weights);
  pel_gpu_close(&model->gpu);
  pel_pool_close(&model->pool);
}

// `model` is zeroed, and must be closed also if this fails. The variants are best first, and end with a null.
static int pel_open(pel_model* model, const pel_variant* const* variants, const pel_file_header* header,
                    const char* path, const char* target, int threads, int gpu) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return PEL_UNREADABLE_WEIGHTS;
  int status = pel_check_file(file, header);
  if (status == PEL_OK) status = PEL_NO_TARGET;
  for (; status == PEL_NO_TARGET && *variants; variants++) {
    if (!target || strcmp(target, (*variants)->target) == 0) status = pel_open_variant(model, *variants, threads, gpu);
  }
  if (status == PEL_OK) status = pel_read_weights(model, file);
  close(file);
  return status;
}

// The memory of one call. A workspace holds a block's local memory, the error word, and the regions.
typedef struct {
  const pel_model* model;
  const pel_value* values;
  void* const* tensors;
  char* workspace;
  size_t offsets[PEL_MOST_REGIONS];
} pel_call;

// Fills in the offsets, and gives the bytes that a workspace at any address needs, or 0 if they are too many.
static size_t pel_lay_out(pel_call* call) {
  const pel_variant* variant = call->model->variant;
  size_t end = call->model->local_bytes + PEL_ALIGNMENT;
  for (int i = 0; i < variant->region_count; i++) {
    const int64_t bytes = call->values[variant->regions[i]].i;
    if (bytes > INT64_C(1) << 48) return 0;
    call->offsets[i] = end;
    end += pel_round_up(bytes > 0 ? bytes : 1, PEL_ALIGNMENT);
  }
  return end + PEL_LOCAL_ALIGNMENT;
}

static void* pel_address(const pel_call* call, pel_buffer buffer) {
  if (buffer.kind == PEL_CALLERS) return call->tensors[buffer.index];
  if (buffer.kind == PEL_WEIGHT) return call->model->weights[buffer.index];
  return call->workspace + (buffer.kind == PEL_REGION ? call->offsets[buffer.index] : call->model->local_bytes);
}

static const pel_kernel* pel_arguments(const pel_call* call, const pel_launch* launch, void** buffers,
                                       int64_t* scalars) {
  const pel_kernel* kernel = &call->model->variant->kernels[launch->kernel];
  for (int i = 0; i < kernel->buffer_count; i++) buffers[i] = pel_address(call, launch->buffers[i]);
  for (int i = 0; i < kernel->scalar_count; i++) scalars[i] = call->values[kernel->scalars[i]].i;
  return kernel;
}

// A call that finds the pool busy with another runs on its own thread alone.
static int pel_run_on_host(const pel_call* call, pel_pool* pool) {
  const pel_variant* variant = call->model->variant;
  int32_t* error_word = pel_address(call, (pel_buffer){PEL_ERROR_WORD, 0});
  *error_word = 0;
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  const int pooled = !atomic_exchange(&pool->taken, 1);
  for (int i = 0; i < variant->launch_count && *error_word == 0; i++) {
    void* buffers[PEL_MOST_BUFFERS];
    int64_t scalars[PEL_MOST_SCALARS];
    const pel_kernel* kernel = pel_arguments(call, &variant->launches[i], buffers, scalars);
    const int64_t blocks = call->values[kernel->blocks].i;
    if (pooled && blocks > 1 && pool->threads > 1) {
      pel_pool_run(pool, (pel_job){kernel->entry, buffers, scalars, blocks});
    } else if (blocks > 0) {
      kernel->entry(buffers, scalars, 0, blocks, pooled ? pool->lanes->local : call->workspace);
    }
  }
  if (pooled) pool->taken = 0;
  fesetenv(&callers);
  if (*error_word != 0) return PEL_BAD_INDEX;
  for (int i = 0; i < variant->copy_count; i++) {
    const pel_copy* copy = &variant->copies[i];
    pel_copy_bytes(call->model, pel_address(call, copy->to), pel_address(call, copy->from),
                   call->values[copy->bytes].i);
  }
  return PEL_OK;
}

static int pel_queue_on_gpu(const pel_call* call, void* stream, int32_t* error_word) {
  const pel_variant* variant = call->model->variant;
  const pel_gpu* gpu = &call->model->gpu;
  void* word = pel_address(call, (pel_buffer){PEL_ERROR_WORD, 0});
  int status = variant->checks_indices ? pel_cuda_status(gpu->cuMemsetD8Async(word, 0, 4, stream)) : PEL_OK;
  for (int i = 0; i < variant->launch_count && status == PEL_OK; i++) {
    void* buffers[PEL_MOST_BUFFERS];
    int64_t scalars[PEL_MOST_SCALARS];
    const pel_kernel* kernel = pel_arguments(call, &variant->launches[i], buffers, scalars);
    void* function = gpu->kernels[variant->launches[i].kernel].function;
    if (call->values[kernel->blocks].i > 0)
      status = pel_gpu_launch(gpu, kernel, function, call->values, buffers, scalars, stream);
  }
  for (int i = 0; i < variant->copy_count && status == PEL_OK; i++) {
    const pel_copy* copy = &variant->copies[i];
    const int64_t bytes = call->values[copy->bytes].i;
    if (bytes > 0)
      status = pel_cuda_status(
          gpu->cuMemcpyAsync(pel_address(call, copy->to), pel_address(call, copy->from), bytes, stream));
  }
  if (status != PEL_OK || !variant->checks_indices) return status;
  return pel_cuda_status(gpu->cuMemcpyAsync(error_word, word, sizeof *error_word, stream));
}

static int pel_run(pel_model* model, const pel_value* values, const pel_tensor* described, int count,
                   void* const* tensors, void* workspace, size_t workspace_bytes, void* stream) {
  pel_call call = {model, values, tensors, (char*)pel_round_up((uintptr_t)workspace, PEL_LOCAL_ALIGNMENT), {0}};
  const size_t needed = pel_lay_out(&call);
  if (needed == 0) return PEL_BAD_SIZES;
  if (!workspace || workspace_bytes < needed) return PEL_SMALL_WORKSPACE;
  for (int i = 0; i < count; i++) {
    if (!tensors[i] && values[described[i].bytes].i != 0) return PEL_BAD_ARGUMENT;
    if (pel_on_gpu(model) && (uintptr_t)tensors[i] % PEL_GPU_ALIGNMENT != 0) return PEL_BAD_ARGUMENT;
  }
  if (!pel_on_gpu(model)) return pel_run_on_host(&call, &model->pool);

  int status = pel_gpu_enter(&model->gpu);
  if (status != PEL_OK) return status;
  if (!stream) stream = PEL_THREADS_STREAM;
  int32_t error_word = 0;
  status = pel_queue_on_gpu(&call, stream, &error_word);
  const int waited = pel_cuda_status(model->gpu.cuStreamSynchronize(stream));
  if (status == PEL_OK) status = waited == PEL_OK && error_word != 0 ? PEL_BAD_INDEX : waited;
  return pel_gpu_leave(&model->gpu, status);
}

#endif
