#include "device/hazards.h"

#include <algorithm>
#include <cstdint>

namespace pellucid {
namespace {

using Footprint = LaunchGraph::Footprint;

/// The steps of two windows have a bit each in a word. Any before those precedes one that is a whole window back.
constexpr std::size_t kWidestWindow = 32;

bool conflict(const Footprint& first, const Footprint& second) {
  return std::ranges::any_of(first, [&](const LaunchGraph::Use& a) {
    return std::ranges::any_of(second, [&](const LaunchGraph::Use& b) {
      return (a.written || b.written) && a.begin < b.end && b.begin < a.end;
    });
  });
}

}  // namespace

Footprint footprint_of(const Launch& launch, const Compiled& plan) {
  Footprint uses;
  for (const int number : launch.buffers) {
    using Kind = PlannedBuffer::Kind;
    const PlannedBuffer& buffer = plan.buffers[number];
    const bool scratch = buffer.kind == Kind::Temporary;
    const std::size_t begin = scratch ? buffer.index : plan.scratch_bytes.size() + number;
    uses.push_back({begin, begin + (scratch ? buffer.regions : 1), buffer.kind == Kind::ErrorWord});
  }
  for (const int slot : launch.written) uses[slot].written = true;
  return uses;
}

std::vector<std::vector<std::size_t>> find_waits(std::span<const Footprint> steps, std::size_t window) {
  window = std::clamp<std::size_t>(window, 1, kWidestWindow);
  std::vector<std::vector<std::size_t>> waits(steps.size());
  std::vector<std::uint64_t> follows(steps.size());  // Bit d: the step that lies d back has ended by then.
  for (std::size_t step = 0; step < steps.size(); ++step) {
    for (std::size_t back = 1; back <= step && back < 2 * window; ++back) {
      const std::size_t other = step - back;
      if ((follows[step] >> back & 1U) != 0 || (back < window && !conflict(steps[other], steps[step]))) continue;
      waits[step].push_back(other);
      follows[step] |= (follows[other] | 1U) << back;
    }
  }
  return waits;
}

}  // namespace pellucid
