#include "pellucid/tensor/size.h"

#include "base/fail.h"
#include "pellucid/symbolic/simplify.h"
#include "tensor/builder.h"

namespace pellucid {

Size::Size(const ir::Node& expression) {
  const ir::Node simple = expression.size() == 0 ? expression : ir::simplify(expression);
  if (const auto value = ir::integer_of(simple)) {
    value_ = *value;
  } else {
    expression_ = simple;
  }
}

std::int64_t Size::value() const {
  if (!expression_) return value_;
  fail<ValueError>(
      "the size {} is known only at run time, but a constant is needed. Make that argument of the jitted function "
      "static.",
      to_string(*this));
}

ir::Node Size::node() const { return expression_ ? expression_ : ir::index(value_); }

Size Size::combine(ir::Op op, const Size& a, const Size& b) {
  if ((op == ir::Op::FloorDiv || op == ir::Op::Mod) && b == 0) fail<ValueError>("a size is divided by 0");
  return Size(ir::binary(op, a.node(), b.node()));
}

std::string to_string(const Size& size) { return ops::describe(size.node()); }

std::string to_string(const Shape& shape) { return ops::describe(nodes_of(shape)); }

}  // namespace pellucid
