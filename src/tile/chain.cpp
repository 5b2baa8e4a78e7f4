#include "tile/chain.h"

#include <fmt/core.h>

#include <algorithm>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/row_products.h"
#include "tile/staging.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// The simplifier may have dropped a factor of 1, here and in a mix.
Chain::Dot dot_of(const Node& sum, const Node& result, const Chain& chain) {
  const Node& term = sum[0];
  for (const int i : {0, 1}) {
    if (term.is(Op::Mul) && !depends_on(term[i], chain.position) && !depends_on(term[1 - i], chain.row))
      return {sum[1], term[i], term[1 - i], result};
  }
  const Node one = constant(term.dtype(), 1);
  return depends_on(term, chain.position) ? Chain::Dot{sum[1], one, term, result}
                                          : Chain::Dot{sum[1], term, one, result};
}

Chain::Mix mix_of(const Node& term, const Node& result, const Chain& chain) {
  const auto is_value = [&](const Node& factor) {
    return !depends_on(factor, chain.row) && std::ranges::none_of(find_all(factor, Op::Symbol), is_stand_in);
  };
  for (const int i : {1, 0}) {
    if (term.is(Op::Mul) && is_value(term[i]) && !depends_on(term[1 - i], chain.width))
      return {term[1 - i], term[i], result};
  }
  const Node one = constant(term.dtype(), 1);
  return is_value(term) ? Chain::Mix{one, term, result} : Chain::Mix{term, one, result};
}

Nodes conditions_of(const Node& weight) {
  return weight.is(Op::Where) && is_constant(weight[2], 0) ? conjuncts_of(weight[0]) : Nodes{};
}

/// Takes a condition into the bounds, if it holds on one side of a position that never falls as the rows go on.
bool take_bound(Chain& chain, const Node& condition) {
  if (!condition.is(Op::Lt) || condition[0].dtype() != DType::Index || reads_memory(condition)) return false;
  const Node gap = simplify(condition[1] - condition[0]);
  const Node step = stride_of(gap, chain.position);
  if (!step || !(is_constant(step, 1) || is_constant(step, -1))) return false;
  const bool upper = is_constant(step, -1);
  const Node bound = simplify(upper ? gap + chain.position : chain.position - gap + 1);
  const Node slope = stride_of(bound, chain.row);
  if (!slope || slope.min() < 0) return false;
  (upper ? chain.limit : chain.first) = upper ? minimum(chain.limit, bound) : maximum(chain.first, bound);
  return true;
}

void split_masks(Chain& chain) {
  chain.first = index(0);
  chain.limit = chain.position[0];
  for (const Node& condition : conditions_of(chain.mixes.front().weight)) {
    const auto has_it = [&](const Chain::Mix& mix) {
      return std::ranges::count(conditions_of(mix.weight), condition) != 0;
    };
    if (!std::ranges::all_of(chain.mixes, has_it) || !take_bound(chain, condition)) continue;
    for (Chain::Mix& mix : chain.mixes) {
      Node rest = boolean(true);
      for (const Node& other : conditions_of(mix.weight)) rest = other == condition ? rest : rest & other;
      mix.weight = simplify(where(rest, mix.weight[1], mix.weight[2]));
    }
  }
}

Chain analyze(const Node& kernel) {
  const Nodes& sources = kernel.sources();
  Chain chain{.row = sources[sources.size() - 2], .width = sources.back(), .group = kernel[0]};
  Node unused = tuple({});
  chain.batch = coalesce({sources.begin() + 1, sources.end() - 2}, chain.group, unused);

  NodeMap<Node> stand_ins;
  const auto stand_for = [&](const Node& sum) {
    return stand_ins.emplace(sum, stand_in(static_cast<int>(stand_ins.size()), sum.dtype())).first->second;
  };
  for (const Node& sum : toposort(chain.group, [](const Node& node) { return !node.is(Op::Reduce); })) {
    if (!sum.is(Op::Reduce)) continue;
    chain.position = sum[1];
    for (const Node& dot : find_all(sum[0], Op::Reduce)) {
      if (!stand_ins.contains(dot)) chain.dots.push_back(dot_of(dot, stand_for(dot), chain));
    }
    const Node term = substitute(sum[0], stand_ins);
    chain.mixes.push_back(mix_of(term, stand_for(sum), chain));
  }
  chain.group = substitute(chain.group, stand_ins);
  split_masks(chain);
  return chain;
}

Node at_row(const Chain& chain, const Node& bound, const Places& places, const Node& row) {
  return simplify(place(bound, places + Places{{chain.row, row, Edge::Inside}}));
}

}  // namespace

std::pair<Node, Node> Chain::seen_by_any(const Places& places, const Node& first_row, int count) const {
  return {at_row(*this, first, places, first_row), at_row(*this, limit, places, first_row + (count - 1))};
}

std::pair<Node, Node> Chain::seen_by_all(const Places& places, const Node& first_row, int count) const {
  return {at_row(*this, first, places, first_row + (count - 1)), at_row(*this, limit, places, first_row)};
}

Node Chain::masked(const Node& weight, const Places& places, const Node& at_row, const Node& at) const {
  const auto [from, to] = seen_by_any(places, at_row, 1);
  return where(le(from, at) & lt(at, to), weight, constant(weight.dtype(), 0));
}

std::string Chain::name() const {
  Nodes ranges = batch;
  ranges.insert(ranges.end(), {row, position, width});
  return kernel_name("chain", ranges);
}

Tiled chain(const Node& kernel, const Target& target, const Planner& planner) {
  const Chain found = analyze(kernel);
  const DType stored = storage_type(found.mixes.front().value);
  Decision decision{.site = "matrix",
                    .op = fmt::format("a chain of products on {}", name_of(stored)),
                    .because = "it is the target's best instruction for this type"};
  const auto give_up = [&](const MatrixRow& row, std::string_view reason) {
    decision.instead_of = row.name;
    decision.because = reason;
    decision.slow_path = true;
  };
  std::optional<Tiled> tiled;
  const MatrixRow* best = resolve_matrix(target.matrix, stored, stored, widened(stored));
  if (best != nullptr && best->scope == MatrixScope::Group) {
    tiled = chain_on_unit(found, *best, target, planner);
    if (!tiled) give_up(*best, "the copy engine cannot reach an operand");
  }
  if (const std::optional<MatrixRow> row = tiled ? std::nullopt : row_for_weights(stored, target)) {
    tiled = chain_on_subgroups(found, *row, target, planner);
    if (!tiled) give_up(*row, "its operands differ in type, or no tile of them fits the target's limits");
  }
  decision.chose = tiled ? tiled->plan.instruction : "fma";
  if (!tiled) tiled = chain_in_lanes(found, target, planner);
  tiled->decisions.insert(tiled->decisions.begin(), decision);
  return *tiled;
}

}  // namespace pellucid::tile
