#include "collectives/partition.h"

#include <fmt/core.h>

#include <algorithm>

#include "ops/collectives.h"
#include "ops/movement.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::collectives {
namespace {

using ir::index;
using Ways = ir::NodeMap<Way>;

constexpr Split kWhole;

bool is_placement(const Node& node) { return node.is(Op::Copy) || node.is(Op::Shard) || ops::is_placed_like(node); }

/// A view or a widening cast. Its source has no more bytes, so that is the better one to send.
bool is_thin(const Node& node) {
  return (is_view(node) && !node.is(Op::Slice)) || (node.is(Op::Cast) && bytes_of(node[0]) <= bytes_of(node));
}

/// Such as the terms of a matrix product, which must never be stored or sent.
bool is_outer_product(const Node& node) {
  return ir::is_arithmetic(node.op()) &&
         std::ranges::all_of(node.sources(), [](const Node& x) { return x.rank() == 0 || x.is(Op::Expand); });
}

double bytes_to_send(const Node& node) {
  const Node* at = &node;
  while (is_thin(*at)) at = &(*at)[0];
  return bytes_of(*at);
}

/// Of the ways that take some operand as it is, the one that sends the least of the others.
Way cheapest_way(const Node& node, const Ways& known, int members) {
  const std::span<const Node> operands = operands_of(node).first(node.is(Op::After) ? 1 : operands_of(node).size());
  std::optional<Way> best;
  double least = 0;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Split given = known.at(operands[i]).result;
    const std::optional<Way> way = given.is_whole() ? std::nullopt : way_from(node, i, given, members);
    if (!way) continue;
    double sent = 0;
    for (std::size_t other = 0; other < operands.size(); ++other) {
      const Split has = known.at(operands[other]).result;
      if (!has.is_whole() && has != way->operands[other]) sent += bytes_to_send(operands[other]);
    }
    if (best && sent >= least) continue;
    best = way;
    least = sent;
  }
  return best ? *best : *way_to(node, kWhole, members);
}

/// The way of each tensor that follows from those of its operands.
Ways natural_ways(const Nodes& order, const Given& inputs, int members) {
  Ways ways;
  for (const Node& node : order) {
    if (node.is(Op::Param)) {
      ways[node] = {inputs.at(node.number()).value_or(kWhole), {}, {}};
    } else if (is_placement(node)) {
      Split split = node.is(Op::Call) ? ways.at(node[1]).result : kWhole;
      if (node.is(Op::Shard)) split = {static_cast<int>(node.number())};
      if (!divides(node.shape(), split, members)) split = kWhole;
      ways[node] = {split, {split}, {}};
    } else {
      ways[node] = cheapest_way(node, ways, members);
    }
  }
  return ways;
}

std::string describe(const Node& node) {
  return fmt::format("{} {} {}", node.is(Op::Call) ? node.as<std::string>() : std::string(name_of(node.op())),
                     name_of(node.dtype()), ops::describe(node.shape()));
}

/// Walks from the outputs back to learn in which splits each tensor is wanted, and then forwards to build those.
class Partitioner {
 public:
  Partitioner(const Node& outputs, const Given& inputs, const std::vector<std::string>& members)
      : inputs_(inputs), members_(static_cast<int>(members.size())) {
    for (const std::string& member : members) group_.push_back(ops::device_node(member));
    const Nodes order = tensors_of(outputs);
    ways_ = natural_ways(order, inputs, members_);
    for (const std::optional<Split>& input : inputs) result_.inputs.push_back(input.value_or(kWhole));

    for (const Node& output : outputs.sources()) want(output, ways_.at(output).result, output);
    for (auto node = order.rbegin(); node != order.rend(); ++node) plan(*node);
    for (const Node& node : order) build(node);
    Nodes pieces;
    for (const Node& output : outputs.sources())
      pieces.push_back(piece(output, result_.results.emplace_back(ways_.at(output).result)));
    result_.outputs = ir::tuple(std::move(pieces));
  }

  Partition take() { return std::move(result_); }

 private:
  struct Want {
    Split split;
    Node user;
  };

  struct Work {
    std::vector<Want> wants;
    std::vector<Way> computed;
    std::vector<std::pair<Split, Node>> pieces;
  };

  void want(const Node& node, Split split, const Node& user) {
    std::vector<Want>& wants = work_[node].wants;
    if (std::ranges::count(wants, split, &Want::split) == 0) wants.push_back({split, user});
  }

  void compute(const Node& node, Way way, const Node& user) {
    const std::span<const Node> operands = operands_of(node);
    // What only has to come earlier may lie as it does.
    for (std::size_t i = 1; node.is(Op::After) && i < operands.size(); ++i)
      way.operands[i] = ways_.at(operands[i]).result;
    for (std::size_t i = 0; i < operands.size(); ++i) want(operands[i], way.operands[i], is_thin(node) ? user : node);
    work_[node].computed.push_back(std::move(way));
  }

  void plan(const Node& node) {
    const std::vector<Want>& wants = work_[node].wants;
    Way& natural = ways_.at(node);
    if (node.is(Op::Param) && !inputs_[node.number()] && wants.size() == 1)
      natural.result = result_.inputs[node.number()] = wants.front().split;

    // If only pieces of a whole tensor are wanted, no member computes more than its own.
    const bool spare = natural.result.is_whole() && !natural.combine && wants.size() == 1;
    const bool flexible = !is_placement(node) && (spare || is_thin(node) || is_outer_product(node));
    Node user;
    for (const Want& each : wants) {
      const bool other = flexible && each.split != natural.result;
      if (const std::optional<Way> way = other ? way_to(node, each.split, members_) : std::nullopt) {
        compute(node, *way, each.user);
      } else if (!user) {
        user = each.user;
      }
    }
    if (user) compute(node, natural, user);
  }

