#include "render/spirv_functions.h"

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/lasting.h"
#include "lower/math.h"
#include "pellucid/ir/build.h"
#include "target/vulkan.h"

namespace pellucid::render::spirv {
namespace {

using namespace ir;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// 2 / pi in digits of 14 bits, so that a sum of five products of digits fits a word.
constexpr int kDigitBits = 14;
constexpr int kDigitMask = (1 << kDigitBits) - 1;
constexpr std::array kTwoOverPi{
    10430, 6198,  14649, 1045,  2687,  629,   8007,  13620, 14192, 3510,  2646,  6460, 4324,  1055, 14661, 9131,  14254,
    15446, 1756,  9326,  3728,  9437,  2944,  1609,  3002,  8349,  1608,  7422,  1914, 12747, 1190, 10046, 14880, 9055,
    5306,  15172, 8506,  6599,  154,   13407, 8080,  5017,  1880,  14723, 5326,  8009, 12817, 8075, 12158, 4739,  11391,
    14487, 16375, 8281,  8255,  12079, 1122,  13728, 10676, 8045,  3487,  11506, 7980, 2487,  5073, 9206,  6777,  8170,
    2909,  4731,  11039, 11237, 15454, 13264, 7399,  14218, 5284,  11942, 12269, 8113, 2019,  5584, 8536,  816};

/// A Chebyshev fit of erfc(x) exp(x^2) on [1, 6], in (x - 3) / (x + 3).
const std::vector<double>& scaled_erfc_terms() {
  return lasting([] {
    return std::vector<double>{
        0.17900115118138996,    -0.3262335600430372,    0.24560380171233487,    -0.15011593650077898,
        0.07166583719747308,    -0.024392499318915004,  0.004269136356961225,   0.0007077464666941425,
        -0.0005970624964924544, 4.525434558991009e-05,  6.406279226046039e-05,  -1.2845780030775907e-05,
        -8.00978093907608e-06,  2.0135111426447427e-06, 1.2755818949624478e-06, 3.381355142042904e-09};
  });
}

/// A number as a sum whose second part is small.
struct Pair {
  Node high;
  Node low;
};

Node rough(Op op, Nodes sources) { return apply(op, std::move(sources), Accuracy::Half); }
Node floor(const Node& x) { return apply(Op::Floor, {x}); }
Node word(std::int64_t value) { return constant(DType::UInt32, value); }

double factorial(int n) {
  double product = 1;
  for (int i = 2; i <= n; ++i) product *= i;
  return product;
}

/// The functions of one float type. Only quotient() and root() count on a fused multiply-add.
class Functions {
 public:
  explicit Functions(DType type)
      : type_(type),
        wide_(type == DType::Float64),
        bits_type_(wide_ ? DType::UInt64 : DType::UInt32),
        fraction_bits_(wide_ ? 52 : 23),
        bias_(wide_ ? 1023 : 127),
        sign_bit_(wide_ ? INT64_MIN : std::int64_t{1} << 31) {}

  /// One step of Newton's method on the hardware's reciprocal, and one on the quotient.
  [[nodiscard]] Node quotient(const Node& a, const Node& b) const {
    const double far = std::ldexp(1, bias_ - 27);
    const Node scale =
        where(lt(far, magnitude(b)), real(0x1p-32), where(lt(magnitude(b), 1 / far), real(0x1p32), real(1)));
    const Node divisor = b * scale;
    const Node estimate = rough(Op::Div, {real(1), divisor});
    Node inverse = estimate;
    for (int step = 0; step < (wide_ ? 2 : 1); ++step) inverse = fma(fma(-divisor, inverse, real(1)), inverse, inverse);
    const Node lifts = is_tiny(magnitude(a));
    const Node dividend = where(lifts, a * lift(), a);
    const Node first = dividend * inverse;
    const Node second = fma(fma(-divisor, first, dividend), inverse, first);
    return where(lt(second, 0) | lt(0, second), second, dividend * estimate) *
           where(lifts, scale * (1 / lift()), scale);
  }

  [[nodiscard]] Node root(const Node& given) const {
    const Node lifts = is_tiny(given);
    const Node x = where(lifts, given * lift(), given);
    const Node first = rough(Op::Sqrt, {x});
    const Node half_inverse = rough(Op::Div, {real(0.5), first});
    Node better = first;
    for (int step = 0; step < (wide_ ? 2 : 1); ++step) better = fma(fma(-better, better, x), half_inverse, better);
    return where(lt(0, better), better, first) * where(lifts, real(1 / std::sqrt(lift())), real(1));
  }

