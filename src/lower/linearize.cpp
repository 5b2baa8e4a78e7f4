#include "lower/linearize.h"

#include <algorithm>
#include <array>
#include <bit>

#include "lower/widths.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"

namespace pellucid::lower {
namespace {

using namespace ir;

/// A set of buffers that change. Buffers may share a bit, which only makes more values stale.
using Memory = std::uint64_t;
/// Local memory and written Params, which other threads change too.
constexpr Memory kSharedMemory = 1;

bool is_declaration(const Node& node) {
  return node.is(Op::Param) || node.is(Op::Symbol) || node.is(Op::View) || node.is(Op::Local) ||
         node.is(Op::Register) || node.is(Op::Fragment) || node.is(Op::Launch);
}

class Linearizer {
 public:
  Linearizer(const Node& body, bool hoists) : hoists_(hoists) {
    for (const Node& node : toposort(body, [](const Node& node) { return !is_described_by_host(node); })) {
      if (node.is(Op::Store) || node.is(Op::FragmentStore) || node.is(Op::Atomic)) written_.insert(node[0][0]);
      if (is_declaration(node)) list(node, 0);
    }
    run(body);
  }

  Nodes take() { return std::move(instructions_); }

 private:
  struct Listing {
    std::size_t position = 0;
    Memory reads = 0;
  };

  [[nodiscard]] Memory memory_of(const Node& buffer) const {
    if (buffer.is(Op::Register)) return Memory{2} << buffer.as<StorageInfo>().id % 63;
    return buffer.is(Op::Local) || written_.contains(buffer) ? kSharedMemory : 0;
  }

  [[nodiscard]] Memory changed_by(const Node& statement) const {
    switch (statement.op()) {
      case Op::Store:
      case Op::FragmentStore:
      case Op::LoadMatrices:
      case Op::MmaIssue: return memory_of(statement[0][0]);
      case Op::Atomic: return kSharedMemory | memory_of(statement[2][0]);
      case Op::FragmentMma: return statement[0].is(Op::Fragment) ? 0 : memory_of(statement[0][0]);
      case Op::AsyncWait:
      case Op::Barrier:
      case Op::SignalWait:
      case Op::TeamSync: return kSharedMemory;
      case Op::MmaFence:
      case Op::MmaWait: {
        Memory all = 0;
        for (const Node& buffer : statement.sources()) all |= memory_of(buffer);
        return all;
      }
      default: return 0;
    }
  }

  void invalidate(Memory memory) {
    for (; memory != 0; memory &= memory - 1) last_change_.at(std::countr_zero(memory)) = instructions_.size();
  }

  [[nodiscard]] bool available(const Node& node) const {
    const auto found = listings_.find(node);
    if (found == listings_.end() || found->second.empty()) return false;
    const Listing& latest = found->second.back();
    for (Memory reads = latest.reads; reads != 0; reads &= reads - 1) {
      if (last_change_.at(std::countr_zero(reads)) > latest.position) return false;
    }
    return true;
  }

  void list(const Node& node, Memory reads) {
    listings_[node].push_back({instructions_.size(), reads});
    in_scope_.push_back(node);
    instructions_.push_back(node);
  }

  void compute(const Node& root) {
    for (const Node& node : toposort(root, [&](const Node& node) { return !available(node); })) {
      if (available(node)) continue;
      Memory reads = node.is(Op::Load) ? memory_of(node[0][0]) : 0;
      for (const Node& source : node.sources()) reads |= listings_.at(source).back().reads;
      list(node, reads);
    }
  }

  void compute_sources(const Node& statement) {
    for (const Node& source : statement.sources()) compute(source);
  }

  void perform(const Node& statement) {
    instructions_.push_back(statement);
    invalidate(changed_by(statement));
  }

  void scoped(const Node& body, const Node& variable = {}) {
    const std::size_t outer = in_scope_.size();
    if (variable) list(variable, 0);
    run(body);
    for (; in_scope_.size() > outer; in_scope_.pop_back()) listings_.at(in_scope_.back()).pop_back();
  }

  /// Computes the divisions by variables in `body` that need only what is known already, and no memory.
  void hoist_divisions(const Node& body) {
    NodeSet known;
    for (const Node& node : toposort(body, [](const Node& node) { return !is_described_by_host(node); })) {
      const bool given = node.is(Op::Const) || ((is_declaration(node) || node.is(Op::Range)) && available(node));
      const auto is_known = [&](const Node& source) { return known.contains(source); };
      if (!given && !(is_arithmetic(node.op()) && std::ranges::all_of(node.sources(), is_known))) continue;
      known.insert(node);
      if ((node.is(Op::FloorDiv) || node.is(Op::Mod)) && !node[1].is(Op::Const)) compute(node);
    }
  }

  void loop(const Node& variable, const Node& body) {
    compute(variable[0]);
    if (hoists_) hoist_divisions(body);
    // What a later round will have changed is stale from the first round on.
    for (const Node& inner : toposort(body, [](const Node& node) { return node.dtype() == DType::Void; }))
      invalidate(changed_by(inner));
    scoped(body, variable);
    instructions_.push_back(statement(Op::End, {variable}));
  }

  void branch(const Node& node) {
    if (node[0].is(Op::Const)) {
      if (const std::size_t taken = node[0].number() != 0 ? 1 : 2; taken < node.size()) run(node[taken]);
      return;
    }
    compute(node[0]);
    instructions_.push_back(statement(Op::If, {node[0]}));
    scoped(node[1]);
    if (node.size() > 2) {
      instructions_.push_back(statement(Op::Else));
      scoped(node[2]);
    }
    instructions_.push_back(statement(Op::EndIf));
  }

  // Recurses as deep as a family nests its statements, whatever the size of their expressions.
  void run(const Node& node) {
    if (node.is(Op::Block)) {
      for (const Node& inner : node.sources()) run(inner);
    } else if (node.is(Op::For)) {
      loop(node[0], node[1]);
    } else if (node.is(Op::If)) {
      branch(node);
    } else if (node.is(Op::Group)) {
      for (const Node& access : node.sources()) compute_sources(access);
      for (const Node& access : node.sources()) perform(access);
    } else {
      compute_sources(node);
      perform(node);
    }
  }

  bool hoists_;
  Nodes instructions_;
  NodeSet written_;
  NodeMap<std::vector<Listing>> listings_;
  Nodes in_scope_;
  std::array<std::size_t, 64> last_change_{};
};

}  // namespace

Nodes linearize(const Node& body, const Target& target) {
  return Linearizer(body, target.language == Language::C).take();
}

}  // namespace pellucid::lower
