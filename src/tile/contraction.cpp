#include "tile/contraction.h"

#include <fmt/core.h>

#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "pellucid/target/tables.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/integer_product.h"
#include "tile/segments.h"
#include "tile/split.h"
#include "tile/staging.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// Takes from `ranges` the one that an operand's tile should run along, beside k.
Node take_side(Nodes& ranges, const Node& operand, const Node& k) {
  const bool needs_contiguous = contiguous_bytes(operand, k) == 0;
  const auto best = std::ranges::max_element(ranges, {}, [&](const Node& range) {
    // Of two unknown extents, the outer one is more likely a batch, and small.
    return std::tuple(needs_contiguous && contiguous_bytes(operand, range) > 0, typical(range[0]), range.number());
  });
  Node side = *best;
  ranges.erase(best);
  return side;
}

/// The one type that the kernel stores its results in. That of the sum if there are several, or if it is wider.
DType destination_of(const Contraction& product) {
  const DType sum = product.result.dtype();
  std::optional<DType> stored;
  for (const Node& output : product.group.sources()) {
    if (size_of(output[1].dtype()) > size_of(sum) || stored.value_or(output[1].dtype()) != output[1].dtype())
      return sum;
    stored = output[1].dtype();
  }
  return stored.value_or(sum);
}

}  // namespace

std::string Contraction::name() const {
  Nodes ranges = batch;
  ranges.insert(ranges.end(), {m, n, k});
  return kernel_name("matmul", ranges);
}

bool worth_tiling(DType accumulator, const Node& rows, const Node& columns) {
  const bool tiled = is_float(accumulator) || (is_integer(accumulator) && size_of(accumulator) <= 4);
  return tiled && rows.max() > 1 && columns.max() > 1 && typical(rows) * typical(columns) >= 64;
}

std::optional<Contraction> find_contraction(const Node& reduce, const Nodes& kept, const Node& group) {
  if (reduce.as<ReduceInfo>().op != Op::Add || !reduce[0].is(Op::Mul)) return std::nullopt;
  const Nodes summed(reduce.sources().begin() + 1, reduce.sources().end());
  if ((bits_of(kept) & bits_of(summed)) != 0) return std::nullopt;
  Nodes rows;
  Nodes columns;
  Nodes batch;
  for (const Node& range : kept) {
    const bool in_a = depends_on(reduce[0][0], range);
    const bool in_b = depends_on(reduce[0][1], range);
    if (in_a == in_b) {
      batch.push_back(range);
    } else {
      (in_a ? rows : columns).push_back(range);
    }
  }
  if (!worth_tiling(reduce.dtype(), product(extents_of(rows)), product(extents_of(columns)))) return std::nullopt;

  Contraction found{.result = stand_in(0, reduce.dtype())};
  Node factors = tuple(reduce[0].sources());
  found.group = substitute(group, {{reduce, found.result}});
  found.k = join(summed, 0, factors, found.group);
  for (Nodes* ranges : {&batch, &rows, &columns}) *ranges = coalesce(*ranges, factors, found.group);
  found.a = factors[0];
  found.b = factors[1];
  found.m = take_side(rows, found.a, found.k);
  found.n = take_side(columns, found.b, found.k);
  for (const Nodes* ranges : {&batch, &rows, &columns})
    found.batch.insert(found.batch.end(), ranges->begin(), ranges->end());
  return found;
}

std::optional<Tiled> contract(Contraction product, const Target& target, const Planner& planner) {
  if (contiguous_bytes(product.group, product.m) > contiguous_bytes(product.group, product.n)) {
    std::swap(product.m, product.n);
    std::swap(product.a, product.b);
  }
  const DType sum = product.result.dtype();
  const Contraction whole = shares_of(product).product;
  const std::optional<Segments> a = find_segments(whole.a, whole.batch, whole.m, whole.k, target.copy_engine);
  const std::optional<Segments> b = find_segments(whole.b, whole.batch, whole.n, whole.k, target.copy_engine);
  const MatrixTypes types{a ? a->dtype() : storage_type(whole.a), b ? b->dtype() : storage_type(whole.b),
                          destination_of(product)};
  Decision decision{.site = "matrix",
                    .op = fmt::format("{} x {} in {}", name_of(types.a), name_of(types.b), name_of(sum)),
                    .because = "it is the target's best instruction for these types"};
  const auto give_up = [&](const MatrixRow& row, std::string_view reason) {
    decision.instead_of = row.name;
    decision.because = reason;
    decision.slow_path = true;
  };
  const auto arm_for = [&](Emission emission) {
    std::optional<MatrixArm> arm = matrix_arm(target, types, target.numerics, emission);
    // A sum of integers wraps alike in any wider type.
    const bool sums =
        arm && (is_float(sum) ? widened(arm->row.accumulator) == sum
                              : is_integer(arm->row.accumulator) && size_of(sum) <= size_of(arm->row.accumulator));
    return sums ? arm : std::nullopt;
  };

  std::optional<Tiled> tiled;
  std::optional<MatrixArm> arm = arm_for(Emission::KeptFragment);
  if (!arm) {
    decision.because = why_scalar(target, {types.a, types.b, sum == DType::Float64 ? sum : types.destination});
  } else if (arm->row.scope == MatrixScope::Group) {
    if (a && b) {
      tiled = contract_resident(product, arm->row, target, planner);
    } else {
      give_up(arm->row, "the copy engine cannot reach an operand");
      arm = arm_for(Emission::Statement);
    }
  }
  if (arm && !tiled) {
    tiled = contract_on_subgroups(product, arm->row, target, planner);
    if (!tiled) give_up(arm->row, "no tile of its fragments fits the target's limits");
  }
  if (!tiled) {
    const MatrixRow* row = scalar_row(target, sum);
    if (is_integer(sum)) {
      const IntegerProduct integers = for_integer_row(product, target);
      product = integers.product;
      row = integers.row;
    }
    if (row == nullptr) return std::nullopt;
    tiled = target.max_threads == 1 ? contract_blocked(product, *row, target, planner)
                                    : contract_on_threads(product, *row, target, planner);
  }
  decision.chose = tiled->plan.instruction;
  tiled->decisions.insert(tiled->decisions.begin(), decision);
  return tiled;
}

void multiply_in_registers(Builder& builder, const Node& accumulator, const Operand& depth, const MapBody& a,
                           const MapBody& b) {
  builder.loop(depth, [&](const Node& k) {
    builder.assign(accumulator,
                   [&](const Node& r, const Node& c) { return fma(a(r, k), b(k, c), read(accumulator, r, c)); });
  });
}

}  // namespace pellucid::tile
