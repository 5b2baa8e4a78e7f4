#include "interp/sample.h"

#include <algorithm>
#include <map>
#include <numbers>
#include <numeric>
#include <set>
#include <span>
#include <utility>

#include "ops/attention.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid::interp {
namespace {

using namespace ir;

constexpr std::size_t kMostPicks = 256;
constexpr std::size_t kFewestPicks = 16;
/// The time of one element of bounded arithmetic, or of fetching one from a device, in multiply-adds.
constexpr double kElementCost = 8;
/// A sample that costs more gives up the edges of tiles, on its leading axes first.
constexpr double kCostOfEdges = 5e7;
constexpr std::size_t kCornersAndOne = 3;

std::int64_t product_of(std::span<const std::int64_t> extents) {
  return std::accumulate(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies());
}

Node rescaled(const Node& x) { return x * std::numbers::log2e / std::numbers::log2e; }

/// Fused attention may round its weights to the operands' type, and scale its scores before it shifts them.
Node attention_definition(const Nodes& sources) {
  const NodeSet arguments(sources.begin() + 1, sources.end());
  const DType stored = sources[1].dtype();
  return transform(
      sources[0],
      [&](const Node& node, Nodes inner) {
        if (arguments.contains(node) || !node.is(Op::Exp)) return node.with_sources(std::move(inner));
        if (inner[0].is(Op::Sub)) inner[0] = rescaled(inner[0][0]) - rescaled(inner[0][1]);
        const Node weight = node.with_sources(std::move(inner));
        return is_half(stored) ? cast(Node(Op::Narrow, stored, {weight}), node.dtype()) : weight;
      },
      [&](const Node& node) { return !arguments.contains(node); });
}

/// Some coordinates along one axis.
struct Selection {
  int axis = 0;
  Ints picks;

  bool operator==(const Selection&) const = default;
};

Node with_item(const Node& items, std::size_t position, std::int64_t value) {
  Nodes changed = items.sources();
  changed.at(position) = index(value);
  return tuple(std::move(changed));
}

/// Moves a selection from a graph's root towards its leaves, so that what it drops is never computed.
class Selector {
 public:
  explicit Selector(const Bindings& bindings) : bindings_(bindings) {}

  [[nodiscard]] Ints extents_of(const Node& tensor) const {
    Ints extents;
    for (const Node& extent : tensor.shape()) extents.push_back(evaluate(extent, bindings_).integer());
    return extents;
  }

  [[nodiscard]] double cost_of(const Node& root) const {
    const auto count = [&](const Node& x) {
      const Ints extents = extents_of(x);
      return std::accumulate(extents.begin(), extents.end(), 1.0, std::multiplies());
    };
    // Arithmetic on an expanded tensor costs what the tensor does.
    NodeMap<double> distinct;
    double cost = count(root);
    for (const Node& node : toposort(root)) {
      double& elements = distinct[node] = count(node);
      if (node.is(Op::Expand) || (is_arithmetic(node.op()) && node.size() == 1)) elements = distinct.at(node[0]);
      if (node.is(Op::Mul)) {
        cost += elements;
      } else if (is_arithmetic(node.op()) || node.is(Op::Param)) {
        cost += kElementCost * elements;
      }
    }
    return cost;
  }

  /// The graph over Params that stand for parts of its own.
  [[nodiscard]] Node over_parts(const Node& root) {
    return transform(root, [&](const Node& node, Nodes sources) {
      if (!node.is(Op::Param)) return node.with_sources(std::move(sources));
      const Part whole{extents_of(node), std::vector<Ints>(node.rank())};
      return param(slot_of({static_cast<int>(node.number()), whole}), node.dtype(), node.shape());
    });
  }

  /// Gives the parts that the sample still uses the first slots.
  void number_inputs(Sample& sample) const {
    NodeMap<Node> numbered;
    for (const Node& input : find_all(sample.tensor, Op::Param)) {
      numbered.emplace(input, param(static_cast<int>(sample.inputs.size()), input.dtype(), input.shape()));
      sample.inputs.push_back(inputs_[input.number()]);
    }
    sample.tensor = substitute(sample.tensor, numbered);
  }

