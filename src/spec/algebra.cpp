#include "spec/algebra.h"

#include <algorithm>
#include <bit>

namespace pellucid::ir {
namespace {

/// A uint64 may lie outside the bounds that an unknown can have.
bool is_tracked(DType dtype) { return is_integer(dtype) && dtype != DType::UInt64; }

Facts joined(Facts a, const Facts& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Bounds divided(const Bounds& bounds, std::int64_t divisor) {
  const auto floor = [&](std::int64_t x) { return x / divisor - (x % divisor < 0 ? 1 : 0); };
  return {floor(bounds.min), floor(bounds.max)};
}

Meaning condition_of(const Node& node, const std::vector<const Meaning*>& sources) {
  if (node.min() == node.max()) return node.min() == 0 ? Meaning{0, {-1}, {}} : Meaning{1, {}, {-1}};
  if (sources.size() != 2) return {};
  const Meaning& a = *sources[0];
  const Meaning& b = *sources[1];
  if (is_comparison(node.op()) && !is_tracked(node[0].dtype())) return {};
  switch (node.op()) {
    case Op::Lt: return {0, {b.value - a.value - 1}, {a.value - b.value}};
    case Op::Le: return {0, {b.value - a.value}, {a.value - b.value - 1}};
    case Op::Eq: return {0, {b.value - a.value, a.value - b.value}, {}};
    case Op::And: return {0, joined(a.if_true, b.if_true), {}};
    case Op::Or: return {0, {}, joined(a.if_false, b.if_false)};
    case Op::Xor: return node[1].min() == 1 ? Meaning{0, a.if_false, a.if_true} : Meaning{};
    default: return {};
  }
}

}  // namespace

bool Algebra::varies(const Polynomial& polynomial) const {
  return std::ranges::any_of(polynomial.terms(), [&](const auto& term) {
    return std::ranges::any_of(term.first, [&](int x) { return unknowns_[x].varies; });
  });
}

Polynomial Algebra::add(Unknown unknown) {
  unknowns_.push_back(std::move(unknown));
  return Polynomial::unknown(static_cast<int>(unknowns_.size()) - 1);
}

int Algebra::unknown_for(Op op, const Polynomial& a, const Polynomial& b, Bounds bounds, bool& fresh) {
  const auto entry = derived_.try_emplace({op, a, b}, static_cast<int>(unknowns_.size()));
  fresh = entry.second;
  if (fresh) add({bounds, varies(a) || varies(b)});
  return entry.first->second;
}

Polynomial Algebra::quotient(Polynomial x, Polynomial divisor, Bounds bounds) {
  // x / a / b is x / (a * b), and one unknown for both shows how the digits of a number relate.
  if (const auto inner = quotients_.find(x); inner != quotients_.end()) {
    x = inner->second.first;
    divisor = divisor * inner->second.second;
  }
  bool fresh = false;
  const int number = unknown_for(Op::FloorDiv, x, divisor, bounds, fresh);
  Polynomial self = Polynomial::unknown(number);
  if (!fresh) return self;
  quotients_[self] = {x, divisor};
  unknowns_[number].facts = {x - divisor * self, divisor * self + divisor - 1 - x};
  // Bounds alone miss that a block's number is below a multiple of the same symbolic divisor.
  unknowns_[number].has_symbolic_divisor = !divisor.constant();
  if (!divisor.constant()) unknowns_[number].bounds.max = proved_maximum(unknowns_, number);
  return self;
}

Polynomial Algebra::remainder(const Polynomial& x, const Polynomial& divisor, const Bounds& of_x, Bounds bounds) {
  const Bounds whole{std::min<std::int64_t>(of_x.min, 0), std::max<std::int64_t>(of_x.max, 0)};
  const std::optional<Wide> known = divisor.constant();
  const Polynomial exact =
      x - divisor * quotient(x, divisor, known ? divided(of_x, static_cast<std::int64_t>(*known)) : whole);
  bool fresh = false;
  const int number = unknown_for(Op::Mod, x, divisor, bounds, fresh);
  Polynomial self = Polynomial::unknown(number);
  if (fresh) {
    unknowns_[number].facts = {divisor - 1 - self};
    unknowns_[number].cases = {{exact}};
  }
  return self;
}

Polynomial Algebra::unless_wrapped(const Node& node, const Polynomial& exact, bool fits) {
  if (fits || node.dtype() == DType::Index) return exact;
  const Bounds limits = bounds_of(node.dtype());
  bool fresh = false;
  const int number = unknown_for(Op::Cast, exact, limits.max, limits, fresh);
  if (fresh) {
    unknowns_[number].cases = {{exact}};
    unknowns_[number].provisos = {exact - limits.min, Polynomial(limits.max) - exact};
  }
  return Polynomial::unknown(number);
}

Polynomial Algebra::integer_of(const Node& node, const std::vector<const Meaning*>& sources) {
  const Op op = node.op();
  const Bounds& bounds = node.bounds();
  if (bounds.min == bounds.max) return bounds.min;
  const Polynomial self = Polynomial::unknown(static_cast<int>(unknowns_.size()));
  if (op == Op::Symbol) {
    const std::int64_t unit = node.as<SymbolInfo>().multiple_of;
    const std::int64_t least = bounds.min / unit + (bounds.min % unit > 0 ? 1 : 0);
    if (!given_.contains(node)) given_[node] = add({{least, divided(bounds, unit).max}, false}) * unit;
    return given_[node];
  }
  if (op == Op::Range) return add({bounds, true, {sources[0]->value - 1 - self}});
  if (op == Op::Launch) {
    if (!given_.contains(node)) given_[node] = add({bounds, true, {sources[0]->value - 1 - self}});
    return given_[node];
  }
  if (op == Op::CheckIndex && node[1].min() > 0) return add({bounds, true, {sources[1]->value - 1 - self}});
  if (!is_arithmetic(op) || !is_tracked(node.sources().back().dtype())) return add({bounds});

  const Polynomial& a = sources.front()->value;
  const Polynomial& b = sources.back()->value;
  const Bounds& of_a = node[0].bounds();
  const Bounds& of_b = node.sources().back().bounds();
  // A node has the bounds of its whole type if it may wrap.
  const bool fits = bounds != bounds_of(node.dtype());
  const bool shifts = of_b.min == of_b.max && of_b.min >= 0 && of_b.min < 8 * size_of(node.dtype()) - 1;
  switch (op) {
    case Op::Cast: return unless_wrapped(node, a, of_a.within(bounds_of(node.dtype())));
    case Op::Neg: return unless_wrapped(node, a * -1, fits);
    case Op::Add: return unless_wrapped(node, a + b, fits);
    case Op::Sub: return unless_wrapped(node, a - b, fits);
    case Op::Mul: return unless_wrapped(node, a * b, fits);
    case Op::Shl: return shifts ? unless_wrapped(node, a * (Wide{1} << of_b.min), fits) : add({bounds});
    case Op::Shr:
      return shifts ? quotient(a, Wide{1} << of_b.min, divided(of_a, std::int64_t{1} << of_b.min)) : add({bounds});
    case Op::FloorDiv: return of_b.min > 0 ? quotient(a, b, bounds) : add({bounds});
    case Op::Mod: return of_b.min > 0 ? remainder(a, b, of_a, bounds) : add({bounds});
    case Op::And: {
      const bool masks = of_b.min == of_b.max && of_b.min > 0 && of_b.min < INT64_MAX &&
                         std::has_single_bit(static_cast<std::uint64_t>(of_b.min) + 1);
      return masks ? remainder(a, b + 1, of_a, bounds) : add({bounds});
    }
    case Op::Xor: {
      // A swizzle changes only the low bits.
      const bool first_is_low = of_a.max < of_b.max;
      const Bounds& low = first_is_low ? of_a : of_b;
      if (low.min < 0 || low.max > INT32_MAX) return add({bounds});
      const auto unit = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(low.max) + 1));
      const Polynomial high = quotient(first_is_low ? b : a, unit, divided(first_is_low ? of_b : of_a, unit));
      return high * unit + add({{0, unit - 1}});
    }
    case Op::Max:
    case Op::Min: {
      const int sign = op == Op::Max ? 1 : -1;
      if (op == Op::Max && is_plainly_true(unknowns_, a - b)) return a;
      bool fresh = false;
      const int number = unknown_for(op, a, b, bounds, fresh);
      if (fresh) {
        unknowns_[number].facts = {(self - a) * sign, (self - b) * sign};
        unknowns_[number].cases = {{a, {(a - b) * sign}}, {b, {(b - a) * sign}}};
        std::ranges::sort(unknowns_[number].facts, {}, [](const Polynomial& fact) { return fact.terms().size(); });
        // What is left of an extent for the last tile is at least 1, which bounds alone miss.
        if (bounds.min < 1 && bounds.max >= 1 && proves(unknowns_, {}, {self - 1})) unknowns_[number].bounds.min = 1;
      }
      return Polynomial::unknown(number);
    }
    case Op::Where:
      return add({bounds, true, {}, {{sources[1]->value, sources[0]->if_true}, {b, sources[0]->if_false}}});
    default: return add({bounds});
  }
}

