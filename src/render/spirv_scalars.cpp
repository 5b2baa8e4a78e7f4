#include "render/spirv_scalars.h"

#include <spirv/unified1/GLSL.std.450.h>

#include <bit>
#include <cmath>
#include <limits>

#include "base/fail.h"
#include "pellucid/ir/build.h"
#include "render/spirv_functions.h"
#include "target/vulkan.h"

namespace pellucid::render::spirv {
namespace {

using namespace ir;

bool is_wide(DType dtype) { return dtype == DType::Index || size_of(dtype) == 8; }

Words bits_of(std::uint64_t bits, DType dtype) {
  const auto low = static_cast<std::uint32_t>(bits);
  return is_wide(dtype) ? Words{low, static_cast<std::uint32_t>(bits >> 32)} : Words{low};
}

[[noreturn]] void refuse(const Node& node) {
  fail<InternalError>("{} of {} cannot be rendered as SPIR-V", name_of(node.op()), name_of(node[0].dtype()));
}

}  // namespace

Id Scalars::type(DType dtype) {
  if (dtype == DType::Bool) return module_.bool_type();
  const int bits = is_wide(dtype) ? 64 : 32;
  return is_float(dtype) && !is_half(dtype) ? module_.float_type(bits) : module_.integer_type(bits);
}

Id Scalars::integer(DType dtype, std::int64_t value) { return module_.constant(type(dtype), bits_of(value, dtype)); }

Id Scalars::literal(const Node& constant) {
  const DType dtype = constant.dtype();
  if (dtype == DType::Bool) return module_.truth(constant.number() != 0);
  if (!is_float(dtype)) return integer(dtype, constant.number());
  const double value = constant.as<double>();
  if (is_half(dtype)) return module_.word(half_bits(dtype, value));
  return integer(dtype, is_wide(dtype) ? std::bit_cast<std::int64_t>(value)
                                       : std::bit_cast<std::uint32_t>(static_cast<float>(value)));
}

Id Scalars::select(DType dtype, Id condition, Id a, Id b) {
  return module_.value(spv::OpSelect, type(dtype), {condition, a, b});
}

Id Scalars::wrapped(Id value, DType dtype) {
  const int bits = 8 * size_of(dtype);
  if (bits >= 32) return value;
  return is_signed(dtype) ? on_words(spv::OpBitFieldSExtract, {value, module_.word(0), module_.word(bits)})
                          : on_words(spv::OpBitwiseAnd, {value, module_.word((1 << bits) - 1)});
}

Id Scalars::exact(Id value) {
  module_.decorate(value, spv::DecorationNoContraction);
  return value;
}

Id Scalars::hidden(Id value, DType dtype) {
  Words words = to_words(value, dtype);
  words[0] = on_words(spv::OpBitwiseXor, {words[0], hidden_zero_});
  return from_words(words, dtype);
}

Id Scalars::join(const Words& words) {
  if (words.size() == 1) return words[0];
  const Id vector = module_.vector_type(module_.integer_type(32), static_cast<int>(words.size()));
  return module_.value(spv::OpCompositeConstruct, vector, words);
}

Words Scalars::split(Id joined, int count) {
  if (count == 1) return {joined};
  Words words;
  for (int i = 0; i < count; ++i) words.push_back(on_words(spv::OpCompositeExtract, {joined, static_cast<Id>(i)}));
  return words;
}

Words Scalars::to_words(Id value, DType dtype) {
  if (dtype == DType::Bool) return {convert(value, dtype, DType::UInt32)};
  if (is_wide(dtype))
    return split(module_.value(spv::OpBitcast, module_.vector_type(module_.integer_type(32), 2), {value}), 2);
  if (dtype == DType::Float32) return {on_words(spv::OpBitcast, {value})};
  if (dtype == DType::Int8) return {wrapped(value, DType::UInt8)};
  return {dtype == DType::Int16 ? wrapped(value, DType::UInt16) : value};
}

Id Scalars::from_words(const Words& words, DType dtype) {
  if (is_wide(dtype) || dtype == DType::Float32) return module_.value(spv::OpBitcast, type(dtype), {join(words)});
  const Id value = wrapped(words[0], dtype);
  return dtype == DType::Bool ? convert(value, DType::UInt32, dtype) : value;
}

/// The nodes of the expansion in order, with a Param for each source. None if there is no expansion.
const Nodes& Scalars::expansion(const Node& node) {
  Nodes operands;
  for (const Node& source : node.sources())
    operands.push_back(param(static_cast<int>(operands.size()), source.dtype(), {}));
  const auto [known, fresh] = expansions_.try_emplace(node.with_sources(std::move(operands)));
  if (const Node expanded = fresh ? expansion_of(known->first, target_) : Node())
    known->second = toposort(expanded, [](const Node& each) { return !each.is(Op::Param); });
  return known->second;
}

// Recurses as deep as one function is written in terms of another.
Id Scalars::compute(const Node& node, const Words& sources) {
  const DType operand = node.sources().back().dtype();
  if (node.is(Op::Where)) return select(node.dtype(), sources[0], sources[1], sources[2]);
  if (node.is(Op::Bitcast)) return from_words(to_words(sources[0], operand), node.dtype());
  if (node.is(Op::Narrow)) return compute(cast(node[0], node.dtype()), sources);
  if (is_float(operand) && may_expand(node.op())) {
    NodeMap<Id> values;
    Id last = 0;
    for (const Node& step : expansion(node)) {
      Words given;
      for (const Node& source : step.is(Op::Param) ? Nodes{} : step.sources()) given.push_back(values.at(source));
      last = step.is(Op::Param) ? sources[step.number()] : step.is(Op::Const) ? literal(step) : compute(step, given);
      values.emplace(step, last);
    }
    if (last != 0) return last;
  }
  if (node.is(Op::Cast)) return convert(sources[0], operand, node.dtype());
  if (is_half(operand)) refuse(node);
  if (is_float(operand)) return on_floats(node, sources);
  return operand == DType::Bool ? on_bools(node, sources) : on_integers(node, operand, sources);
}

Id Scalars::on_floats(const Node& node, const Words& sources) {
  const DType dtype = node[0].dtype();
  const auto plain = [&](spv::Op op) { return exact(module_.value(op, type(dtype), sources)); };
  const auto extended = [&](GLSLstd450 instruction) { return module_.extended(instruction, type(dtype), sources); };
  switch (node.op()) {
    case Op::Neg: return plain(spv::OpFNegate);
    case Op::Add: return plain(spv::OpFAdd);
    case Op::Sub: return plain(spv::OpFSub);
    case Op::Mul: return plain(spv::OpFMul);
    case Op::Div:
      if (!has_feature(target_, spirv_feature::kExactDivision)) return plain(spv::OpFDiv);
      // Where lavapipe finds a constant +0, as after unrolling, it makes x / 0 undefined and 0 / x always +0.
      return exact(module_.value(spv::OpFDiv, type(dtype), {hidden(sources[0], dtype), hidden(sources[1], dtype)}));
    case Op::Fma: return exact(extended(GLSLstd450Fma));
    case Op::Floor: return extended(GLSLstd450Floor);
    case Op::Sqrt: return extended(GLSLstd450Sqrt);
    case Op::Exp2: return extended(GLSLstd450Exp2);
    case Op::Mod: return remainder(dtype, sources[0], sources[1]);
    case Op::Lt: return test(spv::OpFOrdLessThan, sources);
    case Op::Le: return test(spv::OpFOrdLessThanEqual, sources);
    case Op::Eq:
      // A driver that promises nothing of NaN takes x == x for true.
      if (sources[0] == sources[1]) return test(spv::OpLogicalNot, {test(spv::OpIsNan, {sources[0]})});
      return test(spv::OpFOrdEqual, sources);
    case Op::Max:
    case Op::Min: {
      const Id wins = test(node.is(Op::Max) ? spv::OpFOrdGreaterThan : spv::OpFOrdLessThan, sources);
      return select(dtype, test(spv::OpLogicalOr, {wins, test(spv::OpIsNan, {sources[0]})}), sources[0], sources[1]);
    }
    default: refuse(node);
  }
}

/// Long division, which is exact where SPIR-V's own remainder is x - y * floor(x / y).
Id Scalars::remainder(DType dtype, Id a, Id b) {
  const Id real = type(dtype);
  const auto number = [&](double value) { return literal(constant(dtype, value)); };
  const auto calculate = [&](spv::Op op, Id x, Id y) { return exact(module_.value(op, real, {x, y})); };
  const auto less = [&](Id x, Id y) { return test(spv::OpFOrdLessThan, {x, y}); };
  const auto at_most = [&](Id x, Id y) { return test(spv::OpFOrdLessThanEqual, {x, y}); };
  const auto read = [&](Id variable) { return module_.value(spv::OpLoad, real, {variable}); };
  const Id infinity = number(std::numeric_limits<double>::infinity());
  const Id dividend = module_.extended(GLSLstd450FAbs, real, {a});
  const Id magnitude = module_.extended(GLSLstd450FAbs, real, {b});
  const Id defined = test(spv::OpLogicalAnd, {less(dividend, infinity), less(number(0), magnitude)});
  // A tiny divisor is scaled up, so that no partial remainder is subnormal.
  const Id tiny = less(magnitude, number(0x1p-60));
  const Id scale = select(dtype, tiny, number(0x1p60), number(1));
  const Id divisor = calculate(spv::OpFMul, magnitude, scale);

  const Id rest = module_.variable(spv::StorageClassFunction, real);
  const Id multiple = module_.variable(spv::StorageClassFunction, real);
  const auto reduce = [&](Id start) {
    module_.effect(spv::OpStore, {rest, start});
    module_.effect(spv::OpStore, {multiple, divisor});
    module_.open_if(test(spv::OpLogicalAnd, {defined, at_most(divisor, start)}));
    module_.open_loop([&] { return at_most(calculate(spv::OpFMul, read(multiple), number(2)), start); });
    module_.effect(spv::OpStore, {multiple, calculate(spv::OpFMul, read(multiple), number(2))});
    module_.close_loop();
    module_.open_loop([&] { return at_most(divisor, read(multiple)); });
    const Id reduced = calculate(spv::OpFSub, read(rest), read(multiple));
    module_.effect(spv::OpStore, {rest, select(dtype, at_most(read(multiple), read(rest)), reduced, read(rest))});
    module_.effect(spv::OpStore, {multiple, calculate(spv::OpFMul, read(multiple), number(0.5))});
    module_.close_loop();
    module_.close_if();
    return read(rest);
  };
  const Id left = reduce(calculate(spv::OpFMul, reduce(dividend), scale));

  const Id negative = less(b, number(0));
  const Id signs_differ = test(spv::OpLogicalNotEqual, {less(a, number(0)), negative});
  const Id turns = test(spv::OpLogicalAnd, {signs_differ, less(number(0), left)});
  const Id size = calculate(spv::OpFMul, select(dtype, turns, calculate(spv::OpFSub, divisor, left), left),
                            select(dtype, tiny, number(0x1p-60), number(1)));
  const Id result = select(dtype, negative, exact(module_.value(spv::OpFNegate, real, {size})), size);
  return select(dtype, defined, result, number(std::numeric_limits<double>::quiet_NaN()));
}

Id Scalars::on_bools(const Node& node, Words sources) {
  switch (node.op()) {
    case Op::And:
    case Op::Min: return test(spv::OpLogicalAnd, sources);
    case Op::Or:
    case Op::Max: return test(spv::OpLogicalOr, sources);
    case Op::Xor: return test(spv::OpLogicalNotEqual, sources);
    case Op::Eq: return test(spv::OpLogicalEqual, sources);
    default: break;
  }
  for (Id& source : sources) source = convert(source, DType::Bool, DType::UInt32);
  const Id result = on_integers(node, DType::UInt32, sources);
  return is_comparison(node.op()) ? result : convert(result, DType::UInt32, DType::Bool);
}

Id Scalars::on_integers(const Node& node, DType dtype, const Words& sources) {
  const bool sign = is_signed(dtype);
  const auto plain = [&](spv::Op op) { return module_.value(op, type(dtype), sources); };
  const auto wrapping = [&](spv::Op op) {
    const Id result = plain(op);
    if (node.bounds() == bounds_of(node.dtype())) return wrapped(result, dtype);
    if (sign) module_.decorate(result, spv::DecorationNoSignedWrap);
    return result;
  };
  switch (node.op()) {
    case Op::Floor: return sources[0];
    case Op::Neg: return wrapping(spv::OpSNegate);
    case Op::Add: return wrapping(spv::OpIAdd);
    case Op::Sub: return wrapping(spv::OpISub);
    case Op::Mul: return wrapping(spv::OpIMul);
    case Op::Fma: {
      const Id product = module_.value(spv::OpIMul, type(dtype), {sources[0], sources[1]});
      return wrapped(module_.value(spv::OpIAdd, type(dtype), {product, sources[2]}), dtype);
    }
    case Op::FloorDiv:
    case Op::Mod: return divide(node, dtype, sources[0], sources[1]);
    case Op::Max: return module_.extended(sign ? GLSLstd450SMax : GLSLstd450UMax, type(dtype), sources);
    case Op::Min: return module_.extended(sign ? GLSLstd450SMin : GLSLstd450UMin, type(dtype), sources);
    case Op::And: return plain(spv::OpBitwiseAnd);
    case Op::Or: return plain(spv::OpBitwiseOr);
    case Op::Xor: return plain(spv::OpBitwiseXor);
    case Op::Shl:
    case Op::Shr: return shift(node, dtype, sources[0], sources[1]);
    case Op::Lt: return test(sign ? spv::OpSLessThan : spv::OpULessThan, sources);
    case Op::Le: return test(sign ? spv::OpSLessThanEqual : spv::OpULessThanEqual, sources);
    case Op::Eq: return test(spv::OpIEqual, sources);
    default: refuse(node);
  }
}

/// Divides magnitudes only: Vulkan leaves the remainder of a negative number undefined.
Id Scalars::divide(const Node& node, DType dtype, Id a, Id b) {
  const auto calculate = [&](spv::Op op, Words operands) {
    return module_.value(op, type(dtype), std::move(operands));
  };
  const bool quotient = node.is(Op::FloorDiv);
  const Id zero = integer(dtype, 0);
  const Id one = integer(dtype, 1);
  const bool positive = node[1].min() > 0;
  if (const auto divisor = integer_of(node[1]); positive && divisor && std::has_single_bit<std::uint64_t>(*divisor)) {
    if (!quotient) return calculate(spv::OpBitwiseAnd, {a, integer(dtype, *divisor - 1)});
    return calculate(is_signed(dtype) && node[0].min() < 0 ? spv::OpShiftRightArithmetic : spv::OpShiftRightLogical,
                     {a, module_.word(std::countr_zero<std::uint64_t>(*divisor))});
  }
  const Id by_zero = positive ? 0 : test(spv::OpIEqual, {b, zero});
  if (!positive) b = select(dtype, by_zero, one, b);

  Id result = 0;
  if (!is_signed(dtype) || (node[0].min() >= 0 && node[1].min() >= 0)) {
    result = calculate(quotient ? spv::OpUDiv : spv::OpUMod, {a, b});
  } else {
    const auto is_negative = [&](Id x) { return test(spv::OpSLessThan, {x, zero}); };
    const auto magnitude = [&](Id x) { return select(dtype, is_negative(x), calculate(spv::OpISub, {zero, x}), x); };
    const Id size = calculate(spv::OpUDiv, {magnitude(a), magnitude(b)});
    const Id negated = calculate(spv::OpISub, {zero, size});
    const Id divides = test(spv::OpIEqual, {calculate(spv::OpIMul, {negated, b}), a});
    const Id floored = select(dtype, test(spv::OpLogicalNotEqual, {is_negative(a), is_negative(b)}),
                              select(dtype, divides, negated, calculate(spv::OpISub, {negated, one})), size);
    result = quotient ? wrapped(floored, dtype) : calculate(spv::OpISub, {a, calculate(spv::OpIMul, {floored, b})});
  }
  return positive ? result : select(dtype, by_zero, zero, result);
}

Id Scalars::shift(const Node& node, DType dtype, Id a, Id count) {
  const int bits = 8 * size_of(dtype);
  const bool keeps_sign = node.is(Op::Shr) && is_signed(dtype);
  const auto by = [&](Id places) {
    if (node.is(Op::Shl)) return wrapped(module_.value(spv::OpShiftLeftLogical, type(dtype), {a, places}), dtype);
    return module_.value(keeps_sign ? spv::OpShiftRightArithmetic : spv::OpShiftRightLogical, type(dtype), {a, places});
  };
  if (node[1].bounds().within({0, bits - 1})) return by(count);
  const Id inside = test(spv::OpULessThan, {count, integer(dtype, bits)});
  const Id shifted = by(select(dtype, inside, count, integer(dtype, bits - 1)));
  return keeps_sign ? shifted : select(dtype, inside, shifted, integer(dtype, 0));
}

Id Scalars::convert(Id value, DType from, DType to) {
  if (from == to) return value;
  if (from == DType::Float16 && to == DType::Float32) return widen_float16(value);
  if (is_half(from) || is_half(to))
    fail<InternalError>("lowering left a cast from {} to {}", name_of(from), name_of(to));
  if (from == DType::Bool) return select(to, value, literal(constant(to, 1)), literal(constant(to, 0)));
  if (to == DType::Bool)
    return test(is_float(from) ? spv::OpFUnordNotEqual : spv::OpINotEqual, {value, literal(constant(from, 0))});
  const auto by = [&](spv::Op op) { return module_.value(op, type(to), {value}); };
  if (is_float(from)) return is_float(to) ? exact(by(spv::OpFConvert)) : truncate(value, from, to);
  if (is_float(to)) return by(is_signed(from) ? spv::OpConvertSToF : spv::OpConvertUToF);
  return wrapped(is_wide(from) == is_wide(to) ? value : by(is_signed(from) ? spv::OpSConvert : spv::OpUConvert), to);
}

Id Scalars::widen_float16(Id value) {
  const Id half = module_.float_type(16);
  const Id pair = module_.value(spv::OpBitcast, module_.vector_type(half, 2), {value});
  const Id low = module_.value(spv::OpCompositeExtract, half, {pair, 0});
  return exact(module_.value(spv::OpFConvert, type(DType::Float32), {low}));
}

Id Scalars::truncate(Id value, DType from, DType to) {
  const double limit = std::ldexp(1.0, 8 * size_of(to) - (is_signed(to) ? 1 : 0));
  const Id high = test(spv::OpFOrdGreaterThanEqual, {value, literal(constant(from, limit))});
  const Id low = test(spv::OpFOrdLessThanEqual, {value, literal(constant(from, is_signed(to) ? -limit : 0))});
  const Id outside = test(spv::OpLogicalOr, {test(spv::OpLogicalOr, {high, low}), test(spv::OpIsNan, {value})});
  const Id inside = module_.value(is_signed(to) ? spv::OpConvertFToS : spv::OpConvertFToU, type(to),
                                  {select(from, outside, literal(constant(from, 0)), value)});
  return select(to, high, literal(identity_of(Op::Min, to)),
                select(to, low, literal(identity_of(Op::Max, to)), inside));
}

}  // namespace pellucid::render::spirv
