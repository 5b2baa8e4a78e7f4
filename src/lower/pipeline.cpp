#include "lower/pipeline.h"

#include <algorithm>
#include <array>

#include "ir/copies.h"
#include "lower/prefetch.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::lower {
namespace {

using namespace ir;

/// The registers of a processor, for each thread position of a group, and the fewest that a producer gets by on.
constexpr int kRegisterFile = 512;
constexpr int kFewestRegisters = 32;

/// Counts the steps of a ring that one role has passed.
class Counter {
 public:
  Counter(Storage& storage, int depth) : place_(address(storage.registers(DType::UInt32, 1), 0)), depth_(depth) {}

  [[nodiscard]] Node start_at(int value) const { return store(place_, constant(DType::UInt32, value)); }
  [[nodiscard]] Node advance() const { return store(place_, load(place_) + 1); }
  [[nodiscard]] Node stage() const { return cast(load(place_) % depth_, DType::Index); }
  [[nodiscard]] Node parity() const { return load(place_) / depth_ % 2; }

 private:
  Node place_;
  int depth_;
};

struct Queue {
  int depth;
  int sharers;  ///< The blocks that copy into each other's stages, and so must all release a stage.
  bool fed;     ///< No product reads it. So it has a producer of its own, and each subgroup releases it for itself.
  Node full;    ///< A signal for each stage.
  Node empty;
  Counter produced;
  Counter consumed;
  Counter released;
};

/// Takes the steps that were peeled off the front of a loop back into it. They were unrolled for the consumers' sake,
/// and a producer has too few registers for their constants.
Nodes rolled(const Nodes& statements) {
  Nodes result;
  for (Node next : statements) {
    if (next.is(Op::For) && next[0][0].min() >= 0) {
      const Node step = next[0];
      const auto body_at = [&](const Node& at) { return simplify(substitute(next[1], {{step, at}})); };
      std::int64_t peeled = 0;
      for (; !result.empty(); result.pop_back()) {
        const Node& last = result.back();
        const bool loops = last.is(Op::For) && last[0][0].is(Op::Const);
        const std::int64_t steps = loops ? last[0][0].number() : 1;
        const Node at = (loops ? last[0] : index(0)) - index(steps + peeled);
        if (simplify(loops ? last[1] : block_of({last})) != body_at(at)) break;
        peeled += steps;
      }
      const Node whole = range(static_cast<int>(step.number()), simplify(step[0] + index(peeled)));
      if (peeled > 0) next = next.with_sources({whole, body_at(whole - index(peeled))});
    }
    result.push_back(next);
  }
  return result;
}

class Roles {
 public:
  Roles(const Node& grid, Storage& storage, int group_threads, int subgroup)
      : info_(grid.as<GridInfo>()),
        group_threads_(group_threads),
        subgroup_(subgroup),
        groups_(info_.threads / group_threads),
        thread_(thread_number(info_.threads + group_threads)),
        rings_(find_all(grid, Op::Ring)) {
    // Tiles come first, so that the signals cost no padding between them.
    for (const Node& tile : find_all(grid, Op::Tile)) {
      if (tile.size() > 0) storage.of(tile);
    }
    NodeSet multiplied;
    for (const Node& product : find_all(grid, Op::Mma)) {
      for (const Node& ring : find_all(product, Op::Ring)) multiplied.insert(ring);
    }
    threads_read_stages_ = std::ranges::any_of(find_all(grid, Op::Element), [&](const Node& element) {
      return element[0].size() > 0 && multiplied.contains(element[0][0]);
    });
    for (const Node& ring : rings_) {
      const int depth = ring.as<RingInfo>().depth;
      queues_.emplace(ring, Queue{depth,
                                  1,
                                  !multiplied.contains(ring),
                                  storage.local(DType::UInt64, depth),
                                  storage.local(DType::UInt64, depth),
                                  {storage, depth},
                                  {storage, depth},
                                  {storage, depth}});
    }
    for (const Node& copy : find_all(grid, Op::CopyIn)) {
      int& sharers = queues_.at(copy[0][0]).sharers;
      sharers = std::max(sharers, info_of_copy(copy).sharers);
    }
  }

  Node split(const Node& grid) {
    Nodes signals;
    std::array<Nodes, 2> starts;
    Nodes consumers;
    for (const Node& ring : rings_) {
      const Queue& queue = queues_.at(ring);
      const std::int64_t releasers = queue.fed ? info_.threads / subgroup_ : groups_ * queue.sharers;
      for (int stage = 0; stage < queue.depth; ++stage) {
        signals.push_back(statement(Op::SignalInit, {address(queue.full, stage)}, std::int64_t{1}));
        signals.push_back(statement(Op::SignalInit, {address(queue.empty, stage)}, releasers));
      }
      starts.at(queue.fed ? 1 : 0).push_back(queue.produced.start_at(0));
      consumers.insert(consumers.end(), {queue.consumed.start_at(-1), queue.released.start_at(0)});
    }
    signals.push_back(statement(Op::ProxyFence));
    Nodes producer;
    for (const int fed : {0, 1}) {
      if (starts.at(fed).empty()) continue;
      producer.push_back(only_if(eq(thread_, info_.threads + fed * subgroup_),
                                 {block_of(starts.at(fed)), producer_part(grid[0], fed != 0)}));
    }
    if (groups_ > 1 && !find_all(grid, Op::Turn).empty())
      consumers.push_back(only_if(eq(group(), groups_ - 1), {pass_turn()}));
    consumers.push_back(consumer_part(grid[0]));
    if (groups_ > 1) {
      const int total = kRegisterFile / (groups_ + 1) / 8 * 8 * (groups_ + 1);
      const int each = (total - kFewestRegisters) / groups_ / 8 * 8;
      consumers.insert(consumers.begin(), statement(Op::SetRegisters, {}, std::int64_t{each}));
      producer.insert(producer.begin(), statement(Op::SetRegisters, {}, std::int64_t{total - each * groups_}));
    }

    const Node everyone = statement(Op::Barrier, {}, info_.cluster > 1 ? Scope::Cluster : Scope::Block);
    Nodes body{only_if(eq(thread_, 0), signals), everyone,
               statement(Op::If, {lt(thread_, info_.threads), block_of(consumers), block_of(producer)})};
    // A block must outlive its neighbours' arrivals at its signals.
    if (info_.cluster > 1) body.push_back(everyone);
    return statement(Op::Grid, {block_of(body), grid[1]},
                     GridInfo{info_.name, info_.threads + group_threads_, info_.cluster});
  }

