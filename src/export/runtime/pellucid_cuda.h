// NVIDIA's driver, opened at run time, and the launch of a kernel through it.
#ifndef PELLUCID_CUDA_H
#define PELLUCID_CUDA_H

#include <dlfcn.h>
#include <stdlib.h>

#include "pellucid_tables.h"

#define PEL_THREADS_STREAM ((void*)2)
enum { PEL_CUDA_OUT_OF_MEMORY = 2, PEL_CUDA_MAX_DYNAMIC_SHARED = 8, PEL_CUDA_PROMOTE_128 = 2, PEL_EMPTY_VIEW = 256 };

typedef struct {
  _Alignas(128) uint64_t opaque[16];
} pel_tensor_map;

enum { PEL_MOST_ARGUMENTS = PEL_MOST_BUFFERS + PEL_MOST_SCALARS + PEL_MOST_VIEWS };

// The driver's CUDA_KERNEL_NODE_PARAMS_v2.
typedef struct {
  void* function;
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void** arguments;
  void* unused[3];
} pel_node;

static pel_node pel_node_of(const pel_kernel* kernel, void* function, unsigned blocks, void** arguments) {
  return (pel_node){function, {blocks, 1, 1}, {kernel->threads, 1, 1}, kernel->local_bytes, arguments, {0}};
}

// Each function's name, the suffix of the symbol with this signature, and its parameters.
// clang-format off
#define PEL_CUDA_FUNCTIONS(F)                                                                                        \
  F(cuInit, "", unsigned)                                                                                            \
  F(cuDeviceGet, "", int*, int)                                                                                      \
  F(cuDevicePrimaryCtxRetain, "", void**, int)                                                                       \
  F(cuDevicePrimaryCtxRelease, "_v2", int)                                                                           \
  F(cuCtxPushCurrent, "_v2", void*)                                                                                  \
  F(cuCtxPopCurrent, "_v2", void**)                                                                                  \
  F(cuModuleLoadData, "", void**, const void*)                                                                       \
  F(cuModuleUnload, "", void*)                                                                                       \
  F(cuModuleGetFunction, "", void**, void*, const char*)                                                             \
  F(cuFuncSetAttribute, "", void*, int, int)                                                                         \
  F(cuMemAlloc, "_v2", void**, size_t)                                                                               \
  F(cuMemFree, "_v2", void*)                                                                                         \
  F(cuMemcpyAsync, "", void*, const void*, size_t, void*)                                                            \
  F(cuMemsetD8Async, "", void*, unsigned char, size_t, void*)                                                        \
  F(cuStreamSynchronize, "", void*)                                                                                  \
  F(cuLaunchKernel, "", void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,  \
    void**)                                                                                                          \
  F(cuMemHostAlloc, "", void**, size_t, unsigned)                                                                    \
  F(cuMemFreeHost, "", void*)                                                                                        \
  F(cuGraphCreate, "", void**, unsigned)                                                                             \
  F(cuGraphDestroy, "", void*)                                                                                       \
  F(cuGraphAddKernelNode, "_v2", void**, void*, void* const*, size_t, const pel_node*)                               \
  F(cuGraphInstantiateWithFlags, "", void**, void*, unsigned long long)                                              \
  F(cuGraphExecKernelNodeSetParams, "_v2", void*, void*, const pel_node*)                                            \
  F(cuGraphExecDestroy, "", void*)                                                                                   \
  F(cuGraphLaunch, "", void*, void*)                                                                                 \
  F(cuTensorMapEncodeTiled, "", pel_tensor_map*, int, uint32_t, void*, const uint64_t*, const uint64_t*,             \
    const uint32_t*, const uint32_t*, int, int, int, int)                                                            \
  F(cuTensorMapEncodeIm2col, "", pel_tensor_map*, int, uint32_t, void*, const uint64_t*, const uint64_t*,            \
    const int*, const int*, uint32_t, uint32_t, const uint32_t*, int, int, int, int)
