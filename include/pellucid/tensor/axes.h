#pragma once

#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

namespace pellucid {

/// One axis, several, or by default all of them.
class Axes {
 public:
  Axes() = default;
  Axes(int axis) : list_(std::vector<int>(1, axis)) {}
  Axes(std::initializer_list<int> axes) : list_(axes) {}
  Axes(std::vector<int> axes) : list_(std::move(axes)) {}

  /// Nothing if it stands for all axes.
  [[nodiscard]] const std::optional<std::vector<int>>& list() const { return list_; }

 private:
  std::optional<std::vector<int>> list_;
};

/// The options of a function that works along one axis: `{.axis = 1}`.
template <int kDefault>
struct AxisOption {
  int axis = kDefault;
};

}  // namespace pellucid