  [[nodiscard]] Node exp(const Pair& x) const {
    const Node high = clamped(x.high, exponent_limit() * std::numbers::ln2);
    const Node n = floor(high * std::numbers::log2e + 0.5);
    const Node low = where(eq(high, x.high), x.low, real(0));
    return times_power_of_two(exp_near_zero({high - n * ln2().high, low - n * ln2().low}), n);
  }
  [[nodiscard]] Node exp(const Node& x) const { return exp({x, real(0)}); }

  [[nodiscard]] Node exp2(const Node& x) const {
    const Node bounded = clamped(x, exponent_limit());
    const Node n = floor(bounded + 0.5);
    const Pair r = product(bounded - n, ln2().high);
    return times_power_of_two(exp_near_zero({r.high, r.low + (bounded - n) * ln2().low}), n);
  }

  [[nodiscard]] Node log(const Node& x) const {
    const Node special = where(eq(x, 0), real(-kInfinity), where(lt(x, 0), real(kNan), x));
    return where(lt(0, x) & lt(x, kInfinity), log_of_positive(x).high, special);
  }

  /// The cases are those of C's pow.
  [[nodiscard]] Node pow(const Node& x, const Node& y) const {
    const Node a = magnitude(x);
    const Pair logarithm = log_of_positive(a);
    const Pair exponent = product(logarithm.high, y);
    const Node ordinary = lt(0, a) & lt(a, kInfinity) & lt(magnitude(y), kInfinity);
    const Node limit = where(lt(a, 1) ^ lt(y, 0), real(0), real(kInfinity));
    const Node size =
        where(eq(a, 1), real(1), where(ordinary, exp({exponent.high, exponent.low + logarithm.low * y}), limit));
    const Node whole = eq(floor(y), y);
    const Node odd = whole & lt(floor(y * 0.5), y * 0.5);
    const Node defined = eq(x, x) & eq(y, y) & (whole | le(0, x) | eq(a, kInfinity));
    return where(eq(x, 1) | eq(y, 0), real(1), where(defined, where(odd, with_sign_of(size, x), size), real(kNan)));
  }

  [[nodiscard]] Node tanh(const Node& x) const {
    const Node twice = clamped(magnitude(x) * 2, 50);
    const Node n = floor(twice * std::numbers::log2e + 0.5);
    const Node r = twice - n * ln2().high - n * ln2().low;
    const Node power = times_power_of_two(real(1), n);
    const Node less_one = power * (r + exp_tail(r)) + (power - 1);
    return with_sign_of(less_one / (less_one + 2), x);
  }

  [[nodiscard]] Node rough_tanh(const Node& x) const {
    const Node power = rough(Op::Exp2, {x * (2 * std::numbers::log2e)});
    return where(lt(magnitude(x), 0.03), x, 1 - rough(Op::Div, {real(2), power + 1}));
  }

  [[nodiscard]] Node erf(const Node& x) const {
    const Node a = clamped(magnitude(x), 6);
    const Node near = a * series(a * a, 19, [](int i) {
                        return (i % 2 == 0 ? 2 : -2) * std::numbers::inv_sqrtpi / (factorial(i) * (2 * i + 1));
                      });
    const std::vector<double>& terms = scaled_erfc_terms();
    const Node scaled = series((a - 3) / (a + 3), static_cast<int>(terms.size()), [&](int i) { return terms[i]; });
    return with_sign_of(where(lt(a, 1), near, 1 - exp(-(a * a)) * scaled), x);
  }

  [[nodiscard]] Node sine(const Node& x, bool cosine) const {
    const Node a = magnitude(x);
    const auto [turns, rest] = quarter_turns(a);
    const Node small = lt(a, 0.78125);
    const Node r = where(small, a, rest.high);
    const Node low = where(small, real(0), rest.low);
    const Node quadrant = where(small, word(0), turns) + (cosine ? 1 : 0);
    const Node z = r * r;
    const auto terms_from = [&](int power) {
      return series(z, wide_ ? 8 : 5, [=](int i) { return (i % 2 == 0 ? -1 : 1) / factorial(2 * i + power); });
    };
    const Node sin = r + (r * z * terms_from(3) + low);
    const Node cos = 1 + (z * terms_from(2) - r * low);
    const Node value = where(eq(quadrant & 1, 0), sin, cos);
    const Node of_magnitude = where(eq(quadrant & 2, 0), value, -value);
    const Node result = cosine ? of_magnitude : from_bits(bits(of_magnitude) ^ (bits(x) & sign_bit_));
    return where(lt(a, kInfinity), result, real(kNan));
  }

