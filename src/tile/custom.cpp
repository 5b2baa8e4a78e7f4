#include "tile/custom.h"

#include <algorithm>

#include "base/fail.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid::tile {
namespace {

using namespace ir;

Node block_of(Nodes statements) { return statement(Op::Block, std::move(statements)); }

/// No other thread runs meanwhile, so an atomic on Local memory is a load and a store.
Node plain_update(const Node& atomic) {
  const Op op = atomic.as<ReduceInfo>().op;
  const Node old = load(atomic[0]);
  Node next = atomic[1];
  if (op == Op::Eq) {
    next = where(eq(old, atomic[3]), next, old);
  } else if (op != Op::Store) {
    next = binary(op, old, next);
  }
  return statement(Op::Group, {store(atomic[2], old), store(atomic[0], next)});
}

class Serializer {
 public:
  explicit Serializer(const Node& grid)
      : threads_(grid.as<GridInfo>().threads), thread_(range(0, index(threads_))), end_(local_bytes_of(grid)) {
    for (const Node& node : toposort(grid[0])) {
      const auto waits = [&](const Node& source) { return with_barriers_.contains(source); };
      if (node.is(Op::Barrier) || std::ranges::any_of(node.sources(), waits)) with_barriers_.insert(node);
    }
  }

  Node run(const Node& body) {
    count_stretches(body);
    return rebuild(body, {});
  }

 private:
  /// Cuts a block into barrier-free stretches, and the loops and branches between them that hold barriers.
  [[nodiscard]] Nodes parts_of(const Node& block) const {
    Nodes parts;
    Nodes stretch;
    for (const Node& inner : block.sources()) {
      if (!with_barriers_.contains(inner)) {
        stretch.push_back(inner);
        continue;
      }
      if (!stretch.empty()) parts.push_back(block_of(std::exchange(stretch, {})));
      if (!inner.is(Op::Barrier)) parts.push_back(inner);
    }
    if (!stretch.empty()) parts.push_back(block_of(stretch));
    return parts;
  }

  // These two recurse as deep as the kernel nests its loops and branches, which its builder limits.
  void count_stretches(const Node& node) {
    if (!with_barriers_.contains(node)) {
      for (const Node& held : find_all(node, Op::Register)) ++stretches_[held];
      return;
    }
    for (const Node& part : node.is(Op::Block) ? parts_of(node) : node.sources()) count_stretches(part);
  }

  /// `outer` holds the ranges of the loops around barriers, which all threads share.
  Node rebuild(const Node& node, NodeMap<Node> outer) {
    if (!with_barriers_.contains(node)) return statement(Op::For, {thread_, for_thread(node, thread_, outer)});
    Nodes parts = node.is(Op::Block) ? parts_of(node) : node.sources();
    // Every thread reaches a barrier, so the first can speak for all on the way to one.
    if (!node.is(Op::Block)) parts[0] = for_thread(node[0], index(0), outer);
    if (node.is(Op::For)) outer[node[0]] = parts[0];
    for (Node& part : std::span(parts).subspan(node.is(Op::Block) ? 0 : 1)) part = rebuild(part, outer);
    return node.with_sources(std::move(parts));
  }

  /// A register that lives across a barrier gets a copy for each thread, in Local memory.
  Node for_thread(const Node& root, const Node& thread, const NodeMap<Node>& outer) {
    const auto visit = [&](const Node& node, Nodes sources) {
      if (outer.contains(node)) return outer.at(node);
      if (node.is(Op::Launch) && node.as<LaunchAxis>() == LaunchAxis::Thread) return thread;
      if (node.is(Op::Index) && node[0].is(Op::Register) && stretches_.at(node[0]) > 1)
        return address(copies_of(node[0]), sources[1] * threads_ + thread);
      const Node rebuilt = node.with_sources(std::move(sources));
      return node.is(Op::Atomic) && node[0][0].is(Op::Local) ? plain_update(rebuilt) : with_old_value_kept(rebuilt);
    };
    return transform(root, visit, [&](const Node& node) { return !outer.contains(node); });
  }

  /// An atomic leaves the old value in a register, from where it goes to the thread's copy.
  static Node with_old_value_kept(const Node& node) {
    if (!node.is(Op::Atomic) || node[2][0].is(Op::Register)) return node;
    Nodes sources = node.sources();
    sources[2] = address(Node(Op::Register, node[2].type(), {}, StorageInfo{node[2][0].as<StorageInfo>().id, 1}), 0);
    return block_of({node.with_sources(sources), store(node[2], load(sources[2]))});
  }

  Node copies_of(const Node& held) {
    Node& copies = copies_[held];
    if (copies) return copies;
    const auto& info = held.as<StorageInfo>();
    const std::int64_t offset = round_up(end_, 64);
    end_ = offset + info.size * threads_ * size_of(held.dtype());
    return copies = Node(Op::Local, held.type(), {}, StorageInfo{info.id, info.size * threads_, offset});
  }

  int threads_;
  Node thread_;
  std::int64_t end_;
  NodeSet with_barriers_;
  NodeMap<int> stretches_;
  NodeMap<Node> copies_;
};

}  // namespace

Tiled fit_custom(const CustomKernel& kernel, const Target& target) {
  const auto& info = kernel.grid.as<GridInfo>();
  if (kernel.subgroup != 0 && kernel.subgroup != target.subgroup) {
    fail<ValueError>(
        "{} was traced for subgroups of {} threads, and those of {} have {}. Trace it on a device of that target.",
        info.name, kernel.subgroup, target.name, target.subgroup);
  }
  Tiled tiled{.grid = kernel.grid, .plan = {.form = Form::Custom, .column_threads = info.threads}};
  if (target.max_threads > 1) return tiled;
  tiled.grid = statement(Op::Grid, {Serializer(kernel.grid).run(kernel.grid[0]), kernel.grid[1]}, GridInfo{info.name});
  tiled.decisions.push_back({.site = "tile",
                             .op = info.name,
                             .chose = "a loop over the threads between each two barriers",
                             .because = "a block of this target has one thread",
                             .required = info.threads,
                             .available = 1});
  return tiled;
}

}  // namespace pellucid::tile