  [[nodiscard]] Node select(const Node& root, const Selection& selection) {
    struct Use {
      Selection selection;
      Node result;
    };
    NodeMap<std::vector<Use>> uses{{root, {{selection}}}};
    const auto use_of = [&](const Node& node, const Selection& wanted) {
      std::vector<Use>& known = uses[node];
      const auto found = std::ranges::find(known, wanted, &Use::selection);
      return found != known.end() ? &*found : &known.emplace_back(Use{wanted});
    };
    const Nodes order = toposort(root);
    for (auto node = order.rbegin(); node != order.rend(); ++node) {
      for (const Use& use : uses[*node]) {
        for (const auto& [source, inner] : passed_on(*node, use.selection)) use_of((*node)[source], inner);
      }
    }
    for (const Node& node : order) {
      for (Use& use : uses[node]) {
        const Passed passed = passed_on(node, use.selection);
        Nodes sources = node.sources();
        for (const auto& [source, inner] : passed) sources[source] = use_of(node[source], inner)->result;
        use.result = passed.empty() && !node.is(Op::Expand) ? stopped(node, use.selection)
                                                            : rebuilt(node, std::move(sources), use.selection);
      }
    }
    return use_of(root, selection)->result;
  }

 private:
  /// For each source that a selection moves on to, what it becomes there.
  using Passed = std::vector<std::pair<std::size_t, Selection>>;

  using Input = std::pair<int, Part>;

  int slot_of(const Input& input) {
    const auto [known, fresh] = slots_.try_emplace(input, static_cast<int>(inputs_.size()));
    if (fresh) inputs_.push_back(input);
    return known->second;
  }

  /// For a node that passes the selection on to none of its sources.
  Node stopped(const Node& node, const Selection& selection) {
    if (node.is(Op::Reshape)) return through_merged_axes(node, selection);
    if (!node.is(Op::Param)) return gathered(node, selection);
    Input input = inputs_[node.number()];
    Ints& picks = input.second.picks[selection.axis];
    const Ints before = std::exchange(picks, selection.picks);
    for (std::int64_t& pick : picks) pick = before.empty() ? pick : before[pick];
    return param(slot_of(input), node.dtype(),
                 with_item(tuple(node.shape()), selection.axis, std::ssize(picks)).sources());
  }

  /// Where the selected axis joins several of the source, each of those keeps the coordinates that some pick has.
  Node through_merged_axes(const Node& node, Selection selection) {
    Ints from = extents_of(node[0]);
    const Ints to = extents_of(node);
    const std::int64_t before = product_of(std::span(to).first(selection.axis));
    const std::int64_t after = product_of(std::span(to).subspan(selection.axis + 1));
    std::int64_t extent = to[selection.axis];
    Node source = node[0];
    for (int axis = 0; axis < std::ssize(from) && before * extent * after != 0; ++axis) {
      const std::int64_t behind = product_of(std::span(from).subspan(axis + 1));
      if (product_of(std::span(from).first(axis)) % before != 0 || behind % after != 0) continue;
      const std::int64_t inner = behind / after;
      std::set<std::int64_t> used;
      for (const std::int64_t pick : selection.picks) used.insert(pick / inner % from[axis]);
      const std::int64_t count = std::ssize(used);
      if (count == from[axis]) continue;
      for (std::int64_t& pick : selection.picks) {
        const std::int64_t place = std::distance(used.begin(), used.find(pick / inner % from[axis]));
        pick = (pick / inner / from[axis] * count + place) * inner + pick % inner;
      }
      source = select(source, {axis, {used.begin(), used.end()}});
      extent = extent / std::exchange(from[axis], count) * count;
    }
    if (source == node[0]) return gathered(node, selection);
    return gathered(node.with_sources({source, with_item(node[1], selection.axis, extent)}), selection);
  }

