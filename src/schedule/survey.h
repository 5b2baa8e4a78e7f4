#pragma once

#include "pellucid/ir/graph.h"
#include "schedule/movement.h"

namespace pellucid::schedule {

/// The tensors that a node computes with: not its shapes and starts, a Call's definition, or what an After follows.
std::span<const ir::Node> operands_of(const ir::Node& node);

/// The tensors that `outputs` need, each after its operands.
ir::Nodes live_tensors(const ir::Node& outputs);

/// The size of a tensor whose symbolic extents are typical().
double typical_bytes(const ir::Node& tensor);

/// Whether a node costs nothing to compute again: a view, index arithmetic or a widening cast.
bool is_free(const ir::Node& node);

/// The axes along which a tensor is not a mere broadcast, given the same for its operands.
AxisSet varying_axes(const ir::Node& node, const ir::NodeMap<AxisSet>& known);

/// Those axes for the tensors of a graph that is still being built.
class VaryingAxes {
 public:
  /// Learns them for a tensor, and for all that it is computed from.
  void note(const ir::Node& root);
  AxisSet of(const ir::Node& tensor) {
    note(tensor);
    return known_.at(tensor);
  }
  [[nodiscard]] const ir::NodeMap<AxisSet>& known() const { return known_; }

 private:
  ir::NodeMap<AxisSet> known_;
};

/// Whether a node is a sum of products in which each factor is reused enough to be worth tiles.
bool is_contraction(const ir::Node& node, const ir::NodeMap<AxisSet>& varying);

/// The highest `norm_cost` that is worth paying in each row of a product, to save a launch.
inline constexpr int kMostNormCost = 10;

/// What fusion needs to know of the graph above a tensor.
struct Upstream {
  bool tiled = false;   ///< It is a contraction or an attention, which lays out its whole kernel.
  bool cheap = false;   ///< Computing it again costs less than storing and loading it.
  bool light = false;   ///< The same, as long as no kernel needs an element twice.
  ir::Node anchor;      ///< A reduction that it is computed from element by element, or itself.
  bool closes = false;  ///< Every use of the anchor passes through this tensor.
  /// If it is a reduction to one number or follows from one, as the norm of a vector does: the operations for each
  /// element since that vector. Otherwise 0.
  int norm_cost = 0;
  int depth = 0;       ///< The most tiled tensors along one path to it, itself included.
  bool frees = false;  ///< It is a product whose computed operands are many times its size.
};

ir::NodeMap<Upstream> survey(const ir::Nodes& live, const ir::NodeSet& stored);

}  // namespace pellucid::schedule
