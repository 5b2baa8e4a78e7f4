#include "interp/strided.h"

#include <algorithm>
#include <cstring>
#include <future>

#include "base/fail.h"

namespace pellucid::interp {
namespace {

constexpr std::int64_t kElementsWorthAThread = 1 << 15;

Ints row_major_strides(const Ints& shape) {
  Ints strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

/// The axis whose elements lie closest together, among those that can run innermost without changing the order in
/// which any element of the first tensor is visited. -1 if every extent is 1.
int innermost_axis(const std::vector<const Strided*>& tensors) {
  const Strided& first = *tensors[0];
  int best = -1;
  std::int64_t best_cost = 0;
  bool seen_repeating = false;
  for (int axis = static_cast<int>(first.shape.size()) - 1; axis >= 0; --axis) {
    if (first.shape[axis] == 1 || (first.strides[axis] == 0 && std::exchange(seen_repeating, true))) continue;
    std::int64_t cost = 0;
    for (const Strided* tensor : tensors) cost += std::abs(tensor->strides[axis]);
    if (best < 0 || cost < best_cost) {
      best = axis;
      best_cost = cost;
    }
  }
  return best;
}

void visit_box(const std::vector<const Strided*>& tensors, Ints shape, Row row,
               const std::function<void(const Row&)>& visit) {
  if (const int inner = innermost_axis(tensors); inner >= 0) {
    row.length = std::exchange(shape[inner], 1);
    for (std::size_t t = 0; t < tensors.size(); ++t) row.step.at(t) = tensors[t]->strides[inner];
  }
  Ints coordinates(shape.size());
  for (int axis = 0; axis >= 0;) {
    visit(row);
    for (axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
      const bool carries = coordinates[axis] + 1 == shape[axis];
      const std::int64_t move = carries ? -coordinates[axis] : 1;
      coordinates[axis] += move;
      for (std::size_t t = 0; t < tensors.size(); ++t) row.start[t] += move * tensors[t]->strides[axis];
      if (!carries) break;
    }
  }
}

}  // namespace

Value Storage::get(std::int64_t i) const {
  const double radius = radii != nullptr ? radii[i] : 0;
  if (format != DType::Float32) return {ir::read_scalar(format, bytes + i * size_of(format)), radius};
  float value = 0;
  std::memcpy(&value, bytes + i * 4, 4);
  return {ir::Scalar::of(double{value}), radius};
}

void Storage::set(std::int64_t i, const Value& value) const {
  ir::write_scalar(format, value.scalar, bytes + i * size_of(format));
  if (radii != nullptr) radii[i] = value.radius;
}

std::int64_t element_count(const Ints& shape) {
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0) fail<ValueError>("a tensor has the negative extent {}", extent);
    if (__builtin_mul_overflow(count, extent, &count)) fail<MemoryError>("a tensor has more than 2^63 elements");
  }
  return count;
}

Strided Strided::allocate(DType dtype, Ints shape, Mode mode) {
  const std::int64_t count = element_count(shape);
  auto storage = std::make_shared<Storage>();
  storage->format = mode == Mode::Bounded && is_float(dtype) ? DType::Float64 : dtype;
  try {
    if (count > INT64_MAX / 8) throw std::bad_alloc();
    storage->owned_bytes.resize(count * size_of(storage->format));
    if (mode == Mode::Bounded) storage->owned_radii.resize(count);
  } catch (const std::bad_alloc&) {
    fail<MemoryError>("the interpreter has no memory for a tensor of {} {} elements", count, name_of(dtype));
  }
  storage->bytes = storage->owned_bytes.data();
  if (mode == Mode::Bounded) storage->radii = storage->owned_radii.data();
  Ints strides = row_major_strides(shape);
  return {std::move(storage), 0, std::move(shape), std::move(strides)};
}

Strided Strided::borrow(DType dtype, Ints shape, const Memory& memory) {
  const std::int64_t count = element_count(shape);
  if (std::ssize(memory.bytes) / size_of(dtype) < count ||
      (!memory.radii.empty() && std::ssize(memory.radii) < count)) {
    fail<ValueError>("an input of {} bytes is too small for {} {} elements", memory.bytes.size(), count,
                     name_of(dtype));
  }
  Storage storage{dtype, memory.bytes.data(), memory.radii.empty() ? nullptr : memory.radii.data()};
  Ints strides = row_major_strides(shape);
  return {std::make_shared<Storage>(std::move(storage)), 0, std::move(shape), std::move(strides)};
}

