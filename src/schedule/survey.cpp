#include "schedule/survey.h"

#include <algorithm>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/contraction.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// About how many operations take as long as storing an element and loading it again.
constexpr int kStoreCost = 8;

struct Cost {
  int operations = 0;
  double bytes = 0;  ///< Read from stored tensors.
};

int operations_of(const Node& node) {
  if (is_free(node)) return 0;
  const Op op = node.op();
  const bool slow = (op >= Op::Sqrt && op <= Op::Erf) || (op >= Op::Div && op <= Op::Pow);
  return slow ? 2 * kStoreCost : 1;
}

/// What computing a tensor once more takes: its operations, and the stored tensors that it reads.
struct Recipe {
  static constexpr std::size_t kMostSources = 6;

  int operations = 0;
  Nodes sources;

  void add(const Recipe& other) {
    operations += other.operations;
    for (const Node& source : other.sources) {
      if (sources.size() <= kMostSources && std::ranges::count(sources, source) == 0) sources.push_back(source);
    }
  }

  /// A few operations are worth not storing a tensor, and many are if it is wider than what it comes from.
  [[nodiscard]] bool is_light(double bytes) const {
    double read = 0;
    for (const Node& source : sources) read += typical_bytes(source);
    return sources.size() <= kMostSources && operations <= (read <= 0.6 * bytes ? 8 : 1) * kStoreCost &&
           read <= 1.25 * bytes;
  }
};

int norm_cost_of(const Node& node, const NodeMap<Upstream>& known) {
  const bool single = is_constant(product(node.shape()), 1);
  int cost = 0;
  for (const Node& operand : operands_of(node)) cost = std::max(cost, known.at(operand).norm_cost);
  if (node.is(Op::Reduce)) return single ? cost + 1 : 0;
  if (cost == 0 || !(is_arithmetic(node.op()) || is_view(node))) return 0;
  return std::min(cost + (single ? 0 : operations_of(node)), kMostNormCost + 1);
}

bool frees_operands(const Node& product, const NodeMap<Upstream>& known) {
  constexpr double kMany = 8;
  double bytes = 0;
  for (Node factor : product[0].sources()) {
    while (is_free(factor) && !operands_of(factor).empty()) factor = Node(factor[0]);
    if (known.at(factor).depth > 0) bytes += typical_bytes(factor);
  }
  return bytes >= kMany * typical_bytes(product);
}

bool is_elementwise(const Node& node) { return is_arithmetic(node.op()) || (is_view(node) && is_invertible(node)); }

/// Follows each reduction through the elementwise ops after it, counting the edges that still leave that region.
class Regions {
 public:
  Regions(const Nodes& live, const NodeSet& stored) {
    for (const Node& node : live) {
      for (const Node& operand : operands_of(node)) ++consumers_[operand];
    }
    for (const Node& node : stored) ++consumers_[node];
  }

  [[nodiscard]] int consumers(const Node& node) const { return consumers_.at(node); }

  void visit(const Node& node, Upstream& facts, const NodeMap<Upstream>& known) {
    if (node.is(Op::Reduce) || node.is(Op::Call)) {
      regions_[node] = {.order = regions_.size(), .open = consumers_[node]};
      facts.anchor = node;
      facts.closes = true;
    }
    if (!is_elementwise(node)) return;
    int edges = 0;
    for (const Node& operand : operands_of(node)) {
      const Node& anchor = known.at(operand).anchor;
      if (!anchor || (is_arithmetic(node.op()) && operand.rank() != node.rank())) continue;
      if (!facts.anchor || regions_.at(anchor).order > regions_.at(facts.anchor).order) {
        facts.anchor = anchor;
        edges = 0;
      }
      if (anchor == facts.anchor) ++edges;
    }
    if (!facts.anchor) return;
    int& open = regions_.at(facts.anchor).open;
    facts.closes = open == edges;
    open += consumers_[node] - edges;
  }

 private:
  struct Region {
    std::size_t order = 0;
    int open = 0;
  };

  NodeMap<int> consumers_;
  NodeMap<Region> regions_;
};

}  // namespace

std::span<const Node> operands_of(const Node& node) {
  const std::span<const Node> sources = node.sources();
  switch (node.op()) {
    case Op::Concat:
    case Op::Custom:
    case Op::Call: return sources.subspan(1);
    case Op::Gather:
    case Op::Update: return sources.first(2);
    case Op::Output:
    case Op::Scatter: return sources;
    case Op::Reduce:
    case Op::Scan:
    case Op::Sort: return sources.first(1);
    default: break;
  }
  if (is_view(node)) return sources.first(1);
  return is_arithmetic(node.op()) ? sources : sources.first(0);
}

