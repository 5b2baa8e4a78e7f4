#include "lower/math.h"

#include <limits>
#include <numbers>

#include "base/lasting.h"
#include "pellucid/ir/build.h"

namespace pellucid::lower {
namespace {

using namespace ir;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::int64_t kSignBit = 0x80000000;
/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr double kLn2High = 0.693359375;
constexpr double kLn2Low = std::numbers::ln2 - kLn2High;

Node real(double value) { return constant(DType::Float32, value); }
Node word(std::int64_t value) { return constant(DType::UInt32, value); }
Node bits(const Node& x) { return bitcast(x, DType::UInt32); }
Node from_bits(const Node& x) { return bitcast(x, DType::Float32); }
Node magnitude(const Node& x) { return from_bits(bits(x) & (kSignBit - 1)); }
Node with_sign_of(const Node& positive, const Node& x) { return from_bits(bits(positive) | (bits(x) & kSignBit)); }
Node exp(const Node& x) { return apply(Op::Exp, {x}); }

/// Coefficients are listed from the constant up. Those below are minimax fits on the stated interval.
Node polynomial(const Node& x, std::initializer_list<double> coefficients) {
  Node sum;
  for (auto at = std::rbegin(coefficients); at != std::rend(coefficients); ++at)
    sum = sum ? fma(sum, x, real(*at)) : real(*at);
  return sum;
}

Node expand_exp(const Node& x) {
  // Results that underflow are selected rather than computed, since some processors are slow on subnormals.
  const Node vanishes = lt(x, -104.0);
  const Node bounded = where(vanishes, real(0), where(lt(89.0, x), real(89), x));
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Node shifted = fma(bounded, real(std::numbers::log2e), real(0x1.8p23));
  const Node n = shifted - 0x1.8p23;
  const Node r = fma(n, real(-kLn2Low), fma(n, real(-kLn2High), bounded));  // |r| <= ln(2) / 2
  const Node power = fma(r * r, polynomial(r, {0.5, 0.166665187, 0.0416662053, 0.00836890842, 0.00139505218}), r) + 1;
  // 2^n is applied in two halves, so that each is a normal number.
  const Node exponents = bits(shifted) - (0x4b400000 - 2 * 127);
  const Node half = exponents >> 1;
  return where(vanishes, real(0), power * from_bits(half << 23) * from_bits((exponents - half) << 23));
}

Node expand_log(const Node& x) {
  constexpr std::int64_t kRootHalf = 0x3f3504f3;
  const Node subnormal = lt(x, 0x1p-126);
  const Node offset = bits(where(subnormal, x * 0x1p23, x)) - kRootHalf;
  const Node exponent = cast(bitcast(offset, DType::Int32) >> 23, DType::Float32) - where(subnormal, real(23), real(0));
  const Node f = from_bits((offset & 0x7fffff) + kRootHalf) - 1;
  const Node s = f / (f + 2);  // log(1 + f) = 2 atanh(s), with s * s <= 0.0295
  const Node z = s * s;
  const Node fraction = fma(s, fma(z, polynomial(z, {0.666667771, 0.399774433, 0.298745997}), -f), f);
  const Node value = fma(exponent, real(kLn2High), fma(exponent, real(kLn2Low), fraction));
  const Node special =
      where(eq(x, 0), real(-kInfinity), where(lt(x, 0), real(std::numeric_limits<double>::quiet_NaN()), x));
  return where(lt(0, x) & lt(x, kInfinity), value, special);
}

Node expand_tanh(const Node& x) {
  const Node a = magnitude(x);
  const Node s = a * a;
  const Node near =
      fma(a * s, polynomial(s, {-0.333332839, 0.133314912, -0.0537434953, 0.020650579, -0.00571703655}), a);
  return with_sign_of(where(lt(a, 0.625), near, 1 - 2 / (exp(a + a) + 1)), x);
}

Node expand_erf(const Node& x) {
  const Node a = magnitude(x);
  const Node near = fma(a,
                        polynomial(a * a, {0.12837917, -0.376126271, 0.112836002, -0.0268544446, 0.00518953534,
                                           -0.000802084129, 7.88911956e-05}),
                        a);
  const Node log_erfc = polynomial(
      where(lt(4, a), real(4), a) - 1,
      {-1.84960552, -2.63896615, -0.843127526, -0.0414586423, 0.00981068271, -0.00176051555, 0.000166681008});
  return with_sign_of(where(lt(a, 1), near, 1 - exp(log_erfc)), x);
}

/// Rounds towards zero and sets the last bit if that was inexact, so that one more rounding is still correct.
Node round_to_odd(const Node& wide) {
  const Node nearest = cast(wide, DType::Float32);
  const Node back = cast(nearest, DType::Float64);
  const Node overshot = (lt(0, wide) & lt(wide, back)) | (lt(wide, 0) & lt(back, wide));
  return where(lt(back, wide) | lt(wide, back), from_bits((bits(nearest) - cast(overshot, DType::UInt32)) | 1),
               nearest);
}

/// The same for an integer, without float64: on ever coarser grids, each of which leaves ten bits or more.
Node integer_to_odd(Node x) {
  const DType dtype = x.dtype() == DType::Index ? DType::Int64 : x.dtype();
  x = cast(x, dtype);
  for (int dropped = 12; dropped + 10 < 8 * size_of(dtype); dropped += 14) {
    const std::int64_t unit = std::int64_t{1} << dropped;
    const Node large = is_signed(dtype) ? le(unit << 10, x) | lt(x, -(unit << 10)) : le(unit << 10, x);
    x = where(large & logical_not(eq(x & (unit - 1), 0)), (x & -unit) | unit, x);
  }
  return cast(x, DType::Float32);
}

Node half_word(const Node& half) { return cast(bitcast(half, DType::UInt16), DType::UInt32); }

Node widen_float16(const Node& half) {
  const Node rest = (half_word(half) & 0x7fff) << 13;
  const Node normal = rest + where(le(0x0f800000, rest), word(224 << 23), word(112 << 23));
  const Node subnormal = from_bits(rest + (113 << 23)) - 0x1p-14;
  return from_bits(where(lt(rest, 1 << 23), bits(subnormal), normal) | (half_word(half) & 0x8000) << 16);
}

Node round_to_bfloat16(const Node& x) {
  return where(eq(x, x), (bits(x) + 0x7fff + (bits(x) >> 16 & 1)) >> 16, word(0x7fc0));
}

Node round_to_float16(const Node& x) {
  const Node a = magnitude(x);
  const Node normal = (bits(a) + (0xfff - (112 << 23)) + (bits(a) >> 13 & 1)) >> 13;
  // The last place of 0.5 is that of a subnormal float16, so the addition does the rounding.
  const Node subnormal = bits(a + 0.5) - 0x3f000000;
  const Node special = where(eq(a, a), word(0x7c00), word(0x7e00));
  return where(lt(a, 0x1p-14), subnormal, where(lt(a, 0x1p16), normal, special)) | (bits(x) >> 16 & 0x8000);
}

Pattern operand(std::vector<DType> dtypes) { return Pattern::variable(0).of(std::move(dtypes)); }
Pattern cast_of(const Pattern& source, std::vector<DType> to) { return Pattern(Op::Cast, {source}).of(std::move(to)); }

Rule unary(std::string name, const Pattern& pattern, Fidelity fidelity,
           const std::function<Node(const Node&)>& replace) {
  return {std::move(name), pattern, fidelity, [=](const Match& m) { return replace(m.root()[0]); }};
}

}  // namespace

const RuleSet& half_route_rules() {
  using enum DType;
  const auto through = [](const std::function<Node(const Node&)>& step) {
    return [=](const Match& m) { return cast(step(m.root()[0]), m.root().dtype()); };
  };
  const auto as = [&](DType dtype) { return through([=](const Node& x) { return cast(x, dtype); }); };
  return lasting([&] {
    return RuleSet({
        {"half-from-float64", cast_of(operand({Float64}), {Float16, BFloat16}), Fidelity::Exact, through(round_to_odd)},
        {"half-from-short-integer", cast_of(operand({Bool, Int8, Int16, UInt8, UInt16}), {Float16, BFloat16}),
         Fidelity::Exact, as(Float32)},
        {"half-from-long-integer", cast_of(operand({Int32, Int64, UInt32, UInt64, Index}), {Float16, BFloat16}),
         Fidelity::Rounding, as(Float64)},
    });
  });
}

const RuleSet& single_route_rules() {
  using enum DType;
  return lasting([&] {
    return RuleSet({
        {"half-from-long-integer-in-float32",
         cast_of(operand({Int32, Int64, UInt32, UInt64, Index}), {Float16, BFloat16}), Fidelity::Rounding,
         [](const Match& m) { return cast(integer_to_odd(m.root()[0]), m.root().dtype()); }},
    });
  });
}

const RuleSet& half_conversion_rules() {
  using enum DType;
  const auto packed = [](DType half, Node (*round)(const Node&)) {
    return [=](const Node& x) { return bitcast(cast(round(x), UInt16), half); };
  };
  return lasting([&] {
    return RuleSet({
        unary("widen-bfloat16", cast_of(operand({BFloat16}), {Float32}), Fidelity::Exact,
              [](const Node& x) { return from_bits(half_word(x) << 16); }),
        unary("widen-float16", cast_of(operand({Float16}), {Float32}), Fidelity::Exact, widen_float16),
        unary("round-to-bfloat16", cast_of(operand({Float32}), {BFloat16}), Fidelity::Exact,
              packed(BFloat16, round_to_bfloat16)),
        unary("round-to-float16", cast_of(operand({Float32}), {Float16}), Fidelity::Exact,
              packed(Float16, round_to_float16)),
    });
  });
}

const RuleSet& polynomial_rules() {
  const Pattern x = operand({DType::Float32});
  return lasting([&] {
    return RuleSet({
        unary("exp-polynomial", Pattern(Op::Exp, {x}), Fidelity::Rounding, expand_exp),
        unary("log-polynomial", Pattern(Op::Log, {x}), Fidelity::Rounding, expand_log),
        unary("tanh-polynomial", Pattern(Op::Tanh, {x}), Fidelity::Rounding, expand_tanh),
        unary("erf-polynomial", Pattern(Op::Erf, {x}), Fidelity::Rounding, expand_erf),
    });
  });
}

const RuleSet& approximation_rules() {
  const Pattern x = operand({DType::Float32});
  const auto rough = [](const Match& m) { return std::holds_alternative<Accuracy>(m.root().argument()); };
  return lasting([&] {
    return RuleSet({
        {"rough-exp", Pattern(Op::Exp, {x}), Fidelity::Rounding,
         [=](const Match& m) {  // The approximation gives no subnormals, which bfloat16 has, but the square of its root
                                // does.
           const Node root = apply(Op::Exp2, {m[x] * (std::numbers::log2e / 2)}, Accuracy::Half);
           return rough(m) ? root * root : keep;
         }},
        {"rough-erf", Pattern(Op::Erf, {x}), Fidelity::Rounding,
         [=](const Match& m) {
           const Node slope = polynomial(minimum(m[x] * m[x], 12.25), {1.12814259, 0.10408429, -0.00178828806});
           return rough(m) ? apply(Op::Tanh, {m[x] * slope}, Accuracy::Half) : keep;
         }},
    });
  });
}

}  // namespace pellucid::lower
