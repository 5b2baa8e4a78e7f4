#pragma once

#include <array>
#include <optional>

#include "pellucid/ir/build.h"

/// A View of [images, height, width, channels] may have a fifth source, which says how windows sweep its height and
/// width. A copy from it then gathers a row for each window, and its coordinates are the tap along the height, the tap
/// along the width, the first window (counted through all images) and the first channel. It is PTX's im2col mode.
namespace pellucid::ir {

struct WindowSweep {
  std::int64_t windows = 1;
  std::int64_t taps = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t before = 0;

  [[nodiscard]] std::int64_t element(std::int64_t window, std::int64_t tap) const {
    return window * stride + tap * dilation - before;
  }

  /// How far past the last element of an axis the last window starts.
  [[nodiscard]] std::int64_t beyond(std::int64_t extent) const { return element(windows - 1, 0) - (extent - 1); }

  /// Whether the fields of a copy's descriptor can hold it.
  [[nodiscard]] bool fits(std::int64_t extent) const {
    const auto is_byte = [](std::int64_t x) { return x >= INT8_MIN && x <= INT8_MAX; };
    return windows >= 1 && stride >= 1 && stride <= 8 && is_byte(-before) && is_byte(beyond(extent)) &&
           (taps - 1) * dilation <= UINT8_MAX;
  }
};

using WindowSweeps = std::array<WindowSweep, 2>;

inline Node node_of(const WindowSweeps& sweeps) {
  Nodes fields;
  for (const auto& [windows, taps, stride, dilation, before] : sweeps) {
    fields.insert(fields.end(), {index(windows), index(taps), index(stride), index(dilation), index(before)});
  }
  return tuple(std::move(fields));
}

/// Nothing for a plain View, or for a malformed one.
inline std::optional<WindowSweeps> sweeps_of(const Node& view) {
  constexpr std::size_t kFields = 5;
  if (view.size() != 5 || view[2].size() != 4 || view[4].size() != 2 * kFields) return std::nullopt;
  WindowSweeps sweeps;
  for (std::size_t axis = 0; axis < sweeps.size(); ++axis) {
    const auto field = [&](std::size_t i) { return integer_of(view[4][axis * kFields + i]).value_or(0); };
    sweeps.at(axis) = {field(0), field(1), field(2), field(3), field(4)};
    const std::optional<std::int64_t> extent = integer_of(view[2][axis + 1]);
    if (!extent || !sweeps.at(axis).fits(*extent)) return std::nullopt;
  }
  return sweeps;
}

}  // namespace pellucid::ir
