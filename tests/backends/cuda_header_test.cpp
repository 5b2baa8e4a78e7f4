// Holds our declarations of the driver API against NVIDIA's own header.
#include <gtest/gtest.h>

#include <cstddef>
#include <string>
#include <type_traits>

#include "backends/cuda/driver.h"

#if __has_include(<cuda.h>)
#include <cuda.h>
#endif

namespace pellucid::cuda {
namespace {

#if defined(CUDA_VERSION) && CUDA_VERSION >= 12000

/// A type as a call sees it: handles and enumerations lose their names, and structures become ours.
template <class T>
struct Plain : std::conditional<std::is_enum_v<T>, int, std::conditional_t<std::is_class_v<T>, void, T>> {};
template <class T>
struct Plain<T*> : std::add_pointer<typename Plain<T>::type> {};
template <class T>
struct Plain<const T> : std::add_const<typename Plain<T>::type> {};
template <>
struct Plain<CUtensorMap> : std::type_identity<TensorMap> {};
template <>
struct Plain<CUDA_KERNEL_NODE_PARAMS> : std::type_identity<KernelNodeParams> {};
template <>
struct Plain<CUgraphEdgeData> : std::type_identity<EdgeData> {};

template <class... Theirs>
Function<typename Plain<Theirs>::type...> ours(CUresult (*)(Theirs...));

#define PELLUCID_SAME_SIGNATURE(name, suffix, ...) \
  static_assert(std::is_same_v<decltype(ours(&::name)), Function<__VA_ARGS__>>, #name);
PELLUCID_CUDA_FUNCTIONS(PELLUCID_SAME_SIGNATURE)

// CUDA 13 points this one at a second version with the same signature, which the drivers for 12.0 lack.
#undef cuEventElapsedTime
#define PELLUCID_SPELLED(symbol) #symbol
#define PELLUCID_SAME_SYMBOL(name, suffix, ...) EXPECT_STREQ(PELLUCID_SPELLED(name), #name suffix);

TEST(CudaHeader, EachFunctionHasItsSignatureAndSymbol) { PELLUCID_CUDA_FUNCTIONS(PELLUCID_SAME_SYMBOL) }

static_assert(kSuccess == CUDA_SUCCESS && kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY &&
              kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kMaxThreadsPerBlock == CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK &&
              kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT &&
              kL2CacheSize == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE &&
              kComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR &&
              kComputeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR &&
              kMaxSharedMemoryPerBlockOptin == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(kFunctionMaxThreads == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK &&
              kFunctionStaticSharedBytes == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES &&
              kFunctionLocalBytes == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES &&
              kFunctionRegisters == CU_FUNC_ATTRIBUTE_NUM_REGS &&
              kFunctionMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING && kEventDisableTiming == CU_EVENT_DISABLE_TIMING &&
              kHostAllocPortable == CU_MEMHOSTALLOC_PORTABLE && kHostAllocDeviceMap == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kMapUInt8 == CU_TENSOR_MAP_DATA_TYPE_UINT8 && kMapUInt16 == CU_TENSOR_MAP_DATA_TYPE_UINT16 &&
              kMapUInt32 == CU_TENSOR_MAP_DATA_TYPE_UINT32 && kMapUInt64 == CU_TENSOR_MAP_DATA_TYPE_UINT64);
static_assert(kInterleaveNone == CU_TENSOR_MAP_INTERLEAVE_NONE && kSwizzleNone == CU_TENSOR_MAP_SWIZZLE_NONE &&
              kSwizzle32 == CU_TENSOR_MAP_SWIZZLE_32B && kSwizzle64 == CU_TENSOR_MAP_SWIZZLE_64B &&
              kSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B && kPromote128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B &&
              kFillZeros == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(TensorMap) >= alignof(CUtensorMap));
static_assert(sizeof(EdgeData) == sizeof(CUgraphEdgeData) &&
              offsetof(EdgeData, type) == offsetof(CUgraphEdgeData, type) &&
              kPortProgrammatic == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC &&
              kDependencyProgrammatic == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
static_assert(sizeof(KernelNodeParams) == sizeof(CUDA_KERNEL_NODE_PARAMS) &&
              offsetof(KernelNodeParams, grid) == offsetof(CUDA_KERNEL_NODE_PARAMS, gridDimX) &&
              offsetof(KernelNodeParams, block) == offsetof(CUDA_KERNEL_NODE_PARAMS, blockDimX) &&
              offsetof(KernelNodeParams, shared_bytes) == offsetof(CUDA_KERNEL_NODE_PARAMS, sharedMemBytes) &&
              offsetof(KernelNodeParams, arguments) == offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams));

#else

TEST(CudaHeader, EachFunctionHasItsSignatureAndSymbol) { GTEST_SKIP() << "there is no cuda.h of CUDA 12 or later"; }

#endif

}  // namespace
}  // namespace pellucid::cuda
