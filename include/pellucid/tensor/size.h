#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <vector>

#include "pellucid/ir/node.h"

namespace pellucid {

/// An extent or a position: a constant or, inside a jitted function, an expression over run-time integers.
class Size {
 public:
  Size() = default;
  Size(std::integral auto value) : value_(static_cast<std::int64_t>(value)) {}
  /// Takes an index expression, and simplifies it.
  explicit Size(const ir::Node& expression);

  [[nodiscard]] bool is_constant() const { return !expression_; }
  /// The constant. Throws ValueError for a size that is known only at run time.
  [[nodiscard]] std::int64_t value() const;
  [[nodiscard]] std::int64_t min() const { return expression_ ? expression_.min() : value_; }
  [[nodiscard]] std::int64_t max() const { return expression_ ? expression_.max() : value_; }
  [[nodiscard]] ir::Node node() const;

  /// Whether the two are equal for every value of their run-time integers.
  bool operator==(const Size&) const = default;

  friend Size operator+(const Size& a, const Size& b) { return combine(ir::Op::Add, a, b); }
  friend Size operator-(const Size& a, const Size& b) { return combine(ir::Op::Sub, a, b); }
  friend Size operator*(const Size& a, const Size& b) { return combine(ir::Op::Mul, a, b); }
  /// Rounds down. The remainder takes the divisor's sign.
  friend Size operator/(const Size& a, const Size& b) { return combine(ir::Op::FloorDiv, a, b); }
  friend Size operator%(const Size& a, const Size& b) { return combine(ir::Op::Mod, a, b); }
  friend Size operator-(const Size& a) { return combine(ir::Op::Sub, 0, a); }
  [[nodiscard]] Size at_least(const Size& other) const { return combine(ir::Op::Max, *this, other); }
  [[nodiscard]] Size at_most(const Size& other) const { return combine(ir::Op::Min, *this, other); }

 private:
  static Size combine(ir::Op op, const Size& a, const Size& b);

  std::int64_t value_ = 0;
  ir::Node expression_;
};

using Shape = std::vector<Size>;

/// Such as "seq + 1" and "[2, seq, 768]".
std::string to_string(const Size& size);
std::string to_string(const Shape& shape);

/// Names a size that may change from call to call of a jitted function. Sizes with one name must be equal. One capture
/// serves every value, except that an empty axis has its own.
struct Dim {
  std::string name;
  std::int64_t min = 0;
  std::int64_t max = INT32_MAX;
  std::int64_t multiple_of = 1;
};

}  // namespace pellucid