 private:
  [[nodiscard]] Node group() const { return thread_ / group_threads_; }
  [[nodiscard]] Node turn(Op op, const Node& whose) const {
    return statement(op, {whose + 1}, std::int64_t{2} * group_threads_);
  }
  [[nodiscard]] Node pass_turn() const { return turn(Op::TeamArrive, (group() + 1) % groups_); }

  [[nodiscard]] Node produce(const Node& step) const {
    const Queue& queue = queues_.at(step[0]);
    const Node full = address(queue.full, queue.produced.stage());
    std::int64_t bytes = 0;
    NodeSet tiles;
    NodeMap<Node> copies;
    for (const Node& copy : find_all(step[1], Op::CopyIn)) {
      if (tiles.insert(copy[0]).second)
        bytes += std::int64_t{copy[0].as<TileInfo>().layout.slot_count()} * size_of(copy[0].dtype());
      copies.emplace(
          copy, copy.with_sources({copy[0].with_sources({step[0], queue.produced.stage()}), copy[1], copy[2], full}));
    }
    // A fresh signal counts as having finished the phase before its first, so the first round does not wait.
    return block_of(
        {statement(Op::SignalWait, {address(queue.empty, queue.produced.stage()), queue.produced.parity() ^ 1}),
         statement(Op::SignalExpect, {full}, bytes), substitute(step[1], copies), queue.produced.advance()});
  }

  [[nodiscard]] Node producer_part(const Node& body, bool fed) const {
    const Node nothing = block_of({});
    const auto is_structure = [](const Node& node) {
      return node.is(Op::Block) || node.is(Op::For) || node.is(Op::If);
    };
    const auto visit = [&](const Node& node, Nodes sources) {
      if (node.is(Op::Produce)) return queues_.at(node[0]).fed == fed ? produce(node) : nothing;
      if (node.dtype() != DType::Void) return node;
      if (node.is(Op::Block)) {
        std::erase(sources, nothing);
        sources = rolled(sources);
      }
      return is_structure(node) && !sources.empty() && sources.back() != nothing ? node.with_sources(std::move(sources))
                                                                                 : nothing;
    };
    return transform(body, visit, is_structure);
  }

  [[nodiscard]] Node release(const Queue& queue) const {
    const Node member = thread_ % (queue.fed ? subgroup_ : group_threads_);
    Nodes sources{address(queue.empty, queue.released.stage())};
    if (queue.sharers > 1) sources.push_back(member);
    Nodes steps;
    if (queue.fed) steps = {statement(Op::ProxyFence), statement(Op::Barrier, {}, Scope::Subgroup)};
    steps.insert(steps.end(), {only_if(lt(member, queue.sharers), {statement(Op::SignalArrive, sources)}),
                               queue.released.advance()});
    return block_of(steps);
  }

  /// A lone group waits for nobody, but its threads meet all the same: one of them releases a stage for all.
  [[nodiscard]] Node take_turn(const Node& body) const {
    Nodes steps;
    if (threads_read_stages_) steps.push_back(statement(Op::ProxyFence));
    if (groups_ == 1) {
      steps.insert(steps.end(), {statement(Op::TeamSync, {index(1)}, std::int64_t{group_threads_}), body});
    } else {
      steps.insert(steps.end(), {turn(Op::TeamSync, group()), body, pass_turn()});
    }
    return block_of(steps);
  }

  [[nodiscard]] Node consumer_part(const Node& body) const {
    return transform(body, [&](const Node& node, Nodes sources) {
      switch (node.op()) {
        case Op::Produce: return block_of({});
        case Op::Release: return release(queues_.at(node[0]));
        case Op::Turn: return take_turn(sources[0]);
        case Op::Consume: {
          const Queue& queue = queues_.at(node[0]);
          const Counter& step = queue.consumed;
          return block_of(
              {step.advance(), statement(Op::SignalWait, {address(queue.full, step.stage()), step.parity()})});
        }
        case Op::Tile:
          if (!sources.empty()) sources.push_back(queues_.at(node[0]).consumed.stage());
          break;
        default: break;
      }
      return node.with_sources(std::move(sources));
    });
  }

  GridInfo info_;
  int group_threads_;
  int subgroup_;
  int groups_;
  Node thread_;
  Nodes rings_;
  NodeMap<Queue> queues_;
  /// Of a ring that products read too. Without a fence, a load may still be under way when its stage is refilled.
  bool threads_read_stages_ = false;
};

}  // namespace

Node pipeline(const Node& grid, Storage& storage, const Target& target) {
  if (!find_all(grid, Op::CopyIn).empty()) {
    const auto row = std::ranges::find(target.matrix, MatrixScope::Group, &MatrixRow::scope);
    return Roles(grid, storage, row->threads, target.subgroup).split(grid);
  }
  return run_ahead(grid, target);
}

}  // namespace pellucid::lower
