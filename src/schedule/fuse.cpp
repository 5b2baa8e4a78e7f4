#include "schedule/fuse.h"

#include <fmt/core.h>

#include <algorithm>

#include "ir/custom.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/streamed.h"
#include "schedule/survey.h"
#include "symbolic/coordinates.h"
#include "tile/mirror.h"

namespace pellucid::schedule {
namespace {

using namespace ir;
using Anchor = Cluster::Anchor;

/// Ranges below this id belong to a cluster's root, and the others to its anchor.
constexpr int kAnchorRanges = kMaxRank;

/// Why a tensor cannot be computed where it is used. Empty if it can.
using Refusal = std::string_view;

Nodes reduced_extents(const Node& reduce) {
  Nodes extents;
  for (const std::int64_t axis : reduce.as<ReduceInfo>().axes) {
    if (!is_constant(reduce[0].shape()[axis], 1)) extents.push_back(reduce[0].shape()[axis]);
  }
  return extents;
}

/// Coordinates that run over a shape. An axis of extent 1 gets no range, unless it is one of the last `always`.
Nodes cover(const Nodes& shape, int first_id, Nodes& ranges, std::size_t always = 0) {
  Nodes coordinates;
  for (const Node& extent : shape) {
    const bool unit = is_constant(extent, 1);
    if (!unit || coordinates.size() + always >= shape.size())
      ranges.push_back(range(first_id + static_cast<int>(ranges.size()), extent));
    coordinates.push_back(unit ? index(0) : ranges.back());
  }
  return coordinates;
}

/// The ranges that `reduce` would run over at `use`: empty if it may take new ones, and nothing if it does not fit.
std::optional<Nodes> columns_for(const Node& reduce, const Use& use) {
  const Cluster& cluster = *use.cluster;
  if (use.irregular || cluster.anchor == Anchor::Tiled || cluster.anchor == Anchor::Ordered) return std::nullopt;
  const RangeSet used = tuple(use.coordinates).ranges() | use.gate.ranges();
  Nodes rows;
  Nodes unused;
  for (const Node& range : cluster.ranges) ((used & bit_of(range)) != 0 ? rows : unused).push_back(range);
  if (use.repeats && product(extents_of(rows)) != product(reduce.shape())) return std::nullopt;
  const Nodes& columns = cluster.anchor == Anchor::Rows ? cluster.columns : unused;
  if ((used & bits_of(columns)) != 0 || (bits_of(unused) & ~bits_of(columns)) != 0) return std::nullopt;
  return columns.empty() || extents_of(columns) == reduced_extents(reduce) ? std::optional(columns) : std::nullopt;
}

/// A kernel with no more elements takes about as long as its launch.
constexpr std::int64_t kFewElements = 1 << 13;

bool is_small(const Cluster& cluster) { return product(extents_of(cluster.ranges)).max() <= kFewElements; }

/// Whether a kernel that reduces rows needs the same elements for each of them, as it does the vector of a product.
bool is_for_every_row(const Cluster& cluster, const Nodes& coordinates) {
  const RangeSet columns = bits_of(cluster.columns);
  return cluster.anchor == Anchor::Rows && (tuple(coordinates).ranges() & ~columns) == 0 &&
         (bits_of(cluster.ranges) & columns) == 0 && !cluster.ranges.empty();
}

bool is_inside(const Nodes& coordinates, const Nodes& shape) {
  return std::ranges::equal(
      coordinates, shape, [](const Node& at, const Node& extent) { return at.min() >= 0 && at.max() < extent.min(); });
}

/// Whether a kernel needs each element also in the other half of an axis, as a rotation does.
bool are_mirrored(const Use& a, const Use& b) {
  if (a.cluster != b.cluster || a.gate != b.gate || a.repeats || b.repeats || a.irregular || b.irregular) return false;
  return std::ranges::any_of(find_all(tuple(a.coordinates), Op::Range), [&](const Node& range) {
    if (!tile::Mirror::fits(range)) return false;
    const tile::Mirror mirror(range);
    return mirror.swapped(tuple(a.coordinates)) == mirror.straight(tuple(b.coordinates));
  });
}

class Fuser {
 public:
  Fuser(const Prepared& graph, const std::vector<int>& donated)
      : donated_(donated.begin(), donated.end()),
        outputs_(graph.outputs.sources().begin(), graph.outputs.sources().end()),
        stored_(graph.stored),
        inlined_(graph.inlined),
        max_buffers_(graph.max_buffers),
        launches_cost_(graph.launches_cost) {
    const Nodes live = live_tensors(graph.outputs);
    stored_.insert(outputs_.begin(), outputs_.end());
    for (const Node& node : live) {
      if (is_write(node) && !is_fill(node[0])) stored_.insert(node[0]);
      if (node.is(Op::Output)) stored_.insert(node);
      if (!node.is(Op::Custom) && !node.is(Op::After)) continue;
      // An order holds only among kernels, so what must come first cannot be fused into a later one.
      for (const Node& other : std::span(node.sources()).subspan(1)) {
        if (node.is(Op::Custom) || other.rank() > 0) stored_.insert(other);
      }
    }
    upstream_ = survey(live, stored_);
    for (auto node = live.rbegin(); node != live.rend(); ++node) visit(*node);
  }