  [[nodiscard]] Passed passed_on(const Node& node, const Selection& selection) const {
    const int axis = selection.axis;
    Passed all;
    for (std::size_t i = 0; i < node.size(); ++i) {
      if (node[i].rank() > 0) all.emplace_back(i, selection);
    }
    const auto keeps_extent = [&](const Node& source) { return extents_of(source)[axis] == extents_of(node)[axis]; };
    switch (node.op()) {
      case Op::Expand: return keeps_extent(node[0]) ? all : Passed{};
      case Op::Reduce: return all;
      case Op::After: return {{0, selection}};
      case Op::Permute: return {{0, {static_cast<int>(node.as<Ints>()[axis]), selection.picks}}};
      case Op::Concat: return axis != node.number() ? all : Passed{};
      case Op::Gather: return axis != node.number() ? all : Passed{{1, selection}};
      case Op::Scatter: return axis != 0 ? Passed{{0, selection}, {2, selection}} : Passed{};
      case Op::Scan:
      case Op::Sort: return axis + 1 != node.rank() ? all : Passed{};
      case Op::Update: return keeps_extent(node[1]) && node.as<Ints>()[axis] == 1 ? all : Passed{};
      case Op::Slice: {
        Selection inner = selection;
        const std::int64_t start = evaluate(node[1][axis], bindings_).integer();
        for (std::int64_t& pick : inner.picks) pick = start + pick * node.as<Ints>()[axis];
        return {{0, inner}};
      }
      case Op::Reshape: return through_reshape(extents_of(node[0]), extents_of(node), selection);
      default: return is_arithmetic(node.op()) ? all : Passed{};
    }
  }

  /// A selection passes if its axis is an axis of the source, or a part of one.
  static Passed through_reshape(const Ints& from, const Ints& to, const Selection& selection) {
    if (product_of(to) == 0) return {};
    const std::int64_t extent = to[selection.axis];
    const std::int64_t before = product_of(std::span(to).first(selection.axis));
    std::int64_t passed = 1;
    for (int axis = 0; axis < std::ssize(from); passed *= from[axis++]) {
      if (before % passed != 0 || from[axis] % (before / passed * extent) != 0) continue;
      const std::int64_t outer = before / passed;
      const std::int64_t inner = from[axis] / outer / extent;
      Selection result{axis, {}};
      for (std::int64_t o = 0; o < outer; ++o) {
        for (const std::int64_t pick : selection.picks) {
          for (std::int64_t i = 0; i < inner; ++i) result.picks.push_back((o * extent + pick) * inner + i);
        }
      }
      return {{0, result}};
    }
    return {};
  }

  static Node rebuilt(const Node& node, Nodes sources, const Selection& selection) {
    const auto resize = [&](Node& shape) { shape = with_item(shape, selection.axis, std::ssize(selection.picks)); };
    Argument argument = node.argument();
    if (node.is(Op::Reshape) || node.is(Op::Expand) || node.is(Op::Reduce)) resize(sources[1]);
    if (node.is(Op::Concat)) resize(sources[0]);
    if (node.is(Op::Slice)) {
      sources[1] = with_item(sources[1], selection.axis, 0);
      resize(sources[2]);
      std::get<Ints>(argument)[selection.axis] = 1;
    }
    return {node.op(), node.type(), std::move(sources), std::move(argument)};
  }

  static Node gathered(const Node& node, const Selection& selection) {
    const Node one = tuple(Nodes(node.rank(), index(1)));
    Nodes parts{with_item(one, selection.axis, std::ssize(selection.picks))};
    for (const std::int64_t pick : selection.picks) parts.push_back({Op::Reshape, DType::Index, {index(pick), one}});
    const Node line(Op::Concat, DType::Index, std::move(parts), std::int64_t{selection.axis});
    const Node shape = with_item(tuple(node.shape()), selection.axis, std::ssize(selection.picks));
    return {
        Op::Gather, node.type(), {node, Node(Op::Expand, DType::Index, {line, shape})}, std::int64_t{selection.axis}};
  }