  [[nodiscard]] Node piece(const Node& node, Split split) const {
    for (const auto& [own, value] : work_.at(node).pieces) {
      if (own == split) return value;
    }
    return {};
  }

  void build(const Node& node) {
    Work& work = work_.at(node);
    for (const Way& way : work.computed) {
      Nodes operands;
      for (const Node& operand : operands_of(node)) operands.push_back(piece(operand, way.operands[operands.size()]));
      const Nodes shape = piece_shape(node.shape(), way.result, members_);
      const Node value = node.is(Op::Param)   ? ir::param(static_cast<int>(node.number()), node.dtype(), shape)
                         : is_placement(node) ? operands[0]
                                              : with_operands(node, operands, shape);
      const Split split = way.combine && work.wants.size() == 1 ? work.wants.front().split : way.result;
      work.pieces.emplace_back(split, way.combine ? combined(node, *way.combine, value, split) : value);
    }
    for (const Want& each : work.wants) {
      if (piece(node, each.split)) continue;
      if (!piece(node, kWhole)) work.pieces.emplace_back(kWhole, gathered(node, each.user));
      if (!each.split.is_whole()) work.pieces.emplace_back(each.split, own_piece(piece(node, kWhole), each.split));
    }
  }

  /// A shape as [..., rounds, members, block, ...].
  struct Blocks {
    Nodes shape;
    int axis = 0;  ///< Of the members.
  };

  [[nodiscard]] Blocks blocks_of(const Nodes& shape, Split split) const {
    Nodes before(shape.begin(), shape.begin() + split.axis);
    Nodes after(shape.begin() + split.axis + 1, shape.end());
    if (std::ssize(shape) + 2 > ir::kMaxRank) {
      before = {ir::product(before)};
      after = {ir::product(after)};
    }
    if (split.rounds != 1) before.push_back(index(split.rounds));
    Blocks blocks{before, static_cast<int>(before.size())};
    blocks.shape.insert(blocks.shape.end(),
                        {index(members_), ir::simplify(shape[split.axis] / (split.rounds * members_))});
    blocks.shape.insert(blocks.shape.end(), after.begin(), after.end());
    return blocks;
  }

  [[nodiscard]] Node own_piece(const Node& whole, Split split) const {
    const Node member = ir::symbol(kMemberSymbol, 0, members_ - 1);
    const Nodes shape = piece_shape(whole.shape(), split, members_);
    if (split.rounds == 1) return ops::slice_axis(whole, split.axis, member * shape[split.axis], shape[split.axis]);
    const Blocks blocks = blocks_of(whole.shape(), split);
    return ops::reshape(ops::slice_axis(ops::reshape(whole, blocks.shape), blocks.axis, member, index(1)), shape);
  }

  Node gathered(const Node& node, const Node& user) {
    const Split split = ways_.at(node).result;
    result_.decisions.push_back({.site = "sharding",
                                 .op = describe(node),
                                 .chose = "an all-gather",
                                 .instead_of = fmt::format("keeping it sharded along axis {}", split.axis),
                                 .because = fmt::format("{} needs it to lie otherwise", describe(user)),
                                 .slow_path = !is_placement(user)});
    const Blocks blocks = blocks_of(node.shape(), split);
    Nodes joined = blocks.shape;
    std::rotate(joined.begin(), joined.begin() + blocks.axis, joined.begin() + blocks.axis + 1);
    const Node own = ops::reshape(piece(node, split), ops::with_extent(joined, 0, index(1)));
    return ops::reshape(ops::move_axis(ops::all_gather(own, joined, group_), 0, blocks.axis), node.shape());
  }

  Node combined(const Node& node, Op combine, const Node& partial, Split split) {
    result_.decisions.push_back({.site = "sharding",
                                 .op = describe(node),
                                 .chose = split.is_whole() ? "an all-reduce" : "a reduce-scatter",
                                 .instead_of = "gathering its operands",
                                 .because = "it reduces along a sharded axis"});
    if (split.is_whole()) return ops::all_reduce(combine, partial, group_);
    const Blocks blocks = blocks_of(node.shape(), split);
    const Node ordered = ops::move_axis(ops::reshape(partial, blocks.shape), blocks.axis, 0);
    return ops::reshape(ops::reduce_scatter(combine, ordered, ops::with_extent(ordered.shape(), 0, index(1)), group_),
                        piece_shape(node.shape(), split, members_));
  }

  const Given& inputs_;
  int members_;
  Nodes group_;
  Ways ways_;
  ir::NodeMap<Work> work_;
  Partition result_;
};

}  // namespace

Partition partition(const Node& outputs, const Given& inputs, const std::vector<std::string>& members) {
  return Partitioner(outputs, inputs, members).take();
}

std::vector<Split> splits_of(const Node& outputs, const Given& inputs, int members) {
  const Ways ways = natural_ways(tensors_of(outputs), inputs, members);
  std::vector<Split> splits;
  for (const Node& output : outputs.sources()) splits.push_back(ways.at(output).result);
  return splits;
}

}  // namespace pellucid::collectives