  Fusion take() { return std::move(fusion_); }

 private:
  void visit(const Node& node) {
    const std::vector<Use*> uses = std::move(uses_[node]);
    const std::vector<Cluster*>& writers = writers_[node];
    if (!writers.empty() && may_overwrite(node, *writers.front(), uses)) {
      writers.front()->in_place = is_write(writers.front()->root());
      writers.front()->overwritten.insert(node);
    }
    if (node.is(Op::Custom)) open_custom(node);
    if (node.is(Op::Custom) || node.is(Op::Output)) return;
    // Nothing reads an element of an empty tensor, so it needs no kernel.
    if (node.is(Op::Param) || is_constant(product(node.shape()), 0)) return;

    const bool wanted = stored_.contains(node);
    const Refusal refusal = wanted || uses.empty() ? Refusal() : refuse(node, uses);
    if (refusal.empty() && !wanted) {
      for (Use* use : uses) compute(*use);
      return;
    }
    if (Use* host = host_for(node, uses, writers)) {
      host->cluster->outputs.push_back(host);
      compute(*host);
      return;
    }
    Cluster& cluster = open(node);
    if (!refusal.empty()) {
      cluster.decisions.push_back({.site = "fusion",
                                   .op = std::string(name_of(node.op())),
                                   .chose = "store",
                                   .instead_of = "computing it where it is used",
                                   .because = std::string(refusal)});
    }
  }

  [[nodiscard]] bool may_overwrite(const Node& node, const Cluster& writer, const std::vector<Use*>& readers) const {
    if (outputs_.contains(node)) return false;
    if (node.is(Op::Param) && !donated_.contains(node.number())) return false;
    return std::ranges::all_of(readers, [&](const Use* use) {
      if (use->cluster != &writer) return use->cluster->order > writer.order;
      return writer.root().is(Op::Update) && use->coordinates == writer.outputs.front()->extra;
    });
  }

  /// Whether a kernel can take that many more buffers, and still an error word and a workspace.
  [[nodiscard]] bool has_room(const Cluster& cluster, std::size_t more) const {
    return max_buffers_ == 0 || loaded_.at(&cluster).size() + cluster.outputs.size() + more + 2 <= max_buffers_;
  }

  [[nodiscard]] Refusal refuse_anchor(const Node& anchor, const Use& use) const {
    if (!upstream_.at(anchor).tiled)
      return columns_for(anchor, use) ? "" : "its reduction does not run along the rows of the kernel that uses it";
    if (use.cluster->anchor != Anchor::None) return "the kernel that uses it has a reduction of its own";
    if (upstream_.at(anchor).frees && upstream_.at(use.cluster->root()).depth > upstream_.at(anchor).depth)
      return "the kernel that uses it runs much later, and its large operands would live until then";
    return use.spine != nullptr ? "" : "it is not used element by element";
  }

