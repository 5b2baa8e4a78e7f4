#include "pellucid/ir/graph.h"

#include <utility>

namespace pellucid::ir {
namespace {

/// The nodes below a root, each after its sources. Every pass walks, so this allocates nothing for a node, and takes
/// no reference to one: the root keeps them all alive.
class Walk {
 public:
  Walk(Node root, const NodePredicate& enter) : root_(std::move(root)) {
    struct Frame {
      const Node* node;
      std::size_t next;
    };
    std::vector<Frame> stack;
    stack.reserve(kFirstSlots / 2);
    order_.reserve(kFirstSlots / 2);
    const auto open = [&](const Node& node) {
      if (add(node)) stack.push_back({&node, !enter || enter(node) ? 0 : node.size()});
    };
    for (open(root_); !stack.empty();) {
      Frame& top = stack.back();
      if (top.next < top.node->size()) {
        open(top.node->sources()[top.next++]);
        continue;
      }
      slots_[slot_of(identity_of(*top.node))].position = order_.size();
      order_.push_back(top.node);
      stack.pop_back();
    }
  }
  Walk(const Walk&) = delete;
  Walk& operator=(const Walk&) = delete;

  [[nodiscard]] const std::vector<const Node*>& order() const { return order_; }
  /// In the order. Past its end for a node that the walk did not reach.
  [[nodiscard]] std::size_t position_of(const Node& node) const { return slots_[slot_of(identity_of(node))].position; }

 private:
  static constexpr std::size_t kFirstSlots = 32;

  struct Slot {
    std::uintptr_t identity = 0;
    std::size_t position = SIZE_MAX;
  };

  /// An address within the node, which takes no load from it. It decides where a slot lies, and never an order.
  static std::uintptr_t identity_of(const Node& node) { return reinterpret_cast<std::uintptr_t>(&node.sources()); }

  /// The node's own, or the free one where it belongs. Nodes of one page get slots near each other.
  [[nodiscard]] std::size_t slot_of(std::uintptr_t identity) const {
    for (std::size_t at = (identity >> 6) + ((identity >> 12) * 0x9e3779b97f4a7c15 >> 32);; ++at) {
      const Slot& slot = slots_[at &= slots_.size() - 1];
      if (slot.identity == 0 || slot.identity == identity) return at;
    }
  }

  bool add(const Node& node) {
    Slot& slot = slots_[slot_of(identity_of(node))];
    if (slot.identity != 0) return false;
    slot.identity = identity_of(node);
    if (2 * ++count_ <= slots_.size()) return true;
    for (const Slot& old : std::exchange(slots_, std::vector<Slot>(4 * slots_.size()))) {
      if (old.identity != 0) slots_[slot_of(old.identity)] = old;
    }
    return true;
  }

  Node root_;
  std::vector<Slot> slots_ = std::vector<Slot>(kFirstSlots);
  std::size_t count_ = 0;
  std::vector<const Node*> order_;
};

}  // namespace

Nodes toposort(const Node& root, const NodePredicate& enter) {
  const Walk walk(root, enter);
  Nodes order;
  order.reserve(walk.order().size());
  for (const Node* node : walk.order()) order.push_back(*node);
  return order;
}

Nodes find_all(const Node& root, Op op) {
  const Walk walk(root, {});
  Nodes found;
  for (const Node* node : walk.order()) {
    if (node->is(op)) found.push_back(*node);
  }
  return found;
}

Node transform(const Node& root, const std::function<Node(const Node&, Nodes)>& visit, const NodePredicate& enter) {
  const Walk walk(root, enter);
  Nodes done;
  done.reserve(walk.order().size());
  for (const Node* node : walk.order()) {
    Nodes sources;
    sources.reserve(node->size());
    const bool entered = !enter || enter(*node);
    for (const Node& source : node->sources()) sources.push_back(entered ? done.at(walk.position_of(source)) : source);
    done.push_back(visit(*node, std::move(sources)));
  }
  return done.back();
}

Node substitute(const Node& root, const NodeMap<Node>& replacements) {
  const auto visit = [&](const Node& node, Nodes sources) {
    const auto found = replacements.find(node);
    return found != replacements.end() ? found->second : node.with_sources(std::move(sources));
  };
  return transform(root, visit, [&](const Node& node) { return !replacements.contains(node); });
}

}  // namespace pellucid::ir
