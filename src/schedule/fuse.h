#pragma once

#include <deque>
#include <vector>

#include "pellucid/base/decision.h"
#include "schedule/movement.h"
#include "schedule/prepare.h"

namespace pellucid::schedule {

/// Past this many ops, a kernel takes longer to compile than fusion saves.
inline constexpr int kMaxKernelSize = 256;

struct Cluster;

/// One kernel's need for the elements of one tensor.
struct Use {
  ir::Node tensor;
  Cluster* cluster = nullptr;
  ir::Nodes coordinates;
  ir::Node gate;  ///< Where this is false, the coordinates may lie outside the tensor.

  bool repeats = false;    ///< An element is needed more than once.
  bool irregular = false;  ///< Behind a gate, or at coordinates read from data.
  /// The use that needs this one, if each element of this tensor leads to exactly one of the cluster's root.
  const Use* spine = nullptr;

  bool computed = false;  ///< Otherwise it is loaded.
  std::vector<Use*> operands;
  /// What the op adds: a reduction's ranges, the gate of each part of a concat, the stand-in for a gather's index, or
  /// the coordinates that an update writes.
  ir::Nodes extra;
};

/// The tensors that one kernel computes.
struct Cluster {
  enum class Anchor : std::uint8_t { None, Rows, Tiled, Ordered };

  std::size_t order = 0;  ///< Clusters run from the highest order to the lowest.
  Anchor anchor = Anchor::None;
  ir::Nodes ranges;
  ir::Nodes columns;  ///< What all its reductions run over. They may be among its ranges, as in a softmax.
  /// A tiled anchor replaces the root's ranges by its own: each of the former in terms of the latter.
  ir::NodeMap<ir::Node> renamed;

  std::vector<Use*> uses;     ///< The computed ones, each before its operands.
  std::vector<Use*> outputs;  ///< The first is the root.
  int size = 0;
  bool in_place = false;    ///< The root is an Update or a Scatter that overwrites its source.
  ir::NodeSet overwritten;  ///< The same for the tensors that a custom kernel writes.
  std::vector<Decision> decisions;

  [[nodiscard]] const ir::Node& root() const { return outputs.front()->tensor; }
};

struct Fusion {
  std::deque<Cluster> clusters;  ///< The last to run comes first.
  std::deque<Use> uses;
};

/// Decides which tensors are stored and which kernel computes the others, from the outputs backwards.
Fusion fuse(const Prepared& graph, const std::vector<int>& donated);

inline bool is_write(const ir::Node& node) { return node.is(ir::Op::Update) || node.is(ir::Op::Scatter); }

/// Whether a tensor is one constant throughout. Each write to it fills memory of its own, which costs less than a copy.
inline bool is_fill(const ir::Node& node) { return under_views(node).is(ir::Op::Const); }

}  // namespace pellucid::schedule