Nodes live_tensors(const Node& outputs) {
  Nodes order = toposort(outputs);
  NodeSet live(outputs.sources().begin(), outputs.sources().end());
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (!live.contains(*node)) continue;
    for (const Node& operand : operands_of(*node)) live.insert(operand);
  }
  std::erase_if(order, [&](const Node& node) { return !live.contains(node); });
  return order;
}

double typical_bytes(const Node& tensor) {
  return static_cast<double>(typical(product(tensor.shape()))) * size_of(tensor.dtype());
}

bool is_free(const Node& node) {
  if (is_view(node) || node.dtype() == DType::Index || node.is(Op::Const) || node.is(Op::Symbol)) return true;
  if (!is_arithmetic(node.op())) return false;
  return node[0].dtype() == DType::Index || (node.is(Op::Cast) && size_of(node.dtype()) > size_of(node[0].dtype()));
}

AxisSet varying_axes(const Node& node, const NodeMap<AxisSet>& known) {
  if (is_view(node)) return varying_axes(node, known.at(node[0]));
  AxisSet axes = 0;
  if (is_arithmetic(node.op())) {
    for (const Node& operand : node.sources()) axes |= known.at(operand);
    return axes;
  }
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (node.shape()[axis].max() != 1) axes |= 1U << axis;
  }
  return axes;
}

void VaryingAxes::note(const Node& root) {
  for (const Node& node : toposort(root, [&](const Node& node) { return !known_.contains(node); })) {
    if (!known_.contains(node)) known_.emplace(node, varying_axes(node, known_));
  }
}

bool is_contraction(const Node& node, const NodeMap<AxisSet>& varying) {
  if (!node.is(Op::Reduce) || node.as<ReduceInfo>().op != Op::Add || !node[0].is(Op::Mul)) return false;
  const AxisSet a = varying.at(node[0][0]);
  const AxisSet b = varying.at(node[0][1]);
  const auto count = [&](AxisSet axes) {
    Nodes extents;
    for (int axis = 0; axis < node.rank(); ++axis) {
      if ((axes >> axis & 1) != 0) extents.push_back(node.shape()[axis]);
    }
    return product(extents);
  };
  return tile::worth_tiling(node.dtype(), count(a & ~b), count(b & ~a));
}

NodeMap<Upstream> survey(const Nodes& live, const NodeSet& stored) {
  NodeMap<Upstream> known;
  NodeMap<AxisSet> varying;
  NodeMap<Cost> costs;  // Of reading a tensor: through its operands if it is cheap, otherwise from memory.
  NodeMap<Recipe> recipes;
  Regions regions(live, stored);
  for (const Node& node : live) {
    varying.emplace(node, varying_axes(node, varying));
    Upstream facts;
    facts.tiled = node.is(Op::Call) || is_contraction(node, varying);
    for (const Node& operand : operands_of(node)) facts.depth = std::max(facts.depth, known.at(operand).depth);
    facts.depth += facts.tiled ? 1 : 0;
    facts.frees = facts.tiled && node.is(Op::Reduce) && frees_operands(node, known);
    regions.visit(node, facts, known);
    facts.norm_cost = norm_cost_of(node, known);

    Cost cost{.operations = operations_of(node)};
    for (const Node& operand : operands_of(node)) {
      cost.operations += costs.at(operand).operations;
      cost.bytes += costs.at(operand).bytes;
    }
    // Moving a norm into the kernel that uses it would leave its reductions behind, as kernels of their own.
    const Node spread = node.is(Op::Expand) && !is_invertible(node) ? known.at(node[0]).anchor : Node();
    if (spread && !known.at(spread).tiled) cost.operations += kStoreCost;
    const bool pointwise = is_arithmetic(node.op()) || node.is(Op::Concat);
    const double bytes = typical_bytes(node);
    // If either must be stored, that costs no more for a norm's scale and shift than for the value that only they use.
    const bool ends_chain = node.is(Op::Fma) && is_arithmetic(node[0].op()) && node[0].shape() == node.shape() &&
                            !known.at(node[0]).cheap && regions.consumers(node[0]) == 1;
    if (ends_chain) cost.operations += kStoreCost;
    // The margin lets small broadcast operands, such as a bias, come along.
    facts.cheap =
        is_free(node) || (pointwise && !facts.closes && cost.operations <= kStoreCost && cost.bytes <= 1.25 * bytes);
    costs.emplace(node, facts.cheap && !stored.contains(node) ? cost : Cost{.bytes = bytes});
    Recipe recipe{.operations = operations_of(node)};
    for (const Node& operand : operands_of(node)) recipe.add(recipes.at(operand));
    facts.light = is_free(node) || (is_arithmetic(node.op()) && !facts.closes && recipe.is_light(bytes));
    recipes.emplace(node, facts.light && !stored.contains(node) ? std::move(recipe) : Recipe{.sources = {node}});
    known.emplace(node, std::move(facts));
  }
  return known;
}

}  // namespace pellucid::schedule