Meaning Algebra::lane_of(const Node& node, const std::vector<const Meaning*>& sources) {
  if (node.dtype() == DType::Bool) return condition_of(node, sources);
  return {is_tracked(node.dtype()) ? integer_of(node, sources) : Polynomial()};
}

Lanes Algebra::meaning_of(const Node& node, const std::vector<const Lanes*>& sources) {
  if (node.is(Op::Index)) return *sources[1];
  if (node.is(Op::Cast) && node[0].is(Op::Index)) return *sources[0];
  if (!is_tracked(node.dtype()) && node.dtype() != DType::Bool) return Lanes(1);
  if (node.is(Op::Extract)) return {sources[0]->at(node.number())};
  Lanes lanes;
  for (int lane = 0; lane < node.lanes(); ++lane) {
    std::vector<const Meaning*> operands;
    for (const Lanes* source : sources) operands.push_back(&(*source)[lane < std::ssize(*source) ? lane : 0]);
    lanes.push_back(node.is(Op::Vector) ? sources[lane]->front() : lane_of(node, operands));
  }
  return lanes;
}

const Meaning& Algebra::on_host(const Node& expression) {
  for (const Node& node : toposort(expression, [&](const Node& node) { return !host_.contains(node); })) {
    if (host_.contains(node)) continue;
    std::vector<const Lanes*> sources;
    for (const Node& source : node.sources()) sources.push_back(&host_.at(source));
    host_.emplace(node, meaning_of(node, sources));
  }
  return host_.at(expression).front();
}

}  // namespace pellucid::ir