  const Bindings& bindings_;
  std::vector<Input> inputs_;  ///< By slot.
  std::map<Input, int> slots_;
};

/// `count` coordinates below `extent`, in ascending order.
Ints picks_of(std::int64_t extent, std::size_t count, const Ints& tiles) {
  std::set<std::int64_t> picks;
  const auto pick = [&](std::int64_t at) {
    if (at >= 0 && at < extent && picks.size() < count) picks.insert(at);
  };
  pick(0);
  pick(extent - 1);
  for (const std::int64_t tile : tiles) {
    for (const std::int64_t edge : {(extent - 1) / tile * tile, tile}) {
      pick(edge - 1);
      pick(edge);
    }
  }
  for (std::uint64_t state = extent; picks.size() < count;) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    pick(static_cast<std::int64_t>((state >> 16) % extent));
  }
  return {picks.begin(), picks.end()};
}

}  // namespace

Node with_calls_opened(const Node& root) {
  return transform(root, [](const Node& node, Nodes sources) {
    if (!node.is(Op::Call)) return node.with_sources(std::move(sources));
    const std::optional<ops::Streamed> kind = ops::streamed_kind(node);
    if (!kind || is_gradient(*kind) || sources.size() == 1) return sources[0];
    // A peak is kept in base two, and the factor for that is rounded too.
    return kind == ops::Streamed::Peak ? rescaled(rescaled(sources[0])) : attention_definition(sources);
  });
}

std::int64_t Part::size() const {
  std::int64_t count = 1;
  for (std::size_t axis = 0; axis < extents.size(); ++axis)
    count *= picks[axis].empty() ? extents[axis] : std::ssize(picks[axis]);
  return count;
}

Ints Part::positions() const {
  Ints positions{0};
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    const std::int64_t count = picks[axis].empty() ? extents[axis] : std::ssize(picks[axis]);
    Ints longer;
    longer.reserve(positions.size() * count);
    for (const std::int64_t outer : positions) {
      for (std::int64_t i = 0; i < count; ++i)
        longer.push_back(outer * extents[axis] + (picks[axis].empty() ? i : picks[axis][i]));
    }
    positions = std::move(longer);
  }
  return positions;
}

Sample sample_of(const Node& tensor, const Bindings& bindings, const Ints& tiles, double budget) {
  Selector selector(bindings);
  const Node whole = selector.over_parts(with_calls_opened(tensor));
  const Ints extents = selector.extents_of(whole);
  const std::size_t fewest = std::max(kFewestPicks, 2 + 4 * tiles.size());
  std::vector<std::size_t> counts(extents.begin(), extents.end());
  Sample sample{{extents, std::vector<Ints>(extents.size())}, whole, {}, selector.cost_of(whole)};
  while (!counts.empty() && sample.cost > budget && product_of(extents) != 0) {
    auto axis = std::ranges::max_element(counts);
    if (*axis > fewest) {
      *axis = std::clamp(*axis / 2, fewest, std::max(kMostPicks, fewest));
    } else {
      axis = std::ranges::find_if(counts, [](std::size_t count) { return count > kCornersAndOne; });
      if (sample.cost <= kCostOfEdges || axis == counts.end()) break;
      *axis = std::max(*axis / 2, kCornersAndOne);
    }
    sample.tensor = whole;
    for (int each = 0; each < std::ssize(counts); ++each) {
      if (std::cmp_equal(counts[each], extents[each])) continue;
      sample.part.picks[each] = picks_of(extents[each], counts[each], tiles);
      sample.tensor = selector.select(sample.tensor, {each, sample.part.picks[each]});
    }
    sample.cost = selector.cost_of(sample.tensor);
  }
  selector.number_inputs(sample);
  return sample;
}

}  // namespace pellucid::interp
