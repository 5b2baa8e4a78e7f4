#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "interp/bounded.h"
#include "pellucid/interp/interp.h"

namespace pellucid::interp {

/// Elements in a storage format, with a radius for each or for none.
struct Storage {
  DType format = DType::Float32;
  std::byte* bytes = nullptr;
  double* radii = nullptr;
  std::vector<std::byte> owned_bytes;
  std::vector<double> owned_radii;

  [[nodiscard]] Value get(std::int64_t i) const;
  void set(std::int64_t i, const Value& value) const;
};

/// A tensor as a view of storage, so that moving it copies nothing.
struct Strided {
  std::shared_ptr<const Storage> storage;
  std::int64_t offset = 0;
  Ints shape;
  Ints strides;

  /// A new row-major tensor. In bounded mode it has radii, and holds floats as float64.
  static Strided allocate(DType dtype, Ints shape, Mode mode);
  /// A row-major view of the caller's memory.
  static Strided borrow(DType dtype, Ints shape, const Memory& memory);

  /// A scalar, or a tensor whose axes of extent 1 repeat, as one of that shape.
  [[nodiscard]] Strided expanded(const Ints& extents) const;
  /// Element i of an axis is element start + i * step. Throws IndexError if one lies outside the axis.
  [[nodiscard]] Strided sliced(const Ints& starts, const Ints& extents, const Ints& steps) const;
  /// The same elements in another shape, or a tensor without storage if no strides can say that.
  [[nodiscard]] Strided reshaped(const Ints& extents) const;
};

std::int64_t element_count(const Ints& shape);

/// `length` elements of each of several tensors: the first at `start`, and each `step` after the one before.
struct Row {
  static constexpr int kMaxTensors = 4;

  std::array<std::int64_t, kMaxTensors> start{};
  std::array<std::int64_t, kMaxTensors> step{};
  std::int64_t length = 1;

  [[nodiscard]] std::int64_t at(int tensor, std::int64_t i) const { return start[tensor] + i * step[tensor]; }
};

/// Visits every element of tensors of one shape, a row at a time. The first tensor is the one written. Coordinates
/// that share an element of it are visited in row-major order, and by one thread.
void for_each_row(const std::vector<const Strided*>& tensors, int threads,
                  const std::function<void(const Row&)>& visit);

void copy(const Strided& to, const Strided& from, int threads);

}  // namespace pellucid::interp
