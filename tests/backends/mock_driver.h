#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "backends/cuda/driver.h"

/// A stand-in for libcuda, in host memory. It refuses what the driver's documentation forbids, does copies only when
/// something waits for them, and notes each kernel that would have run.
namespace pellucid::testing::mock {

/// What the mock writes into a tensor map.
struct Map {
  void* start;
  int type;
  int swizzle;
  std::uint32_t rank;
  std::array<std::uint32_t, 5> box;
  std::array<std::uint64_t, 5> extents;
  std::array<std::uint64_t, 4> strides;
};

struct Launch {
  unsigned blocks = 0;
  unsigned threads = 0;
  unsigned shared_bytes = 0;
  std::vector<std::uint64_t> words;
  std::vector<Map> maps;
  std::vector<std::size_t> waits;  ///< In a graph: the nodes from which an edge leads to it.
};

struct State {
  std::vector<Launch> launches;
  std::map<std::string, int> calls;
  std::string failing;  ///< The function that fails, if any.
  int capability = 90;
};

State& state();

/// A kernel's name must end in _<its parameters of 8 bytes>_<its tensor maps>, one digit each.
cuda::Driver driver();

}  // namespace pellucid::testing::mock
