#pragma once

#include <cstddef>
#include <cstdint>

namespace pellucid::cpu {

using Entry = void (*)(void* const* buffers, const std::int64_t* scalars, std::int64_t first_block,
                       std::int64_t end_block, void* local);

struct Job {
  Entry entry = nullptr;
  void* const* buffers = nullptr;
  const std::int64_t* scalars = nullptr;
  std::int64_t blocks = 0;
  std::size_t local_bytes = 0;
};

/// Runs each block once, on the calling thread and the pool's, and returns when all are done. A caller that finds the
/// pool busy runs its blocks itself, so that the work of several threads overlaps.
void run_blocks(const Job& job);

}  // namespace pellucid::cpu
