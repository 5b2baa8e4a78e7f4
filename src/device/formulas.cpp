#include "device/formulas.h"

#include "base/fail.h"

namespace pellucid {

Formulas::Formulas(const ir::Nodes& symbols) : initial_(symbols.size()) {
  for (std::uint32_t i = 0; i < symbols.size(); ++i) places_.emplace(symbols[i], i);
}

std::uint32_t Formulas::add_symbol(const ir::Node& symbol) {
  const auto [entry, added] = places_.emplace(symbol, static_cast<std::uint32_t>(initial_.size()));
  if (added) initial_.emplace_back();
  return entry->second;
}

std::uint32_t Formulas::add(const ir::Node& expression) {
  for (const ir::Node& node : ir::toposort(expression, [&](const ir::Node& each) { return !places_.contains(each); })) {
    if (places_.contains(node)) continue;
    const auto place = static_cast<std::uint32_t>(initial_.size());
    if (ir::is_arithmetic(node.op())) {
      Step step{node.op(), node.dtype(), node.sources().back().dtype(), static_cast<std::uint8_t>(node.size()), place,
                {}};
      for (std::size_t i = 0; i < node.size(); ++i) step.sources.at(i) = places_.at(node[i]);
      steps_.push_back(step);
    } else if (!node.is(ir::Op::Const)) {
      fail<InternalError>("a size depends on '{}', which the call gives no value for",
                          node.is(ir::Op::Symbol) ? node.as<ir::SymbolInfo>().name : name_of(node.op()));
    }
    initial_.push_back(node.is(ir::Op::Const) ? ir::scalar_of(node) : ir::Scalar{});
    places_.emplace(node, place);
  }
  return places_.at(expression);
}

void Formulas::evaluate(Values& values) const {
  for (const Step& step : steps_) {
    const std::array sources{values[step.sources[0]], values[step.sources[1]], values[step.sources[2]]};
    std::int64_t& result = values[step.result].bits;
    bool overflow = false;
    if (step.type == DType::Index && step.op == ir::Op::Add) {
      overflow = __builtin_add_overflow(sources[0].bits, sources[1].bits, &result);
    } else if (step.type == DType::Index && step.op == ir::Op::Mul) {
      overflow = __builtin_mul_overflow(sources[0].bits, sources[1].bits, &result);
    } else {
      result = ir::compute(step.op, step.type, step.operand, {sources.data(), step.count}).bits;
    }
    if (overflow) fail<ValueError>("the sizes of this call are too large: one does not fit 64 bits");
  }
}

ir::Scalar checked_value(const ir::Node& symbol, const ir::Bindings& bindings) {
  const auto& info = symbol.as<ir::SymbolInfo>();
  const auto found = bindings.find(info.name);
  if (found == bindings.end()) fail<ValueError>("the call gives no value for {}", info.name);
  if (is_float(symbol.dtype())) return ir::Scalar::of(round_to(symbol.dtype(), found->second.real()));

  const std::int64_t value = found->second.integer();
  if (value < info.min || value > info.max) {
    fail<ValueError>("{} is {}, outside its bounds of {} to {}", info.name, value, info.min, info.max);
  }
  if (info.multiple_of > 1 && value % info.multiple_of != 0) {
    fail<ValueError>("{} is {}, which is not a multiple of {}", info.name, value, info.multiple_of);
  }
  return found->second;
}

}  // namespace pellucid
