// A stand-in for libcuda, in the host's memory. It runs nothing. At each wait it prints the launches since the last
// one, and at the end how many objects are still held.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  const char* function;
  unsigned grid[3], block[3], shared_bytes;
  void** arguments;
} node_parameters;

enum { INVALID = 1, MOST_NODES = 64, LINE = 200 };

static char nodes[MOST_NODES][LINE], queued[MOST_NODES * LINE];
static int node_count, held, current;
static const char* how;

static int describe(char* to, const node_parameters* node) {
  snprintf(to, LINE, "%s %u %u %u %p,", node->function, node->grid[0], node->block[0], node->shared_bytes,
           *(void**)node->arguments[0]);
  return current > 0 && node->grid[0] > 0 ? 0 : INVALID;
}

static int make(void** object, size_t bytes) {
  held++;
  return current > 0 && posix_memalign(object, 256, bytes) == 0 ? 0 : INVALID;
}

static int drop(void* object) {
  held--;
  free(object);
  return current > 0 ? 0 : INVALID;
}

int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int* device, int number) { return *device = number; }
int cuDevicePrimaryCtxRetain(void** context, int device) { return *context = &current, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return printf("held: %d\n", held + current), 0; }
int cuCtxPushCurrent_v2(void* context) { return current++, 0; }
int cuCtxPopCurrent_v2(void** context) { return current--, 0; }
int cuModuleLoadData(void** module, const void* image) {
  return memcmp(image, "\177ELF", 4) ? INVALID : make(module, 1);
}
int cuModuleUnload(void* module) { return drop(module); }
int cuModuleGetFunction(const char** function, void* module, const char* name) { return *function = name, 0; }
int cuFuncSetAttribute(void* function, int which, int value) { return 0; }
int cuMemAlloc_v2(void** memory, size_t bytes) { return make(memory, bytes); }
int cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) { return make(memory, bytes); }
int cuMemFree_v2(void* memory) { return drop(memory); }
int cuMemFreeHost(void* memory) { return drop(memory); }
int cuMemcpyAsync(void* to, const void* from, size_t bytes, void* stream) { return memcpy(to, from, bytes), 0; }
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, void* stream) { return memset(to, value, bytes), 0; }
int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, void* start) {
  return (uintptr_t)map % 64 == 0 && (uintptr_t)start % 16 == 0 ? 0 : INVALID;
}
int cuTensorMapEncodeIm2col(void) { return INVALID; }

int cuGraphCreate(void** graph, unsigned flags) { return make(graph, 1); }
int cuGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags) {
  return make(executable, 1);
}
int cuGraphDestroy(void* graph) { return drop(graph); }
int cuGraphExecDestroy(void* executable) { return drop(executable); }
int cuGraphExecKernelNodeSetParams_v2(void* executable, char* node, const node_parameters* own) {
  return describe(node, own);
}

int cuGraphAddKernelNode_v2(char** node, void* graph, char** after, size_t count, const node_parameters* own) {
  if (node_count > 0 && (count != 1 || *after != nodes[node_count - 1])) return INVALID;
  return describe(*node = nodes[node_count++], own);
}

int cuGraphLaunch(void* executable, void* stream) {
  for (int i = 0; i < node_count; i++) strcat(queued, nodes[i]);
  how = "graph";
  return 0;
}

int cuLaunchKernel(const char* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned j, unsigned k,
                   unsigned shared_bytes, void* stream, void** arguments, void** extra) {
  how = "launches";
  return describe(queued + strlen(queued), &(node_parameters){function, {x}, {threads}, shared_bytes, arguments});
}

int cuStreamSynchronize(void* stream) {
  if (queued[0] != 0) printf("%s: %s\n", how, queued);
  queued[0] = 0;
  return 0;
}
