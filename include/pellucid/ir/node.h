#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "pellucid/base/dtype.h"
#include "pellucid/ir/argument.h"

namespace pellucid::ir {

/// A scalar, or in a program a vector of `lanes` scalars.
struct Type {
  DType dtype = DType::Void;
  int lanes = 1;

  constexpr Type(DType dtype = DType::Void, int lanes = 1) : dtype(dtype), lanes(lanes) {}
  bool operator==(const Type&) const = default;
};

/// The least and greatest value of an integer or bool. The limits of int64 stand for "not known".
struct Bounds {
  std::int64_t min = INT64_MIN;
  std::int64_t max = INT64_MAX;

  bool operator==(const Bounds&) const = default;
  [[nodiscard]] bool within(const Bounds& other) const { return min >= other.min && max <= other.max; }
};

/// Everything that a value of the type can be.
Bounds bounds_of(DType dtype);

/// A set of ranges, with one bit for each id.
using RangeSet = std::uint64_t;
inline constexpr int kMaxRanges = 64;

/// The most axes that a tensor may have.
inline constexpr int kMaxRank = 16;

class Node;
using Nodes = std::vector<Node>;

/// A node of any stage. Nodes are immutable and interned, so equal structure is pointer equality. Any thread may
/// make, copy and drop them.
class Node {
 public:
  struct Data;

  Node() = default;
  /// Checks nothing and simplifies nothing: the stage specs say which nodes are legal.
  Node(Op op, Type type, Nodes sources = {}, Argument argument = {});
  Node(const Node& other) noexcept;
  Node(Node&& other) noexcept : data_(std::exchange(other.data_, nullptr)) {}
  Node& operator=(Node other) noexcept {
    std::swap(data_, other.data_);
    return *this;
  }
  ~Node() {
    if (data_ != nullptr) release(data_);
  }

  explicit operator bool() const { return data_ != nullptr; }
  bool operator==(const Node&) const = default;

  [[nodiscard]] Op op() const;
  [[nodiscard]] bool is(Op op) const { return this->op() == op; }
  [[nodiscard]] Type type() const;
  [[nodiscard]] DType dtype() const { return type().dtype; }
  [[nodiscard]] int lanes() const { return type().lanes; }
  [[nodiscard]] const Nodes& sources() const;
  [[nodiscard]] std::size_t size() const { return sources().size(); }
  const Node& operator[](std::size_t i) const { return sources().at(i); }
  [[nodiscard]] const Argument& argument() const;
  template <class T>
  [[nodiscard]] const T& as() const {
    return std::get<T>(argument());
  }
  /// The argument of a node that has a whole number for one.
  [[nodiscard]] std::int64_t number() const { return as<std::int64_t>(); }

  /// A hash of the structure, equal in every process.
  [[nodiscard]] std::uint64_t hash() const;
  /// The extents of a tensor. Empty for a scalar.
  [[nodiscard]] const Nodes& shape() const;
  /// The same as a Tuple, or null for a scalar. Equal shapes are the same node.
  [[nodiscard]] const Node& shape_node() const;
  [[nodiscard]] int rank() const { return static_cast<int>(shape().size()); }
  [[nodiscard]] const Bounds& bounds() const;
  [[nodiscard]] std::int64_t min() const { return bounds().min; }
  [[nodiscard]] std::int64_t max() const { return bounds().max; }
  /// The ranges that the value depends on: those below it that no reduction or loop between binds.
  [[nodiscard]] RangeSet ranges() const;
  /// How many handles and nodes refer to this node.
  [[nodiscard]] std::size_t use_count() const;

  /// The same op, type and argument over other sources.
  [[nodiscard]] Node with_sources(Nodes sources) const;

 private:
  static void release(Data* data) noexcept;

  Data* data_ = nullptr;
};

struct Node::Data {
  std::atomic<std::uint32_t> references{1};
  Op op = Op::Const;
  Type type;
  std::uint64_t hash = 0;
  Nodes sources;
  Argument argument;
  Node shape;  ///< A Tuple, or null for a scalar.
  Bounds bounds;
  RangeSet ranges = 0;
  Data* next = nullptr;  ///< In the intern table's chain, then in the list of nodes to free.
};

inline Node::Node(const Node& other) noexcept : data_(other.data_) {
  if (data_ != nullptr) data_->references.fetch_add(1, std::memory_order_relaxed);
}
inline Op Node::op() const { return data_->op; }
inline Type Node::type() const { return data_->type; }
inline const Nodes& Node::sources() const { return data_->sources; }
inline const Argument& Node::argument() const { return data_->argument; }
inline std::uint64_t Node::hash() const { return data_->hash; }
inline const Node& Node::shape_node() const { return data_->shape; }
inline const Bounds& Node::bounds() const { return data_->bounds; }
inline RangeSet Node::ranges() const { return data_->ranges; }
inline std::size_t Node::use_count() const { return data_->references.load(std::memory_order_acquire); }

}  // namespace pellucid::ir

template <>
struct std::hash<pellucid::ir::Node> {
  std::size_t operator()(const pellucid::ir::Node& node) const noexcept { return node.hash(); }
};