  /// Whether a tensor is part of the norm of a vector, which the kernels that multiply by that can each compute.
  [[nodiscard]] bool joins_each_row(const Node& node, const std::vector<Use*>& uses) const {
    const Upstream& facts = upstream_.at(node);
    if (!launches_cost_ || facts.tiled || facts.norm_cost > kMostNormCost) return false;
    if (facts.norm_cost == 0 ? !facts.light : facts.closes && upstream_.at(facts.anchor).norm_cost == 0) return false;
    return std::ranges::all_of(uses, [&](const Use* use) {
      return !use->irregular && is_for_every_row(*use->cluster, use->coordinates) &&
             (!node.is(Op::Reduce) || reduced_extents(node) == extents_of(use->cluster->columns));
    });
  }

  [[nodiscard]] Refusal refuse(const Node& node, const std::vector<Use*>& uses) const {
    if (is_free(node) || inlined_.contains(node)) return "";
    if (is_write(node) || node.is(Op::Scan) || node.is(Op::Sort)) return "it is computed in order, in memory";
    const auto full = [](const Use* use) { return use->cluster->size >= kMaxKernelSize; };
    if (std::ranges::any_of(uses, full)) return "the kernel that uses it is large already";
    const auto crowded = [&](const Use* use) { return !has_room(*use->cluster, operands_of(node).size() - 1); };
    if (operands_of(node).size() > 1 && std::ranges::any_of(uses, crowded))
      return "the kernel that uses it would take more buffers than the target allows";
    const Upstream& facts = upstream_.at(node);
    if (facts.cheap || joins_each_row(node, uses)) return "";
    if (uses.size() > 1 && facts.light && std::ranges::none_of(uses, &Use::repeats)) return "";
    const bool paired = launches_cost_ && uses.size() == 2 && is_small(*uses[0]->cluster) &&
                        !(facts.anchor && upstream_.at(facts.anchor).tiled) && are_mirrored(*uses[0], *uses[1]);
    if (uses.size() > 1 && !paired)
      return "it is used in several places, and storing it costs less than computing it again";
    const Use& use = *uses.front();
    if (facts.closes) return refuse_anchor(facts.anchor, use);
    // A value of a row, such as its scale, is computed once for the row if its reduction is.
    const bool per_row = facts.anchor && !upstream_.at(facts.anchor).tiled && columns_for(facts.anchor, use);
    return use.repeats && !per_row ? "each of its elements is used many times" : "";
  }

  /// The use at which the first kernel that needs `node` can store it for the later ones.
  [[nodiscard]] Use* host_for(const Node& node, const std::vector<Use*>& uses,
                              const std::vector<Cluster*>& writers) const {
    if (uses.empty() || !is_arithmetic(node.op()) || upstream_.at(node).closes) return nullptr;
    Use* first = *std::ranges::max_element(uses, {}, [](const Use* use) { return use->cluster->order; });
    const Cluster& cluster = *first->cluster;
    if (std::ranges::count(uses, &cluster, &Use::cluster) > 1 || first->spine == nullptr) return nullptr;
    if (!writers.empty() && writers.back()->order >= cluster.order) return nullptr;
    if (!has_room(cluster, operands_of(node).size())) return nullptr;
    return cluster.anchor == Anchor::Ordered || cluster.size >= kMaxKernelSize ? nullptr : first;
  }

  Cluster& open(const Node& root) {
    Cluster& cluster = fusion_.clusters.emplace_back();
    cluster.order = fusion_.clusters.size();
    const bool along_rows = root.is(Op::Scan) || root.is(Op::Sort);
    if (along_rows || root.is(Op::Scatter)) cluster.anchor = Anchor::Ordered;
    const Nodes& shape = is_write(root) ? operands_of(root).back().shape() : root.shape();
    const std::size_t always = root.is(Op::Scatter) ? shape.size() : static_cast<std::size_t>(along_rows);
    Use& use = fusion_.uses.emplace_back(Use{root, &cluster, cover(shape, 0, cluster.ranges, always), boolean(true)});
    use.spine = &use;
    cluster.outputs.push_back(&use);
    if (is_write(root) && !is_fill(root[0])) writers_[root[0]].push_back(&cluster);
    compute(use);
    return cluster;
  }

