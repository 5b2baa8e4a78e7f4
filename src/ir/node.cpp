#include "pellucid/ir/node.h"

#include <pthread.h>

#include <array>
#include <bit>
#include <memory>
#include <mutex>

#include "base/fork_order.h"
#include "base/lasting.h"
#include "ir/facts.h"

namespace pellucid::ir {
namespace {

class Hasher {
 public:
  [[nodiscard]] std::uint64_t value() const { return state_; }

  template <class... Values>
  void add(const Values&... values) {
    (one(values), ...);
  }

 private:
  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void one(T value) {
    state_ = (state_ ^ static_cast<std::uint64_t>(value)) * 0x9e3779b97f4a7c15ULL;
    state_ = (state_ ^ state_ >> 32) * 0xd6e8feb86659fd93ULL;
    state_ ^= state_ >> 29;
  }
  template <class T>
  void one(const std::vector<T>& values) {
    one(values.size());
    for (const T& value : values) one(value);
  }
  void one(const std::string& text) {
    for (const char letter : text) one(letter);
  }
  void one(std::monostate /*nothing*/) {}
  void one(double value) { one(std::bit_cast<std::uint64_t>(value)); }
  void one(const Node& node) { one(node.hash()); }
  void one(const Digit& x) { add(x.axis, x.extent, x.place); }
  void one(const Layout& x) { add(x.slots, x.threads, x.swizzle); }
  void one(const SymbolInfo& x) { add(x.name, x.min, x.max, x.multiple_of); }
  void one(const BufferInfo& x) { add(x.id); }
  void one(const ReduceInfo& x) { add(x.op, x.axes); }
  void one(const GridInfo& x) { add(x.name, x.threads, x.cluster); }
  void one(const TileInfo& x) { add(x.id, x.space, x.rows, x.columns, x.layout); }
  void one(const ViewInfo& x) { add(x.box_rows, x.box_columns, x.swizzle); }
  void one(const RingInfo& x) { add(x.id, x.depth); }
  void one(const MmaInfo& x) {
    add(x.instruction, x.m, x.n, x.k, x.a_transposed, x.b_transposed, x.a_panel, x.b_panel);
  }
  void one(const FragmentInfo& x) { add(x.id, x.use, x.rows, x.columns); }
  void one(const StorageInfo& x) { add(x.id, x.size, x.offset); }

  std::uint64_t state_ = 0x243f6a8885a308d3ULL;
};

// Floats are compared by their bits: a NaN constant is itself, and the two zeros differ.
bool same_argument(const Argument& a, const Argument& b) {
  const auto* x = std::get_if<double>(&a);
  const auto* y = std::get_if<double>(&b);
  return x != nullptr && y != nullptr ? std::bit_cast<std::uint64_t>(*x) == std::bit_cast<std::uint64_t>(*y) : a == b;
}

/// One part of the table of live nodes. A node's last reference is dropped under its shard's lock, so a lookup
/// never finds one that is being freed.
class alignas(64) Shard {
 public:
  std::mutex mutex;

  Node::Data* retain_equal(std::uint64_t hash, Op op, Type type, const Nodes& sources, const Argument& argument) {
    for (Node::Data* node = bucket(hash); node != nullptr; node = node->next) {
      if (node->hash == hash && node->op == op && node->type == type && node->sources == sources &&
          same_argument(node->argument, argument)) {
        node->references.fetch_add(1, std::memory_order_relaxed);
        return node;
      }
    }
    return nullptr;
  }

  void insert(Node::Data* node) {
    if (count_ >= buckets_.size()) {
      for (Node::Data* chain : std::exchange(buckets_, std::vector<Node::Data*>(2 * buckets_.size()))) {
        while (chain != nullptr) link(std::exchange(chain, chain->next));
      }
    }
    link(node);
    ++count_;
  }

  void erase(const Node::Data* node) {
    Node::Data** at = &bucket(node->hash);
    while (*at != node) at = &(*at)->next;
    *at = node->next;
    --count_;
  }

 private:
  Node::Data*& bucket(std::uint64_t hash) { return buckets_[hash & (buckets_.size() - 1)]; }
  void link(Node::Data* node) { node->next = std::exchange(bucket(node->hash), node); }

  std::vector<Node::Data*> buckets_ = std::vector<Node::Data*>(8);
  std::size_t count_ = 0;
};

using Table = std::array<Shard, 257>;

Table& table() {
  return lasting([] { return Table(); });
}

[[gnu::constructor(kForkOrderOfNodes)]] void watch_forks() {
  const auto lock = [] {
    for (Shard& shard : table()) shard.mutex.lock();
  };
  const auto unlock = [] {
    for (Shard& shard : table()) shard.mutex.unlock();
  };
  pthread_atfork(lock, unlock, unlock);
}

/// Each call makes and drops Buffers. In a shard of their own, that stays in the cache however many other nodes live.
Shard& shard_of(Op op, std::uint64_t hash) { return op == Op::Buffer ? table().back() : table()[hash >> 56]; }

/// Drops one reference. Returns true if it was the last, and the node has left the table.
bool drop(Node::Data* node) {
  std::uint32_t seen = node->references.load(std::memory_order_relaxed);
  while (seen > 1) {
    if (node->references.compare_exchange_weak(seen, seen - 1, std::memory_order_acq_rel)) return false;
  }
  Shard& shard = shard_of(node->op, node->hash);
  const std::lock_guard lock(shard.mutex);
  if (node->references.fetch_sub(1, std::memory_order_acq_rel) != 1) return false;
  shard.erase(node);
  return true;
}

}  // namespace

Node::Node(Op op, Type type, Nodes sources, Argument argument) {
  Hasher hasher;
  hasher.add(op, type.dtype, type.lanes, sources, argument.index());
  std::visit([&](const auto& value) { hasher.add(value); }, argument);
  const std::uint64_t hash = hasher.value();

  Shard& shard = shard_of(op, hash);
  // A Buffer is nearly always new, and each result of a call is one.
  if (op != Op::Buffer) {
    const std::lock_guard lock(shard.mutex);
    data_ = shard.retain_equal(hash, op, type, sources, argument);
  }
  if (data_ != nullptr) return;

  // Deriving a shape makes nodes, so it happens between two lookups and outside the lock.
  // The members are assigned, since an initializer would first clear the room of the largest argument.
  auto fresh = std::make_unique_for_overwrite<Data>();
  fresh->op = op;
  fresh->type = type;
  fresh->hash = hash;
  fresh->sources = std::move(sources);
  fresh->argument = std::move(argument);
  derive_facts(*fresh);
  const std::lock_guard lock(shard.mutex);
  data_ = shard.retain_equal(hash, op, type, fresh->sources, fresh->argument);
  if (data_ != nullptr) return;
  shard.insert(fresh.get());
  data_ = fresh.release();
}

void Node::release(Data* data) noexcept {
  Data* doomed = nullptr;
  const auto let_go = [&](Data* node) {
    if (node != nullptr && drop(node)) node->next = std::exchange(doomed, node);
  };
  let_go(data);
  while (doomed != nullptr) {
    const std::unique_ptr<Data> node(std::exchange(doomed, doomed->next));
    for (Node& source : node->sources) let_go(std::exchange(source.data_, nullptr));
    let_go(std::exchange(node->shape.data_, nullptr));
  }
}

const Nodes& Node::shape() const {
  static const Nodes none;
  return data_->shape ? data_->shape.sources() : none;
}

Node Node::with_sources(Nodes sources) const {
  return sources == data_->sources ? *this : Node(op(), type(), std::move(sources), argument());
}

}  // namespace pellucid::ir
