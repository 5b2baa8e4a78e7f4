#include <cmath>

#include "base/lasting.h"
#include "pellucid/spec/stages.h"
#include "spec/rules.h"

namespace pellucid::ir {
namespace rules {
namespace {

constexpr Test is_range = is<Op::Range>;

Rules kernel_rules() {
  return {
      require("a kernel has no if", {Op::If}, [](const Node&) { return false; }),
      require("a kernel is a named group that uses only its own ranges", {Op::Kernel},
              [](const Node& n) {
                return is_void(n) && argument<std::string>(n) != nullptr && takes(n, {is<Op::Group>}, is_range) &&
                       n.ranges() == 0;
              }),
      require("a reduction over ranges keeps its value's type", {Op::Reduce},
              [](const Node& n) {
                return is_reduction(n) && takes(n, {is_scalar}, is_range) && n[0].type() == n.type() &&
                       n.as<ReduceInfo>().axes.empty();
              }),
      require(
          "a scan runs along one range", {Op::Scan},
          [](const Node& n) { return is_reduction(n) && takes(n, {is_scalar, is_range}) && n[0].type() == n.type(); }),
      require("a sort gives the int64 position of an integer key along one range", {Op::Sort},
              [](const Node& n) { return takes(n, {is_whole, is_range}) && n.dtype() == DType::Int64; }),
      require("attention weighs values by scores of the same wide float type", {Op::Attend},
              [](const Node& n) {
                return takes(n, {is_scalar, is_scalar, is_range}) && is_float(n.dtype()) && !is_half(n.dtype()) &&
                       n[0].type() == n.type() && n[1].type() == n.type() &&
                       (argument<std::monostate>(n) != nullptr ||
                        (argument<double>(n) != nullptr && std::isnan(n.as<double>())));
              }),
  };
}

}  // namespace

Rules scalar_code_rules() {
  return {
      insist("a kernel's buffer has one extent", {Op::Param}, [](const Node& n) { return n.rank() == 1; }),
      insist("arithmetic in a kernel takes elements, not tensors", ops_between(Op::Neg, Op::Bitcast),
             [](const Node& n) { return n.rank() == 0; }),
      insist("a kernel does no arithmetic in 16-bit floats", ops_between(Op::Neg, Op::Fma),
             [](const Node& n) { return n.size() == 0 || !is_half(n[0].dtype()); }),
  };
}

Rules loop_nest_rules() {
  return Rules{
             no_vectors(),
             insist("a range has a bit in the set of ranges", {Op::Range},
                    [](const Node& n) { return has_number(n, 0) && n.number() < kMaxRanges; }),
             require("an index check takes an integer, an extent, a gate and the error word", {Op::CheckIndex},
                     [](const Node& n) {
                       return takes(n, {is_whole, is_whole, is_condition, is_address}) && n.dtype() == DType::Index &&
                              n[3].dtype() == DType::Int32;
                     }),
         } +
         scalar_code_rules();
}

}  // namespace rules

const Spec& kernel_spec() {
  using namespace rules;
  return lasting([] {
    return Spec("kernel", kernel_rules() + loop_nest_rules() + movement_rules() + tile_product_rules()) + shared_spec();
  });
}

}  // namespace pellucid::ir
