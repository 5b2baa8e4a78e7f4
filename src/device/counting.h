#pragma once

#include <atomic>
#include <cstdint>

/// What counters() reads.
namespace pellucid::counting {

inline std::atomic<std::uint64_t> graphs_compiled{0};
inline std::atomic<std::uint64_t> kernels_compiled{0};
inline std::atomic<std::uint64_t> kernels_launched{0};
inline std::atomic<std::uint64_t> allocations{0};

}  // namespace pellucid::counting
