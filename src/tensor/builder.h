#pragma once

#include <string_view>

#include "ops/promotion.h"
#include "tensor/cell.h"

namespace pellucid {

/// Carries one op from its tensors to nodes and back. It sees to all that an op inherits from its operands: the
/// device, the numerics policy, the depth, and being a number.
class Builder {
 public:
  /// A `device` with a name is that of the result.
  explicit Builder(std::string_view op, const std::string& device = {});

  /// An operand that stays a number if it is one.
  ops::Value value(const Tensor& x);
  /// An operand, where a number is a tensor without axes.
  ir::Node node(const Tensor& x);
  /// Null for a tensor that holds nothing.
  ir::Node optional(const Tensor& x) { return x.defined() ? node(x) : ir::Node(); }
  /// The operands, converted to the type that they meet in.
  ir::Nodes promoted(const Tensors& tensors);

  [[nodiscard]] Tensor tensor(ir::Node result) const;
  /// The same, but a number if all operands were.
  [[nodiscard]] Tensor tensor_or_number(ir::Node result) const;

 private:
  std::string_view op_;
  std::string owner_;  ///< Of an operand, while a function is captured.
  Contents result_;
  bool numbers_only_ = true;
};

/// An op of one tensor: `build` gets its node.
template <class Build>
Tensor map_node(std::string_view op, const Tensor& x, const Build& build) {
  Builder builder(op);
  return builder.tensor(build(builder.node(x)));
}

Tensor map_elements(std::string_view op, ops::Domain domain, std::initializer_list<const Tensor*> operands,
                    const ops::Definition& definition);

/// An operand of a product, rounded as this thread's autocast asks. Null stays null.
ir::Node autocast_operand(const ir::Node& x);

/// Refuses the types that exist only inside the compiler.
void check_dtype(std::string_view op, DType dtype);

ir::Nodes nodes_of(const Shape& shape);
Shape shape_of(const ir::Nodes& extents);

/// The policy that gives only the permissions that both give.
Numerics strictest(const Numerics& a, const Numerics& b);

}  // namespace pellucid