  /// A custom kernel fuses with nothing. Its uses only say that it reads stored tensors.
  void open_custom(const Node& custom) {
    Cluster& cluster =
        fusion_.clusters.emplace_back(Cluster{.order = fusion_.clusters.size() + 1, .anchor = Anchor::Ordered});
    cluster.outputs.push_back(&fusion_.uses.emplace_back(Use{custom, &cluster}));
    const std::vector<int> written = written_slots(kernel_of(custom).grid);
    for (int slot = 0; const Node& tensor : operands_of(custom)) {
      if (std::ranges::find(written, slot++) != written.end()) {
        writers_[tensor].push_back(&cluster);
      } else {
        uses_[tensor].push_back(&fusion_.uses.emplace_back(Use{tensor, &cluster}));
      }
    }
  }

  /// How an op needs an operand, beside its coordinates.
  struct Need {
    bool one_to_one = false;
    bool repeats = false;
    bool irregular = false;
    Node gate;
  };

  void need(Use& user, const Node& tensor, Nodes coordinates, Need how) {
    if (tensor.rank() == 0 && !coordinates.empty()) {
      coordinates.clear();
      how = {.repeats = true};
    }
    for (Node& coordinate : coordinates) coordinate = simplify_(coordinate);
    Node gate = how.gate ? simplify_(user.gate & how.gate) : user.gate;
    // What one row may read, the others may too, and then they share it.
    if (!user.irregular && !how.irregular && (gate.ranges() & bits_of(user.cluster->columns)) == 0 &&
        is_for_every_row(*user.cluster, coordinates) && is_inside(coordinates, tensor.shape())) {
      gate = boolean(true);
    }
    // A scalar that is written into the kernel is the same wherever it is used.
    if (tensor.is(Op::Const) || tensor.is(Op::Symbol)) {
      user.operands.push_back(&fusion_.uses.emplace_back(Use{tensor, user.cluster}));
      return;
    }
    std::vector<Use*>& own = loaded_[user.cluster][tensor];
    const auto same =
        std::ranges::find_if(own, [&](const Use* use) { return use->coordinates == coordinates && use->gate == gate; });
    const bool fresh = same == own.end();
    Use* use =
        fresh ? own.emplace_back(&fusion_.uses.emplace_back(Use{tensor, user.cluster, coordinates, gate})) : *same;
    if (fresh) uses_[tensor].push_back(use);
    use->repeats |= user.repeats || how.repeats;
    use->irregular |= user.irregular || how.irregular;
    if (use->spine == nullptr && how.one_to_one && user.spine != nullptr) use->spine = &user;
    user.operands.push_back(use);
  }

  void compute(Use& use) {
    const Node& node = use.tensor;
    const Nodes& at = use.coordinates;
    use.computed = true;
    loaded_[use.cluster].erase(node);
    use.cluster->uses.push_back(&use);
    if (!is_free(node)) use.cluster->size += node.is(Op::Concat) ? static_cast<int>(node.size()) : 1;
    if (is_view(node)) {
      const bool invertible = is_invertible(node);
      need(use, node[0], source_coordinates(node, at),
           {.one_to_one = invertible, .repeats = node.is(Op::Expand) && !invertible});
      return;
    }
    switch (node.op()) {
      case Op::Concat: compute_concat(use); break;
      case Op::Gather: compute_gather(use); break;
      case Op::Reduce: compute_reduce(use); break;
      case Op::Call: compute_streamed(use); break;
      case Op::Update:
        for (const Node& coordinate : sliced_coordinates(node[2], node.as<Ints>(), at))
          use.extra.push_back(simplify_(coordinate));
        need(use, node[1], at, {.one_to_one = true});
        break;
      case Op::Scatter:
        need(use, node[1], {at[0]}, {.repeats = at.size() > 1});
        need(use, node[2], at, {});
        break;
      default:
        for (const Node& operand : operands_of(node)) need(use, operand, at, {.one_to_one = is_arithmetic(node.op())});
    }
  }

  void compute_concat(Use& use) {
    const std::int64_t axis = use.tensor.number();
    const Node& position = use.coordinates[axis];
    const std::span<const Node> parts = operands_of(use.tensor);
    Node start = index(0);
    for (const Node& part : parts) {
      const Node end = simplify_(start + part.shape()[axis]);
      const Node gate = simplify_(le(start, position) & (&part == &parts.back() ? boolean(true) : lt(position, end)));
      if (start != end && !is_constant(gate, 0)) {
        Nodes coordinates = use.coordinates;
        coordinates[axis] = position - start;
        use.extra.push_back(gate);
        // In a small kernel, the sums that each row computes in vain cost less than launches for the parts.
        const bool shared = launches_cost_ && parts.size() == 2 && is_small(*use.cluster) &&
                            use.cluster->anchor != Anchor::Tiled &&
                            (gate.ranges() & bits_of(use.cluster->columns)) == 0;
        need(use, part, coordinates, {.irregular = !is_constant(gate, 1) && !shared, .gate = gate});
      }
      start = end;
    }
  }