// clang-format on

typedef struct {
#define PEL_DECLARE(name, suffix, ...) int (*name)(__VA_ARGS__);
  PEL_CUDA_FUNCTIONS(PEL_DECLARE)
#undef PEL_DECLARE
  int (*cuGraphAddDependencies)(void*, void* const*, void* const*, const void*, size_t);  // Null before CUDA 12.3.
  int device;
  void* context;
  int loaded;
  struct {
    void* module;
    void* function;
  }* kernels;
  char* empty;  // Zeros for a view without elements to read, and then room for one to write.
} pel_gpu;

static int pel_cuda_status(int result) {
  return result == 0 ? PEL_OK : result == PEL_CUDA_OUT_OF_MEMORY ? PEL_NO_MEMORY : PEL_DEVICE_FAILED;
}

static int pel_gpu_enter(const pel_gpu* gpu) { return pel_cuda_status(gpu->cuCtxPushCurrent(gpu->context)); }

// Ends what a successful pel_gpu_enter began, and gives `status` unless that fails.
static int pel_gpu_leave(const pel_gpu* gpu, int status) {
  void* context;
  const int result = gpu->cuCtxPopCurrent(&context);
  return status != PEL_OK ? status : pel_cuda_status(result);
}

static void pel_gpu_close(pel_gpu* gpu) {
  if (gpu->context && pel_gpu_enter(gpu) == PEL_OK) {
    for (int i = 0; i < gpu->loaded; i++) gpu->cuModuleUnload(gpu->kernels[i].module);
    if (gpu->empty) gpu->cuMemFree(gpu->empty);
    pel_gpu_leave(gpu, PEL_OK);
  }
  if (gpu->context) gpu->cuDevicePrimaryCtxRelease(gpu->device);
  free(gpu->kernels);
  *gpu = (pel_gpu){0};
}

static int pel_gpu_load(pel_gpu* gpu, const pel_variant* variant) {
  for (int i = 0; i < variant->kernel_count; i++) {
    const pel_kernel* kernel = &variant->kernels[i];
    void** module = &gpu->kernels[i].module;
    int result = gpu->cuModuleLoadData(module, kernel->images[0]);
    if (result != 0 && kernel->images[1]) result = gpu->cuModuleLoadData(module, kernel->images[1]);
    if (result != 0) return result == PEL_CUDA_OUT_OF_MEMORY ? PEL_NO_MEMORY : PEL_NO_TARGET;
    gpu->loaded++;
    if (gpu->cuModuleGetFunction(&gpu->kernels[i].function, *module, kernel->name) != 0 ||
        gpu->cuFuncSetAttribute(gpu->kernels[i].function, PEL_CUDA_MAX_DYNAMIC_SHARED, kernel->local_bytes) != 0) {
      return PEL_NO_TARGET;
    }
  }
  int result = gpu->cuMemAlloc((void**)&gpu->empty, 2 * PEL_EMPTY_VIEW);
  if (result == 0) result = gpu->cuMemsetD8Async(gpu->empty, 0, 2 * PEL_EMPTY_VIEW, PEL_THREADS_STREAM);
  return pel_cuda_status(result != 0 ? result : gpu->cuStreamSynchronize(PEL_THREADS_STREAM));
}

