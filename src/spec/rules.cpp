#include "spec/rules.h"

namespace pellucid::ir::rules {

SpecRule require(std::string name, std::vector<Op> ops, Test holds) {
  return {std::move(name), Pattern(std::move(ops)),
          [holds](const Match& m) { return holds(m.root()) ? Answer::Accept : Answer::Reject; }};
}

SpecRule insist(std::string name, std::vector<Op> ops, Test holds) {
  return {std::move(name), Pattern(std::move(ops)),
          [holds](const Match& m) { return holds(m.root()) ? Answer::Pass : Answer::Reject; }};
}

std::vector<Op> ops_between(Op first, Op last) {
  std::vector<Op> ops;
  for (int op = static_cast<int>(first); op <= static_cast<int>(last); ++op) ops.push_back(static_cast<Op>(op));
  return ops;
}

Rules operator+(Rules first, const Rules& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool takes(const Node& node, std::initializer_list<Test> tests, Test rest) {
  if (node.size() < tests.size()) return false;
  for (std::size_t i = 0; i < node.size(); ++i) {
    if (!(i < tests.size() ? tests.begin()[i] : rest)(node[i])) return false;
  }
  return true;
}

bool takes(const Node& node, std::initializer_list<Test> tests) {
  return node.size() == tests.size() && takes(node, tests, nullptr);
}

bool is_statement(const Node& node) {
  return is_void(node) && !node.is(Op::Tuple) && !node.is(Op::Ring) && !node.is(Op::View);
}

bool is_address(const Node& node) {
  return node.is(Op::Index) || node.is(Op::Element) || (node.is(Op::Cast) && node.size() == 1 && node[0].is(Op::Index));
}

bool is_address_in(const Node& node, Op storage) {
  return node.is(Op::Index) && node.size() > 0 && node[0].is(storage);
}

bool is_value(const Node& node) {
  const Op op = node.op();
  return node.dtype() != DType::Void && !is_address(node) && op != Op::Tile && op != Op::View && op != Op::Local &&
         op != Op::Register && op != Op::Fragment;
}

bool is_shape(const Node& node) {
  return node.is(Op::Tuple) && node.size() <= kMaxRank && takes(node, {}, [](const Node& extent) {
           return is_scalar(extent) && extent.dtype() == DType::Index && extent.max() >= 0;
         });
}

bool is_reduction(const Node& node) {
  const auto* info = argument<ReduceInfo>(node);
  return info != nullptr &&
         (info->op == Op::Add || info->op == Op::Mul || info->op == Op::Max || info->op == Op::Min) &&
         node.size() > 0 && !is_half(node[0].dtype());
}

bool may_be_equal(const Node& a, const Node& b) { return a.min() <= b.max() && b.min() <= a.max(); }

bool may_be_equal(const Nodes& a, const Nodes& b, std::int64_t except) {
  if (a.size() != b.size()) return false;
  for (std::int64_t axis = 0; axis < std::ssize(a); ++axis) {
    if (axis != except && !may_be_equal(a[axis], b[axis])) return false;
  }
  return true;
}

}  // namespace pellucid::ir::rules