  void compute_gather(Use& use) {
    const Node& node = use.tensor;
    const Node& extent = node[0].shape()[node.number()];
    Nodes coordinates = use.coordinates;
    coordinates[node.number()] =
        symbol(fmt::format("gathered {}", fusion_.uses.size()), 0, std::max<std::int64_t>(extent.max() - 1, 0));
    use.extra = {coordinates[node.number()]};
    need(use, node[0], coordinates, {.repeats = true, .irregular = true, .gate = lt(0, extent)});
    need(use, node[1], use.coordinates, {.one_to_one = true});
  }

  /// Makes the cluster run over the anchor's own axes, and returns the anchor's coordinates in them.
  static Nodes take_over(const Use& anchor, std::size_t always) {
    Cluster& cluster = *anchor.cluster;
    cluster.anchor = Anchor::Tiled;
    cluster.ranges.clear();
    Nodes own = cover(anchor.tensor.shape(), kAnchorRanges, cluster.ranges, always);
    Nodes at = own;
    for (const Use* use = &anchor; use->spine != use; use = use->spine) {
      if (is_view(use->spine->tensor)) at = view_coordinates(use->spine->tensor, at);
    }
    for (std::size_t axis = 0; axis < at.size(); ++axis) {
      const Node& root = cluster.outputs.front()->coordinates[axis];
      if (root.is(Op::Range)) cluster.renamed.emplace(root, at[axis]);
    }
    return own;
  }

  void compute_reduce(Use& use) {
    const Node& node = use.tensor;
    Cluster& cluster = *use.cluster;
    Nodes at = use.coordinates;
    if (upstream_.at(node).tiled) {
      at = take_over(use, 0);
    } else {
      use.extra = is_for_every_row(cluster, at) ? cluster.columns : columns_for(node, use).value_or(Nodes());
      cluster.anchor = Anchor::Rows;
    }
    if (use.extra.empty())
      cover(reduced_extents(node),
            kAnchorRanges + (cluster.anchor == Anchor::Tiled ? static_cast<int>(cluster.ranges.size()) : 0), use.extra);
    cluster.columns = use.extra;
    auto column = use.extra.begin();
    for (const std::int64_t axis : node.as<ReduceInfo>().axes)
      at[axis] = is_constant(node[0].shape()[axis], 1) ? index(0) : *column++;
    // Every element of the source is read once, however often the result is.
    const bool repeats = std::exchange(use.repeats, false);
    need(use, node[0], at, {});
    use.repeats = repeats;
  }

  void compute_streamed(Use& use) {
    const Node& call = use.tensor;
    const Nodes at = take_over(use, 2);
    const int next = kAnchorRanges + static_cast<int>(use.cluster->ranges.size());
    use.extra = streamed_ranges(call, next);
    std::size_t source = 1;
    for (Nodes& coordinates : streamed_coordinates(call, at, use.extra))
      need(use, call[source++], std::move(coordinates), {.repeats = true});
  }

  std::unordered_set<std::int64_t> donated_;
  NodeSet outputs_;
  NodeSet stored_;
  const NodeSet& inlined_;
  std::size_t max_buffers_;
  bool launches_cost_;
  /// What each needs and, so far, does not compute, with its own uses of that.
  std::unordered_map<const Cluster*, NodeMap<std::vector<Use*>>> loaded_;
  NodeMap<Upstream> upstream_;
  NodeMap<std::vector<Use*>> uses_;
  NodeMap<std::vector<Cluster*>> writers_;  ///< The updates of a tensor, the last to run first.
  Rewriter simplify_{simplify_rules()};
  Fusion fusion_;
};

}  // namespace

Fusion fuse(const Prepared& graph, const std::vector<int>& donated) { return Fuser(graph, donated).take(); }

}  // namespace pellucid::schedule
