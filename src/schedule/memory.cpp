#include "schedule/memory.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// The most places that a buffer is tried in, which keeps planning linear.
constexpr int kMostTries = 1024;

/// Memory for buffers of one size. While it holds none of them, its parts hold smaller ones.
struct Place {
  int whole = -1;  ///< The place that it is a part of.
  std::int64_t bytes = 0;
  std::int64_t undivided = 0;
  std::map<int, int> busy;  ///< From each first launch to the last.
  Nodes sizes;
  std::vector<int> parts;

  [[nodiscard]] bool is_free(const Lifetime& buffer) const {
    const auto later = busy.upper_bound(buffer.last);
    return later == busy.begin() || std::prev(later)->second < buffer.first;
  }
};

class Places {
 public:
  /// No earlier buffer may be smaller, so a place of this size has no parts yet.
  int put(const Lifetime& buffer, std::int64_t bytes) {
    const int chosen = find(buffer, bytes);
    Place& place = places_[chosen];
    place.busy.emplace(buffer.first, buffer.last);
    if (std::ranges::count(place.sizes, buffer.bytes) == 0) place.sizes.push_back(buffer.bytes);
    return chosen;
  }

  /// A place becomes the regions of its parts, and one for the rest. Returns the regions of each place.
  std::vector<Regions> cut(Nodes& regions) const {
    Nodes rests(places_.size());
    Nodes totals(places_.size());
    std::vector<Regions> all(places_.size());
    for (std::size_t i = places_.size(); i-- > 0;) {
      Node parts = index(0);
      for (const int part : places_[i].parts) {
        parts = parts + totals[part];
        all[i].count += all[part].count;
      }
      totals[i] = parts = simplify(parts);
      for (const Node& size : places_[i].sizes) totals[i] = simplify(maximum(totals[i], size));
      if (totals[i] != parts || all[i].count == 0) rests[i] = simplify(totals[i] - parts);
      all[i].count += rests[i] ? 1 : 0;
    }
    for (std::size_t i = 0; i < places_.size(); ++i) {
      if (places_[i].whole < 0) {
        all[i].first = static_cast<int>(regions.size());
        regions.resize(regions.size() + all[i].count);
      }
      int next = all[i].first;
      for (const int part : places_[i].parts) all[part].first = std::exchange(next, next + all[part].count);
      if (rests[i]) regions[next] = rests[i];
    }
    return all;
  }

 private:
  int find(const Lifetime& buffer, std::int64_t bytes) {
    const int count = static_cast<int>(places_.size());
    const int first = std::max(count - kMostTries, 0);
    std::vector<bool> free(count - first);
    int whole = -1;
    for (int i = first; i < count; ++i) {
      const Place& place = places_[i];
      const bool whole_is_free = place.whole < 0 || (place.whole >= first && free[place.whole - first]);
      free[i - first] = whole_is_free && place.is_free(buffer);
      if (!free[i - first] || place.undivided < bytes) continue;
      if (place.bytes == bytes) return i;
      if (whole < 0 || place.undivided < places_[whole].undivided) whole = i;
    }
    if (whole >= 0) {
      places_[whole].undivided -= bytes;
      places_[whole].parts.push_back(count);
    }
    places_.push_back({.whole = whole, .bytes = bytes, .undivided = bytes});
    return count;
  }

  std::vector<Place> places_;  ///< Each comes before its parts.
};

}  // namespace

MemoryPlan plan_memory(const std::vector<Lifetime>& buffers) {
  std::vector<std::int64_t> bytes;
  for (const Lifetime& buffer : buffers) bytes.push_back(typical(buffer.bytes));
  std::vector<int> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int i) { return bytes[i]; });

  Places places;
  std::vector<int> chosen(buffers.size());
  for (const int i : order) chosen[i] = places.put(buffers[i], bytes[i]);
  MemoryPlan plan;
  const std::vector<Regions> regions = places.cut(plan.region_bytes);
  for (const int place : chosen) plan.regions.push_back(regions[place]);
  return plan;
}

}  // namespace pellucid::schedule