Strided Strided::expanded(const Ints& extents) const {
  Strided result{storage, offset, extents, Ints(extents.size())};
  if (shape.empty()) return result;
  if (shape.size() != extents.size()) fail<ValueError>("cannot expand {} axes to {}", shape.size(), extents.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (shape[axis] != extents[axis]) fail<ValueError>("the extents {} and {} differ", shape[axis], extents[axis]);
    result.strides[axis] = strides[axis];
  }
  return result;
}

Strided Strided::sliced(const Ints& starts, const Ints& extents, const Ints& steps) const {
  Strided result{storage, offset, extents, strides};
  if (element_count(extents) == 0) return result;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t first = starts.at(axis);
    const std::int64_t last = first + (extents.at(axis) - 1) * steps.at(axis);
    if (std::min(first, last) < 0 || std::max(first, last) >= shape[axis]) {
      fail<IndexError>("elements {} to {} are outside axis {}, of extent {}", first, last, axis, shape[axis]);
    }
    result.offset += first * strides[axis];
    result.strides[axis] *= steps[axis];
  }
  return result;
}

Strided Strided::reshaped(const Ints& extents) const {
  if (element_count(extents) != element_count(shape)) {
    fail<ValueError>("cannot reshape {} elements to {}", element_count(shape), element_count(extents));
  }
  Strided result{storage, offset, extents, Ints(extents.size())};
  if (element_count(shape) == 0) return result;
  // From the last axis on, each new axis is cut from a run of old axes that are evenly spaced.
  std::size_t old = shape.size();
  std::int64_t run = 1;
  std::int64_t stride = 0;
  for (std::size_t axis = extents.size(); axis-- > 0;) {
    while (run % extents[axis] != 0) {
      if (shape[--old] == 1) continue;
      if (run == 1) stride = strides[old];
      if (strides[old] != stride * run) return {};
      run *= shape[old];
    }
    result.strides[axis] = stride;
    stride *= extents[axis];
    run /= extents[axis];
  }
  return result;
}

void for_each_row(const std::vector<const Strided*>& tensors, int threads,
                  const std::function<void(const Row&)>& visit) {
  const Strided& first = *tensors[0];
  const std::int64_t count = element_count(first.shape);
  if (count == 0) return;
  Row origin;
  for (std::size_t t = 0; t < tensors.size(); ++t) origin.start.at(t) = tensors[t]->offset;

  std::size_t split = 0;
  std::int64_t longest = 1;
  for (std::size_t axis = 0; axis < first.shape.size(); ++axis) {
    if (first.strides[axis] != 0 && first.shape[axis] > longest) longest = first.shape[split = axis];
  }
  const std::int64_t parts = std::min<std::int64_t>({threads, longest, count / kElementsWorthAThread});
  if (parts <= 1) return visit_box(tensors, first.shape, origin, visit);

  std::vector<std::future<void>> running;
  for (std::int64_t part = 0; part < parts; ++part) {
    const std::int64_t begin = longest * part / parts;
    Ints shape = first.shape;
    shape[split] = longest * (part + 1) / parts - begin;
    Row row = origin;
    for (std::size_t t = 0; t < tensors.size(); ++t) row.start[t] += begin * tensors[t]->strides[split];
    running.push_back(std::async([&, shape, row] { visit_box(tensors, shape, row, visit); }));
  }
  for (std::future<void>& part : running) part.get();
}

void copy(const Strided& to, const Strided& from, int threads) {
  const Storage& target = *to.storage;
  const Storage& source = *from.storage;
  const bool raw = target.format == source.format && target.radii == nullptr;
  const int size = size_of(source.format);
  for_each_row({&to, &from}, threads, [&](const Row& row) {
    for (std::int64_t i = 0; i < row.length; ++i) {
      if (raw) {
        std::memcpy(target.bytes + row.at(0, i) * size, source.bytes + row.at(1, i) * size, size);
      } else {
        target.set(row.at(0, i), source.get(row.at(1, i)));
      }
    }
  });
}

}  // namespace pellucid::interp
