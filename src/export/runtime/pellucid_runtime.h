// Loads and runs an exported function. Everything is static, so that one program may hold several.
#ifndef PELLUCID_RUNTIME_H
#define PELLUCID_RUNTIME_H

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "pellucid_graph.h"
#include "pellucid_pool.h"

enum { PEL_ALIGNMENT = 256, PEL_LOCAL_ALIGNMENT = 1024, PEL_GPU_ALIGNMENT = 16 };

typedef struct {
  pel_pool pool;
  pel_gpu gpu;
  pel_graph graph;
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
    if (status == PEL_OK) pel_graph_open(&model->graph, &model->gpu, variant);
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
  pel_graph_close(&model->graph, &model->gpu);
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
  int32_t* error_word;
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
  return buffer.kind == PEL_REGION ? (void*)(call->workspace + call->offsets[buffer.index]) : call->error_word;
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
  int32_t* error_word = call->error_word;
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

static int pel_gpu_arguments_of(const pel_call* call, int step, pel_gpu_arguments* own) {
  const pel_gpu* gpu = &call->model->gpu;
  const pel_launch* launch = &call->model->variant->launches[step];
  const pel_kernel* kernel = pel_arguments(call, launch, own->buffers, own->scalars);
  return pel_gpu_complete(gpu, kernel, gpu->kernels[launch->kernel].function, call->values, own);
}

static int pel_has_blocks(const pel_call* call, int step) {
  const pel_variant* variant = call->model->variant;
  return call->values[variant->kernels[variant->launches[step].kernel].blocks].i > 0;
}

// Whether the graph now holds this call. It cannot hold one that skips a launch.
static int pel_fill_graph(const pel_call* call, pel_graph* graph) {
  if (!pel_graph_repeats(graph, call->values, call->tensors, call->workspace)) return 0;
  for (int i = 0; !graph->filled && i < call->model->variant->launch_count; i++) {
    pel_gpu_arguments own;
    if (!pel_has_blocks(call, i) || pel_gpu_arguments_of(call, i, &own) != PEL_OK ||
        call->model->gpu.cuGraphExecKernelNodeSetParams(graph->executable, graph->nodes[i], &own.node) != 0) {
      return 0;
    }
  }
  return graph->filled = 1;
}

static int pel_queue_on_gpu(const pel_call* call, pel_graph* graph, void* stream) {
  const pel_variant* variant = call->model->variant;
  const pel_gpu* gpu = &call->model->gpu;
  const int whole = graph && pel_fill_graph(call, graph);
  int status = whole ? pel_cuda_status(gpu->cuGraphLaunch(graph->executable, stream)) : PEL_OK;
  for (int i = 0; !whole && i < variant->launch_count && status == PEL_OK; i++) {
    pel_gpu_arguments own;
    if (pel_has_blocks(call, i) && (status = pel_gpu_arguments_of(call, i, &own)) == PEL_OK)
      status = pel_gpu_launch(gpu, &own.node, stream);
  }
  for (int i = 0; i < variant->copy_count && status == PEL_OK; i++) {
    const pel_copy* copy = &variant->copies[i];
    const int64_t bytes = call->values[copy->bytes].i;
    if (bytes > 0)
      status = pel_cuda_status(
          gpu->cuMemcpyAsync(pel_address(call, copy->to), pel_address(call, copy->from), bytes, stream));
  }
  return status;
}

// A call that finds the graph busy with another launches one by one, and has its error word in the workspace.
static int pel_run_on_gpu(pel_call* call, pel_graph* graph, void* stream) {
  const pel_gpu* gpu = &call->model->gpu;
  int status = pel_gpu_enter(gpu);
  if (status != PEL_OK) return status;
  if (!graph->executable || atomic_exchange(&graph->taken, 1)) graph = NULL;
  if (graph) *(call->error_word = graph->error_word) = 0;
  const int copies_word = !graph && call->model->variant->checks_indices;
  int32_t word = 0;
  if (copies_word) status = pel_cuda_status(gpu->cuMemsetD8Async(call->error_word, 0, sizeof word, stream));
  if (status == PEL_OK) status = pel_queue_on_gpu(call, graph, stream);
  if (status == PEL_OK && copies_word)
    status = pel_cuda_status(gpu->cuMemcpyAsync(&word, call->error_word, sizeof word, stream));
  const int waited = pel_cuda_status(gpu->cuStreamSynchronize(stream));
  if (graph) {
    word = *graph->error_word;
    graph->taken = 0;
  }
  if (status == PEL_OK) status = waited == PEL_OK && word != 0 ? PEL_BAD_INDEX : waited;
  return pel_gpu_leave(gpu, status);
}

static int pel_run(pel_model* model, const pel_value* values, const pel_tensor* described, void* const* tensors,
                   void* workspace, size_t workspace_bytes, void* stream) {
  pel_call call = {model, values, tensors, (char*)pel_round_up((uintptr_t)workspace, PEL_LOCAL_ALIGNMENT), NULL, {0}};
  const size_t needed = pel_lay_out(&call);
  if (needed == 0) return PEL_BAD_SIZES;
  if (!workspace || workspace_bytes < needed) return PEL_SMALL_WORKSPACE;
  for (int i = 0; i < PEL_TENSORS; i++) {
    if (!tensors[i] && values[described[i].bytes].i != 0) return PEL_BAD_ARGUMENT;
    if (pel_on_gpu(model) && (uintptr_t)tensors[i] % PEL_GPU_ALIGNMENT != 0) return PEL_BAD_ARGUMENT;
  }
  call.error_word = (int32_t*)(call.workspace + model->local_bytes);
  if (!pel_on_gpu(model)) return pel_run_on_host(&call, &model->pool);
  return pel_run_on_gpu(&call, &model->graph, stream ? stream : PEL_THREADS_STREAM);
}

#endif
