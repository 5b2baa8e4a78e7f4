#include "tile/contraction.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/fail.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/split.h"
#include "tile/view.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// Takes from `ranges` the one that an operand's tile should run along, beside k.
Node take_side(Nodes& ranges, const Node& operand, const Node& k) {
  const bool needs_contiguous = contiguous_bytes(operand, k) == 0;
  const auto best = std::ranges::max_element(ranges, {}, [&](const Node& range) {
    return std::pair(needs_contiguous && contiguous_bytes(operand, range) > 0, typical(range[0]));
  });
  Node side = *best;
  ranges.erase(best);
  return side;
}

DType storage_type(const Node& operand) { return operand.is(Op::Cast) ? operand[0].dtype() : operand.dtype(); }

}  // namespace

std::string Contraction::name() const {
  Nodes ranges = batch;
  ranges.insert(ranges.end(), {m, n, k});
  return kernel_name("matmul", ranges);
}

bool worth_tiling(DType accumulator, const Node& rows, const Node& columns) {
  return is_float(accumulator) && rows.max() > 1 && columns.max() > 1 && typical(rows) * typical(columns) >= 64;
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

Tiled contract(Contraction product, const Target& target, const Planner& planner) {
  if (contiguous_bytes(product.group, product.m) > contiguous_bytes(product.group, product.n)) {
    std::swap(product.m, product.n);
    std::swap(product.a, product.b);
  }
  const DType sum = product.result.dtype();
  const Contraction whole = shares_of(product).product;
  const DType a = storage_type(whole.a);
  const DType b = storage_type(whole.b);
  const MatrixRow* row = resolve_matrix(target.matrix, a, b, sum);
  if (row == nullptr) fail<InternalError>("{} has no way to multiply matrices in {}", target.name, name_of(sum));
  Decision decision{.site = "matrix",
                    .op = fmt::format("{} x {} in {}", name_of(a), name_of(b), name_of(sum)),
                    .because = "it is the target's best instruction for these types"};
  const auto reachable = [&](const Node& operand, const Node& side) {
    return find_view(operand, product.batch, side, whole.k, target.copy_engine).has_value();
  };
  if (row->scope == MatrixScope::Group && !(reachable(whole.a, product.m) && reachable(whole.b, product.n))) {
    decision.instead_of = row->name;
    decision.because = "the copy engine cannot reach an operand";
    decision.slow_path = true;
    row = resolve_matrix(target.matrix, sum, sum, sum);
  }
  decision.chose = row->name;
  Tiled tiled = target.max_threads == 1 ? contract_blocked(product, *row, target, planner)
                                        : contract_resident(product, *row, target, planner);
  tiled.decisions.insert(tiled.decisions.begin(), decision);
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
