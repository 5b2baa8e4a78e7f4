// A variant's launches as one graph of the driver's, which runs them with shorter gaps. It is built at load, so that a
// call only fills in its arguments. That costs as much as launching, so it is done when a call repeats the one before.
#ifndef PELLUCID_GRAPH_H
#define PELLUCID_GRAPH_H

#include <stdatomic.h>
#include <string.h>

#include "pellucid_cuda.h"

// A grid that every size of cluster divides.
enum { PEL_ANY_GRID = 1680, PEL_CUDA_PORTABLE_AND_MAPPED = 3, PEL_CUDA_PROGRAMMATIC = 1 };

typedef struct {
  pel_value values[PEL_VALUES];
  void* tensors[PEL_TENSORS];
  void* workspace;
} pel_signature;

typedef struct {
  atomic_int taken;  // By the one call that may use the rest.
  void* graph;
  void* executable;  // Null if the driver would not build it.
  void** nodes;
  int32_t* error_word;  // In the host's memory, so that it takes no copy to clear or to read.
  pel_signature last;
  int filled;  // The nodes have the arguments of `last`.
} pel_graph;

static int pel_graph_add(pel_graph* graph, const pel_gpu* gpu, const pel_variant* variant, int step) {
  static const pel_tensor_map nothing;
  void* arguments[PEL_MOST_ARGUMENTS];
  for (int i = 0; i < PEL_MOST_ARGUMENTS; i++) arguments[i] = (void*)&nothing;
  const int number = variant->launches[step].kernel;
  const pel_kernel* kernel = &variant->kernels[number];
  const pel_node node = pel_node_of(kernel, gpu->kernels[number].function, PEL_ANY_GRID, arguments);
  void** added = &graph->nodes[step];
  const int* waits = variant->launches[step].waits;
  if (!gpu->cuGraphAddDependencies)
    return gpu->cuGraphAddKernelNode(added, graph->graph, step == 0 ? NULL : added - 1, step != 0, &node);
  int result = gpu->cuGraphAddKernelNode(added, graph->graph, NULL, 0, &node);
  for (; result == 0 && *waits >= 0; waits++) {
    const int early = kernel->waits && variant->kernels[variant->launches[*waits].kernel].waits;
    const unsigned char edge[8] = {early ? PEL_CUDA_PROGRAMMATIC : 0, 0, early ? PEL_CUDA_PROGRAMMATIC : 0};
    result = gpu->cuGraphAddDependencies(graph->graph, &graph->nodes[*waits], added, edge, 1);
  }
  return result;
}

// `graph` is zeroed. Where this fails, calls launch their kernels one by one.
static void pel_graph_open(pel_graph* graph, const pel_gpu* gpu, const pel_variant* variant) {
  graph->nodes = calloc(variant->launch_count + 1, sizeof(void*));
  if (!graph->nodes || variant->launch_count == 0 || pel_gpu_enter(gpu) != PEL_OK) return;
  int result = gpu->cuMemHostAlloc((void**)&graph->error_word, sizeof(int32_t), PEL_CUDA_PORTABLE_AND_MAPPED);
  if (result == 0) result = gpu->cuGraphCreate(&graph->graph, 0);
  for (int i = 0; result == 0 && i < variant->launch_count; i++) result = pel_graph_add(graph, gpu, variant, i);
  if (result == 0 && gpu->cuGraphInstantiateWithFlags(&graph->executable, graph->graph, 0) != 0)
    graph->executable = NULL;
  pel_gpu_leave(gpu, PEL_OK);
}

static void pel_graph_close(pel_graph* graph, const pel_gpu* gpu) {
  if (gpu->context && pel_gpu_enter(gpu) == PEL_OK) {
    if (graph->executable) gpu->cuGraphExecDestroy(graph->executable);
    if (graph->graph) gpu->cuGraphDestroy(graph->graph);
    if (graph->error_word) gpu->cuMemFreeHost(graph->error_word);
    pel_gpu_leave(gpu, PEL_OK);
  }
  free(graph->nodes);
}

// Notes a call, and says whether it is the same as the one before.
static int pel_graph_repeats(pel_graph* graph, const pel_value* values, void* const* tensors, void* workspace) {
  pel_signature* last = &graph->last;
  if (last->workspace == workspace && memcmp(last->tensors, tensors, sizeof last->tensors) == 0 &&
      memcmp(last->values, values, sizeof last->values) == 0) {
    return 1;
  }
  last->workspace = workspace;
  memcpy(last->tensors, tensors, sizeof last->tensors);
  memcpy(last->values, values, sizeof last->values);
  graph->filled = 0;
  return 0;
}

#endif
