// The tables that describe an exported function. A "place" is the position of a value among those that each call works
// out from its sizes.
#ifndef PELLUCID_TABLES_H
#define PELLUCID_TABLES_H

#include <stddef.h>
#include <stdint.h>

// In the order of the statuses in the function's header.
enum {
  PEL_OK,
  PEL_BAD_ARGUMENT,
  PEL_BAD_SIZES,
  PEL_SMALL_WORKSPACE,
  PEL_BAD_INDEX,
  PEL_NO_MEMORY,
  PEL_NO_TARGET,
  PEL_UNREADABLE_WEIGHTS,
  PEL_FOREIGN_WEIGHTS,
  PEL_DAMAGED_WEIGHTS,
  PEL_DEVICE_FAILED
};

typedef union {
  int64_t i;
  double f;
} pel_value;

typedef struct {
  const char* name;
  const char* type;
  int role;
  int bytes;  // A place, as is each extent.
  int rank;
  int extents[16];
} pel_tensor;

typedef struct {
  enum { PEL_CALLERS, PEL_WEIGHT, PEL_REGION, PEL_ERROR_WORD } kind;
  int index;
} pel_buffer;

// A strided array for a GPU's copy engine, innermost axis first.
typedef struct {
  int slot;
  int element_bytes;
  int offset;  // A place, as is each extent and each stride.
  int rank;
  int extents[5];
  int strides[5];
  uint32_t box[5];
  uint32_t steps[5];
  int swizzle;
  int stored;
  int windows;  // It gathers the windows of a convolution, between these corners.
  int lower[2];
  int upper[2];
} pel_view;

typedef void pel_entry(void* const* buffers, const int64_t* scalars, int64_t first, int64_t end, char* local);

typedef struct {
  const char* name;
  pel_entry* entry;
  const void* images[2];  // For a GPU: a cubin, and PTX for the later ones that cannot run it.
  int blocks;             // A place, as is each scalar.
  int threads;
  int local_bytes;
  int waits;  // By itself for the launch before it, so that it may start early.
  int buffer_count;
  int scalar_count;
  int view_count;
  const int* scalars;
  const pel_view* views;
} pel_kernel;

typedef struct {
  int kernel;
  const pel_buffer* buffers;
  const int* waits;  // In a GPU's graph, the launches that must end before it starts, and then -1.
} pel_launch;

typedef struct {
  pel_buffer to;
  pel_buffer from;
  int bytes;  // A place.
} pel_copy;

typedef struct {
  uint64_t position;  // In the file.
  uint64_t bytes;
  uint64_t checksum;
} pel_weight;

// The function as it was compiled for one target.
typedef struct {
  const char* target;
  int (*runs_here)(void);  // Null for a GPU's.
  int kernel_count;
  int launch_count;
  int copy_count;
  int region_count;
  int weight_count;
  int checks_indices;
  const pel_kernel* kernels;
  const pel_launch* launches;
  const pel_copy* copies;  // They follow the launches.
  const int* regions;      // The place of each one's bytes.
  const pel_weight* weights;
} pel_variant;

// The start of the weights file.
typedef struct {
  char magic[8];
  uint64_t version;
  uint64_t bytes;
  char identity[32];
} pel_file_header;

// What the formulas of the sizes call.
static inline int64_t pel_floor_div(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline int64_t pel_mod(int64_t a, int64_t b) {
  return b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

static inline int64_t pel_saturate(double x, int64_t least, int64_t greatest) {
  return x != x ? 0 : x <= (double)least ? least : x >= (double)greatest ? greatest : (int64_t)x;
}

#endif
