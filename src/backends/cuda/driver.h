#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

/// The part of CUDA's driver API that we use, declared here so that building needs no toolkit. A test holds these
/// declarations against cuda.h where there is one.
namespace pellucid::cuda {

using Status = int;
using Handle = void*;
using Address = unsigned long long;

inline constexpr Status kSuccess = 0;
inline constexpr Status kOutOfMemory = 2;
inline constexpr Status kNotReady = 600;

inline constexpr int kMaxThreadsPerBlock = 1;
inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kL2CacheSize = 38;
inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;
inline constexpr int kMaxSharedMemoryPerBlockOptin = 97;

inline constexpr int kFunctionMaxThreads = 0;
inline constexpr int kFunctionStaticSharedBytes = 1;
inline constexpr int kFunctionLocalBytes = 3;
inline constexpr int kFunctionRegisters = 4;
inline constexpr int kFunctionMaxDynamicSharedBytes = 8;

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr unsigned kHostAllocPortable = 1;
inline constexpr unsigned kHostAllocDeviceMap = 2;

inline constexpr int kMapUInt8 = 0;
inline constexpr int kMapUInt16 = 1;
inline constexpr int kMapUInt32 = 2;
inline constexpr int kMapUInt64 = 4;
inline constexpr int kInterleaveNone = 0;
inline constexpr int kSwizzleNone = 0;
inline constexpr int kSwizzle32 = 1;
inline constexpr int kSwizzle64 = 2;
inline constexpr int kSwizzle128 = 3;
inline constexpr int kPromote128 = 2;
inline constexpr int kFillZeros = 0;

struct alignas(128) TensorMap {
  std::array<std::uint64_t, 16> opaque;
};

struct KernelNodeParams {
  Handle function = nullptr;
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned shared_bytes = 0;
  void** arguments = nullptr;
  void** extra = nullptr;
  Handle kernel = nullptr;
  Handle context = nullptr;
};

inline constexpr unsigned char kPortProgrammatic = 1;
inline constexpr unsigned char kDependencyProgrammatic = 1;

struct EdgeData {
  unsigned char from_port = 0;
  unsigned char to_port = 0;
  unsigned char type = 0;
  std::array<unsigned char, 5> reserved{};
};

/// Each function's name in cuda.h, the suffix of the symbol that has this signature, and its parameters.
// clang-format off
#define PELLUCID_CUDA_FUNCTIONS(F)                                                                            \
  F(cuInit, "", unsigned)                                                                                     \
  F(cuDriverGetVersion, "", int*)                                                                             \
  F(cuGetErrorName, "", Status, const char**)                                                                 \
  F(cuGetErrorString, "", Status, const char**)                                                               \
  F(cuDeviceGetCount, "", int*)                                                                               \
  F(cuDeviceGet, "", int*, int)                                                                               \
  F(cuDeviceGetName, "", char*, int, int)                                                                     \
  F(cuDeviceGetAttribute, "", int*, int, int)                                                                 \
  F(cuDevicePrimaryCtxRetain, "", Handle*, int)                                                               \
  F(cuCtxGetCurrent, "", Handle*)                                                                             \
  F(cuCtxSetCurrent, "", Handle)                                                                              \
  F(cuCtxSynchronize, "")                                                                                     \
  F(cuStreamCreate, "", Handle*, unsigned)                                                                    \
  F(cuStreamSynchronize, "", Handle)                                                                          \
  F(cuStreamWaitEvent, "", Handle, Handle, unsigned)                                                          \
  F(cuEventCreate, "", Handle*, unsigned)                                                                     \
  F(cuEventDestroy, "_v2", Handle)                                                                            \
  F(cuEventRecord, "", Handle, Handle)                                                                        \
  F(cuEventQuery, "", Handle)                                                                                 \
  F(cuEventSynchronize, "", Handle)                                                                           \
  F(cuEventElapsedTime, "", float*, Handle, Handle)                                                           \
  F(cuMemAlloc, "_v2", Address*, std::size_t)                                                                 \
  F(cuMemFree, "_v2", Address)                                                                                \
  F(cuMemHostAlloc, "", void**, std::size_t, unsigned)                                                        \
  F(cuMemFreeHost, "", void*)                                                                                 \
  F(cuMemcpyAsync, "", Address, Address, std::size_t, Handle)                                                 \
  F(cuMemsetD8Async, "", Address, unsigned char, std::size_t, Handle)                                         \
  F(cuModuleLoadData, "", Handle*, const void*)                                                               \
  F(cuModuleUnload, "", Handle)                                                                               \
  F(cuModuleGetFunction, "", Handle*, Handle, const char*)                                                    \
  F(cuFuncGetAttribute, "", int*, int, Handle)                                                                \
  F(cuFuncSetAttribute, "", Handle, int, int)                                                                 \
  F(cuLaunchKernel, "", Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, \
    void**, void**)                                                                                           \
  F(cuLaunchHostFunc, "", Handle, void (*)(void*), void*)                                                     \
  F(cuGraphCreate, "", Handle*, unsigned)                                                                     \
  F(cuGraphDestroy, "", Handle)                                                                               \
  F(cuGraphAddKernelNode, "_v2", Handle*, Handle, const Handle*, std::size_t, const KernelNodeParams*)        \
  F(cuGraphAddDependencies, "_v2", Handle, const Handle*, const Handle*, const EdgeData*, std::size_t)        \
  F(cuGraphInstantiateWithFlags, "", Handle*, Handle, unsigned long long)                                     \
  F(cuGraphExecKernelNodeSetParams, "_v2", Handle, Handle, const KernelNodeParams*)                           \
  F(cuGraphExecDestroy, "", Handle)                                                                           \
  F(cuGraphLaunch, "", Handle, Handle)                                                                        \
  F(cuTensorMapEncodeIm2col, "", TensorMap*, int, std::uint32_t, void*, const std::uint64_t*,                 \
    const std::uint64_t*, const int*, const int*, std::uint32_t, std::uint32_t, const std::uint32_t*, int,    \
    int, int, int)                                                                                            \
  F(cuTensorMapEncodeTiled, "", TensorMap*, int, std::uint32_t, void*, const std::uint64_t*,                  \
    const std::uint64_t*, const std::uint32_t*, const std::uint32_t*, int, int, int, int)
// clang-format on

template <class... Parameters>
struct Function {
  const char* name = nullptr;
  Status (*pointer)(Parameters...) = nullptr;
};

/// Finds a symbol of a library, or gives null.
using SymbolLookup = std::function<void*(const char* name)>;

struct Driver {
  /// Throws DeviceError if a function is missing.
  explicit Driver(const SymbolLookup& lookup);
  /// Opens libcuda. Throws DeviceError if there is none.
  static Driver open();

#define PELLUCID_DECLARE(name, suffix, ...) Function<__VA_ARGS__> name;
  PELLUCID_CUDA_FUNCTIONS(PELLUCID_DECLARE)
#undef PELLUCID_DECLARE

  /// Throws MemoryError or DeviceError, with the driver's own words, unless the status is a success.
  void check(Status status, std::string_view what) const {
    if (status != kSuccess) raise(status, what);
  }

  template <class... Parameters>
  void call(const Function<Parameters...>& function, std::type_identity_t<Parameters>... arguments) const {
    check(function.pointer(arguments...), function.name);
  }

 private:
  [[noreturn]] void raise(Status status, std::string_view what) const;
};

inline Address address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

}  // namespace pellucid::cuda