 private:
  [[nodiscard]] Node real(double value) const { return constant(type_, value); }
  [[nodiscard]] Node bits(const Node& x) const { return bitcast(x, bits_type_); }
  [[nodiscard]] Node from_bits(const Node& x) const { return bitcast(x, type_); }
  [[nodiscard]] Node magnitude(const Node& x) const { return from_bits(bits(x) & ~sign_bit_); }
  [[nodiscard]] Node with_sign_of(const Node& positive, const Node& x) const {
    return from_bits(bits(positive) | (bits(x) & sign_bit_));
  }
  /// Newton's residual of a tiny number has subnormal bits, which a driver may flush. Times lift() it has none.
  [[nodiscard]] Node is_tiny(const Node& size) const { return lt(size, std::ldexp(1, 2 * fraction_bits_ + 8 - bias_)); }
  [[nodiscard]] double lift() const { return std::ldexp(1, 2 * fraction_bits_ + 18); }
  /// NaN stays NaN.
  [[nodiscard]] Node clamped(const Node& x, double limit) const {
    return where(lt(x, -limit), real(-limit), where(lt(limit, x), real(limit), x));
  }
  [[nodiscard]] std::int64_t fraction_mask() const { return (std::int64_t{1} << fraction_bits_) - 1; }
  /// 2 to this power overflows, and its inverse rounds to 0.
  [[nodiscard]] double exponent_limit() const { return bias_ + fraction_bits_ + 3; }

  /// The first part has so few bits that its product with an exponent is exact.
  [[nodiscard]] Pair ln2() const {
    const double high = wide_ ? 0x1.62e42fep-1 : 0x1.62e4p-1;
    return {real(high), real(std::numbers::ln2 - high + 2.3190468138462996e-17)};
  }

  [[nodiscard]] Node series(const Node& x, int count, const std::function<double(int)>& coefficient) const {
    Node total = real(coefficient(count - 1));
    for (int i = count - 2; i >= 0; --i) total = fma(total, x, real(coefficient(i)));
    return total;
  }

  /// Exact if `a` is 0 or its exponent is not below that of `b`.
  static Pair sum(const Node& a, const Node& b) { return {a + b, (a - (a + b)) + b}; }

  /// Dekker's product.
  [[nodiscard]] Pair product(const Node& a, const Node& b) const {
    const auto halves = [&](const Node& x) {
      const Node high = from_bits(bits(x) & -(std::int64_t{1} << (fraction_bits_ + 2) / 2));
      return Pair{high, x - high};
    };
    const Pair x = halves(a);
    const Pair y = halves(b);
    return {a * b, x.high * y.high - a * b + x.high * y.low + x.low * y.high + x.low * y.low};
  }

  /// The power is applied in two halves, so that each is a normal number.
  [[nodiscard]] Node times_power_of_two(const Node& x, const Node& n) const {
    const Node exponents = cast(n + 2 * bias_, DType::UInt32);
    const auto power = [&](const Node& biased) { return from_bits(cast(biased, bits_type_) << fraction_bits_); };
    return x * power(exponents >> 1) * power(exponents - (exponents >> 1));
  }

  /// exp(r) - 1 - r, for |r| <= ln(2) / 2.
  [[nodiscard]] Node exp_tail(const Node& r) const {
    return r * r * series(r, wide_ ? 13 : 7, [](int i) { return 1 / factorial(i + 2); });
  }

  [[nodiscard]] Node exp_near_zero(const Pair& r) const {
    const Pair start = sum(real(1), r.high);
    return start.high + (start.low + r.low + exp_tail(r.high + r.low));
  }

  /// log(1 + f) = 2 atanh(s) with s = f / (2 + f), to about six bits more than the type has.
  [[nodiscard]] Pair log_of_positive(const Node& x) const {
    const Node subnormal = lt(x, std::ldexp(1, 1 - bias_));
    const Node root_half = bits(real(std::numbers::sqrt2 / 2));
    const Node offset = bits(where(subnormal, x * 0x1p60, x)) - root_half;
    const Node biased = cast(bitcast(offset, wide_ ? DType::Int64 : DType::Int32) >> fraction_bits_, DType::Int32);
    const Node exponent = cast(biased, type_) - where(subnormal, real(60), real(0));
    const Node f = from_bits((offset & fraction_mask()) + root_half) - 1;
    const Pair divisor = sum(real(2), f);
    const Node s = f / divisor.high;
    const Pair back = product(s, divisor.high);
    const Node s_low = rough(Op::Div, {f - back.high - back.low - s * divisor.low, divisor.high});
    const Node z = s * s;
    const Node tail = s * z * series(z, wide_ ? 11 : 5, [](int i) { return 2.0 / (2 * i + 3); });
    const Pair head = sum(exponent * ln2().high, s * 2);
    return sum(head.high, tail + (head.low + s_low * 2 * (1 + z) + exponent * ln2().low));
  }

