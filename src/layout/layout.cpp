#include "pellucid/layout/layout.h"

#include <algorithm>

namespace pellucid {
namespace {

int count(const std::vector<Digit>& digits) {
  int total = 1;
  for (const Digit& digit : digits) total *= digit.extent;
  return total;
}

int contribution(const std::vector<Digit>& digits, int axis, int number) {
  int total = 0;
  for (const Digit& digit : digits) {
    if (digit.axis == axis) total += number % digit.extent * digit.place;
    number /= digit.extent;
  }
  return total;
}

}  // namespace

int Layout::slot_count() const { return count(slots); }

int Layout::thread_count() const { return count(threads); }

int Layout::extent(int axis) const { return coordinate(axis, slot_count() - 1, thread_count() - 1) + 1; }

int Layout::vector_width() const { return !slots.empty() && slots[0].place == 1 ? slots[0].extent : 1; }

int Layout::vector_axis() const { return slots.empty() ? 0 : slots[0].axis; }

int Layout::coordinate(int axis, int slot, int thread) const {
  return contribution(slots, axis, slot) + contribution(threads, axis, thread);
}

int Layout::slot_of(const Ints& coordinates) const {
  int slot = 0;
  int weight = 1;
  for (const Digit& digit : slots) {
    slot += static_cast<int>(coordinates.at(digit.axis) / digit.place % digit.extent) * weight;
    weight *= digit.extent;
  }
  return slot;
}

Layout Layout::reduced(int axis) const {
  Layout result = *this;
  std::erase_if(result.slots, [&](const Digit& digit) { return digit.axis == axis; });
  // The remaining slots were never one vector unless they led already.
  if (vector_axis() == axis && result.vector_width() > 1) result.slots.insert(result.slots.begin(), {axis, 1, 1});
  for (Digit& digit : result.threads) {
    if (digit.axis == axis) digit = {Digit::kReplicated, digit.extent, 0};
  }
  return result;
}

Layout Layout::sliced(int axis, int extent) const {
  Layout result = *this;
  for (Digit& digit : result.slots) {
    if (digit.axis == axis) digit.extent = std::clamp(extent / digit.place, 1, digit.extent);
  }
  return result;
}

Layout row_major(int rows, int pitch) { return {.slots = {{1, pitch, 1}, {0, rows, 1}}}; }

Layout panels(int rows, int columns, int width, int swizzle) {
  return {.slots = {{1, width, 1}, {0, rows, 1}, {1, (columns + width - 1) / width, width}}, .swizzle = swizzle};
}

}  // namespace pellucid
