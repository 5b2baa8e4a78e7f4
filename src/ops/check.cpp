#include "ops/check.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

thread_local Assumptions* collector = nullptr;

std::string describe_one(const Node& node, const ir::NodeMap<std::string>& texts) {
  if (const auto value = ir::integer_of(node)) return std::to_string(*value);
  if (node.is(Op::Symbol)) return node.as<ir::SymbolInfo>().name;
  if (node.size() != 2) return std::string(ir::name_of(node.op()));
  const std::string& a = texts.at(node[0]);
  const std::string& b = texts.at(node[1]);
  const auto factor = [&](std::size_t i) {
    return node[i].size() == 0 || node[i].is(Op::Mul) ? texts.at(node[i]) : "(" + texts.at(node[i]) + ")";
  };
  switch (node.op()) {
    case Op::Add: return b.starts_with('-') ? a + " - " + b.substr(1) : a + " + " + b;
    case Op::Mul: return b == "-1" ? "-" + factor(0) : factor(0) + " * " + factor(1);
    case Op::FloorDiv: return factor(0) + " // " + factor(1);
    case Op::Mod: return factor(0) + " % " + factor(1);
    default: return fmt::format("{}({}, {})", ir::name_of(node.op()), a, b);
  }
}

}  // namespace

std::string describe(const Node& extent) {
  ir::NodeMap<std::string> texts;
  for (const Node& node : ir::toposort(extent)) texts.emplace(node, describe_one(node, texts));
  return texts.at(extent);
}

std::string describe(const Nodes& shape) {
  std::string text;
  for (const Node& extent : shape) text += (text.empty() ? "" : ", ") + describe(extent);
  return "[" + text + "]";
}

void Assumption::raise(std::string_view detail) const {
  if (error == Error::Index) fail<IndexError>("{}{}", message, detail);
  fail<ValueError>("{}{}", message, detail);
}

Assumptions::Assumptions() : outer_(std::exchange(collector, this)) {}

Assumptions::~Assumptions() { collector = outer_; }

void require(const Node& condition, const std::function<std::string()>& message, Assumption::Error error) {
  if (condition.min() == 1 || ir::provable(condition)) return;
  const Assumption assumption{ir::simplify(condition), message(), error};
  if (assumption.condition.max() == 0) assumption.raise();
  if (collector == nullptr) assumption.raise(". A run-time size has no value outside its jitted function.");
  const auto same = [&](const Assumption& other) { return other.condition == assumption.condition; };
  if (std::ranges::none_of(collector->list, same)) collector->list.push_back(assumption);
}

bool agree(std::string_view op, const Node& a, const Node& b) {
  if (a == b) return true;
  if (a.is(Op::Const) || b.is(Op::Const)) return false;
  const Node equal = ir::eq(ir::simplify(a - b), 0);
  if (equal.max() == 0) return false;
  require(equal, [&] { return fmt::format("{}: the extents {} and {} must be equal", op, describe(a), describe(b)); });
  return true;
}

void check_shape(std::string_view op, const Nodes& shape) {
  if (shape.size() > ir::kMaxRank) {
    fail<ValueError>("{}: {} axes are more than the {} that a tensor may have", op, shape.size(), ir::kMaxRank);
  }
  // Leaves room for the size in bytes, and for the strides of a shape that has an extent of 0.
  std::int64_t bytes = 8;
  for (const Node& extent : shape) {
    if (extent.min() < 0) {
      require(ir::le(0, extent), [&] { return fmt::format("{}: {} has a negative extent", op, describe(shape)); });
    }
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent.min(), 1), &bytes)) {
      fail<ValueError>("{}: {} has too many elements", op, describe(shape));
    }
  }
}

int normal_axis(std::string_view op, std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail<IndexError>("{}: axis {} is out of range for {} axes", op, axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Ints normal_axes(std::string_view op, const AxisList& axes, int rank) {
  Ints result;
  if (!axes) {
    result.resize(rank);
    std::iota(result.begin(), result.end(), 0);
    return result;
  }
  for (const int given : *axes) {
    const int axis = normal_axis(op, given, rank);
    if (std::ranges::count(result, axis) != 0) fail<ValueError>("{}: axis {} is given twice", op, axis);
    result.push_back(axis);
  }
  return result;
}

}  // namespace pellucid::ops