  /// `count` digits of 2 / pi from digit `first` - `zeros` on, picked by one bit of `first` at a time.
  static Nodes digits_from(const Node& first, int greatest, int zeros, int count) {
    int step = static_cast<int>(std::bit_floor(static_cast<unsigned>(greatest)));
    Nodes digits(count + 2 * step - 1, word(0));
    for (int i = zeros; i < std::ssize(digits) && i - zeros < std::ssize(kTwoOverPi); ++i)
      digits[i] = word(kTwoOverPi.at(i - zeros));
    for (; step > 0; step /= 2) {
      for (int i = 0; i + step < std::ssize(digits); ++i)
        digits[i] = where(eq(first & step, 0), digits[i], digits[i + step]);
      digits.resize(digits.size() - step);
    }
    return digits;
  }

  /// The nearest number of quarter turns in `a` >= 1/2, modulo 4, and what is left, as Payne and Hanek find them.
  [[nodiscard]] std::pair<Node, Pair> quarter_turns(const Node& a) const {
    const int own_digits = wide_ ? 5 : 3;
    const int columns = wide_ ? 10 : 6;
    const int below = wide_ ? 4 : 2;  // Digits by which the last place of `a` may lie below the units.
    const int origin = bias_ + fraction_bits_ - below * kDigitBits;
    const Node place = maximum(cast(bits(a) >> fraction_bits_, DType::UInt32), origin) - origin;
    const Node shift = cast(place % kDigitBits, bits_type_);
    const Node significand = (bits(a) & fraction_mask()) | (fraction_mask() + 1);
    const Nodes table =
        digits_from(place / kDigitBits, (2 * bias_ - origin) / kDigitBits, below + 1, own_digits + columns);

    Nodes fraction(columns + 1);
    Node carry = word(0);
    for (int column = columns; column >= 0; --column) {
      for (int i = 0; i < own_digits; ++i) {
        const Node digit = i == 0 ? significand << shift : significand >> (i * kDigitBits - shift);
        carry = carry + (cast(digit, DType::UInt32) & kDigitMask) * table[i + column];
      }
      fraction[column] = carry & kDigitMask;
      carry = carry >> kDigitBits;
    }
    const Node rounds_up = fraction[1] >> (kDigitBits - 1);
    Pair turns{real(0), real(0)};
    for (int column = 1; column <= columns; ++column) {
      const Node digit = cast(fraction[column] ^ rounds_up * kDigitMask, type_);
      const Pair next = sum(turns.high, digit * std::ldexp(1, -column * kDigitBits));
      turns = {next.high, turns.low + next.low};
    }
    const double quarter = round_to(type_, std::numbers::pi / 2);
    const Pair angle = product(turns.high, real(quarter));
    const Node low =
        angle.low + turns.low * quarter + turns.high * (std::numbers::pi / 2 - quarter + 6.123233995736766e-17);
    const Node sign = where(eq(rounds_up, 0), real(1), real(-1));
    return {fraction[0] + rounds_up, {angle.high * sign, low * sign}};
  }

  DType type_;
  bool wide_;
  DType bits_type_;
  int fraction_bits_;
  int bias_;
  std::int64_t sign_bit_;
};

}  // namespace

Node expansion_of(const Node& node, const Target& target) {
  const Node& x = node[0];
  if (node.is(Op::Cast) && (is_half(node.dtype()) || is_half(x.dtype()))) {
    // Integers do the rounding, since NVIDIA's driver leaves out a conversion to float16 that it sees undone.
    if (x.dtype() == DType::Float16 && has_feature(target, spirv_feature::kFloat16)) return {};
    const Node spelled = rewrite(node, lower::half_conversion_rules());
    return spelled == node ? Node() : spelled;
  }
  if (!is_float(node.dtype())) return {};

  const Functions functions(node.dtype());
  const bool single = node.dtype() == DType::Float32;
  const bool approximate = single && std::holds_alternative<Accuracy>(node.argument());
  const bool divides_as_it_is =
      std::holds_alternative<Accuracy>(node.argument()) || has_feature(target, spirv_feature::kExactDivision);
  const auto polynomial = [&] { return rewrite(node, lower::polynomial_rules()); };
  switch (node.op()) {
    case Op::Div: return divides_as_it_is ? Node() : functions.quotient(x, node[1]);
    case Op::Sqrt: return divides_as_it_is ? Node() : functions.root(x);
    case Op::Exp: return single ? polynomial() : functions.exp(x);
    case Op::Exp2: return approximate ? Node() : functions.exp2(x);
    case Op::Log: return single ? polynomial() : functions.log(x);
    case Op::Tanh: return approximate ? functions.rough_tanh(x) : single ? polynomial() : functions.tanh(x);
    case Op::Erf: return single ? polynomial() : functions.erf(x);
    case Op::Sin:
    case Op::Cos: return functions.sine(x, node.is(Op::Cos));
    case Op::Pow: return functions.pow(x, node[1]);
    default: return {};
  }
}

}  // namespace pellucid::render::spirv
