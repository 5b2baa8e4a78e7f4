#pragma once

#include <optional>

#include "pellucid/layout/layout.h"

namespace pellucid {

/// In accumulators of mma.sync, four threads each hold two columns of every fragment. In the result each of them holds
/// all eight columns of every fourth fragment. Gives nothing for any other layout, or if fragments are left over.
inline std::optional<Layout> gathered(Layout layout) {
  if (layout.slots.size() < 3 || layout.threads.empty()) return std::nullopt;
  const int fragments = layout.slots[2].extent;
  if (layout.slots[0] != Digit{1, 2, 1} || layout.threads[0] != Digit{1, 4, 2} ||
      layout.slots[2] != Digit{1, fragments, 8} || fragments % 4 != 0)
    return std::nullopt;
  layout.slots[0] = {1, 8, 1};
  layout.threads[0] = {1, 4, 8};
  layout.slots[2] = {1, fragments / 4, 32};
  return layout;
}

}  // namespace pellucid