// `gpu` is zeroed, and must be closed also if this fails. The driver stays loaded, since it starts threads.
static int pel_gpu_open(pel_gpu* gpu, int number, const pel_variant* variant) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
#define PEL_FIND(name, suffix, ...) \
  if (!driver || !(gpu->name = (int (*)(__VA_ARGS__))dlsym(driver, #name suffix))) return PEL_NO_TARGET;
  PEL_CUDA_FUNCTIONS(PEL_FIND)
#undef PEL_FIND
  *(void**)&gpu->cuGraphAddDependencies = dlsym(driver, "cuGraphAddDependencies_v2");
  if (gpu->cuInit(0) != 0 || gpu->cuDeviceGet(&gpu->device, number) != 0) return PEL_NO_TARGET;
  gpu->kernels = calloc(variant->kernel_count + 1, sizeof *gpu->kernels);
  if (!gpu->kernels) return PEL_NO_MEMORY;
  int status = pel_cuda_status(gpu->cuDevicePrimaryCtxRetain(&gpu->context, gpu->device));
  if (status == PEL_OK) status = pel_gpu_enter(gpu);
  return status != PEL_OK ? status : pel_gpu_leave(gpu, pel_gpu_load(gpu, variant));
}

static int pel_encode_view(const pel_gpu* gpu, const pel_view* view, const pel_value* values, char* memory,
                           pel_tensor_map* map) {
  int empty = 0;
  for (int axis = 0; axis < view->rank; axis++) empty |= values[view->extents[axis]].i <= 0;
  uint64_t extents[5] = {0};
  uint64_t strides[5] = {(uint64_t)view->element_bytes};
  for (int axis = 0; axis < view->rank; axis++) {
    extents[axis] = empty ? 1 : (uint64_t)values[view->extents[axis]].i;
    if (axis == 0) continue;
    // An axis of extent 1 may have any stride, and the driver checks it all the same.
    strides[axis] = extents[axis] == 1 ? (strides[axis - 1] * extents[axis - 1] + 15) / 16 * 16
                                       : (uint64_t)values[view->strides[axis]].i * view->element_bytes;
  }
  void* start =
      empty ? gpu->empty + view->stored * PEL_EMPTY_VIEW : memory + values[view->offset].i * view->element_bytes;
  const int type = view->element_bytes == 8 ? 4 : view->element_bytes / 2;
  const int swizzle = view->swizzle == 128 ? 3 : view->swizzle / 32;
  if (view->windows) {
    static const int none[2] = {0};
    return gpu->cuTensorMapEncodeIm2col(map, type, view->rank, start, extents, strides + 1, empty ? none : view->lower,
                                        empty ? none : view->upper, view->box[0], view->box[1], view->steps, 0, swizzle,
                                        PEL_CUDA_PROMOTE_128, 0);
  }
  return gpu->cuTensorMapEncodeTiled(map, type, view->rank, start, extents, strides + 1, view->box, view->steps, 0,
                                     swizzle, PEL_CUDA_PROMOTE_128, 0);
}

// The arguments of one launch, which point to each other.
typedef struct {
  pel_tensor_map maps[PEL_MOST_VIEWS];
  void* buffers[PEL_MOST_BUFFERS];
  int64_t scalars[PEL_MOST_SCALARS];
  void* pointers[PEL_MOST_ARGUMENTS];
  pel_node node;
} pel_gpu_arguments;

// Works out the rest from the buffers and the scalars.
static int pel_gpu_complete(const pel_gpu* gpu, const pel_kernel* kernel, void* function, const pel_value* values,
                            pel_gpu_arguments* own) {
  void** next = own->pointers;
  for (int i = 0; i < kernel->buffer_count; i++) *next++ = &own->buffers[i];
  for (int i = 0; i < kernel->scalar_count; i++) *next++ = &own->scalars[i];
  for (int i = 0; i < kernel->view_count; i++) {
    if (pel_encode_view(gpu, &kernel->views[i], values, own->buffers[kernel->views[i].slot], &own->maps[i]) != 0)
      return PEL_DEVICE_FAILED;
    *next++ = &own->maps[i];
  }
  own->node = pel_node_of(kernel, function, (unsigned)values[kernel->blocks].i, own->pointers);
  return values[kernel->blocks].i > INT32_MAX ? PEL_BAD_SIZES : PEL_OK;
}

static int pel_gpu_launch(const pel_gpu* gpu, const pel_node* node, void* stream) {
  return pel_cuda_status(gpu->cuLaunchKernel(node->function, node->grid[0], 1, 1, node->block[0], 1, 1,
                                             node->shared_bytes, stream, node->arguments, NULL));
}

#endif
