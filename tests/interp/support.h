#pragma once

#include <optional>
#include <vector>

#include "pellucid/interp/interp.h"
#include "pellucid/ir/build.h"

namespace pellucid::interp {

using Reals = std::vector<double>;

/// Host memory that is filled and read as real numbers, whatever its type.
struct Data {
  DType dtype;
  std::vector<std::byte> bytes;
  std::vector<double> radii;
  bool initialized = true;

  Data(DType dtype, const Reals& values) : dtype(dtype), bytes(values.size() * size_of(dtype)) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const ir::Scalar value = ir::Scalar::of(values[i]);
      ir::write_scalar(dtype, ir::compute(ir::Op::Cast, dtype, DType::Float64, {&value, 1}),
                       &bytes[i * size_of(dtype)]);
    }
  }
  Data(const Array& array) : dtype(array.dtype), bytes(array.bytes), radii(array.radii) {}

  static Data unwritten(DType dtype, std::size_t count) {
    Data data(dtype, Reals(count, 77));
    data.initialized = false;
    return data;
  }

  operator Memory() { return {bytes, initialized, radii}; }

  [[nodiscard]] Reals reals() const {
    Reals values;
    for (std::size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
      const ir::Scalar value = ir::read_scalar(dtype, &bytes[at]);
      values.push_back(is_float(dtype) ? value.real() : static_cast<double>(value.integer()));
    }
    return values;
  }
};

using Buffers = std::vector<Memory>;

/// Seeded integers from -limit to limit, whose sums are exact in any order.
inline Reals small_integers(std::size_t count, int limit, std::uint64_t seed) {
  Reals values(count);
  for (double& value : values) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    value = static_cast<double>((seed >> 33) % (2 * limit + 1)) - limit;
  }
  return values;
}

template <class Run>
std::optional<Fault> fault_of(const Run& run) {
  try {
    run();
  } catch (const Fault& fault) {
    return fault;
  }
  return std::nullopt;
}

}  // namespace pellucid::interp
