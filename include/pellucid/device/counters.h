#pragma once

#include <cstdint>

namespace pellucid {

/// Totals since the process began, over all threads and devices.
struct Counters {
  std::uint64_t graphs_compiled = 0;   ///< Graphs that were turned into executables.
  std::uint64_t kernels_compiled = 0;  ///< Kernels that a toolchain compiled, so not those found in a cache.
  std::uint64_t kernels_launched = 0;
  std::uint64_t allocations = 0;  ///< Requests that reached a device's allocator, so not those served by reuse.
};

Counters counters();

}  // namespace pellucid
