#pragma once

#include <map>

#include "pellucid/ir/graph.h"
#include "pellucid/target/target.h"

namespace pellucid::lower {

using ir::Node;
using ir::Nodes;

/// Gives a kernel's tiles their Locals and Registers.
class Storage {
 public:
  explicit Storage(const Target& target) : target_(target) {}

  Node local(DType dtype, std::int64_t size, int swizzle = 0);
  /// The memory of a Local, with another element type and swizzle.
  Node alias(const Node& local, DType dtype, int swizzle);
  Node registers(ir::Type type, std::int64_t size);

  /// The Local or Register that holds a tile, made at the first call.
  Node of(const Node& tile);

  /// The address of an element of a shared tile, before swizzling. A ring's tile names its stage in a second source.
  Node element(const Node& tile, const Node& row, const Node& column);

  /// The address at which a plain load or store finds what `address` names.
  [[nodiscard]] Node swizzle(const Node& address) const;

  [[nodiscard]] std::int64_t local_bytes() const { return local_bytes_; }

 private:
  const Target& target_;
  std::map<int, Node> tiles_;
  ir::NodeMap<int> swizzles_;
  std::int64_t local_bytes_ = 0;
  int next_id_ = 0;
};

/// This thread's number in a block of that many.
Node thread_number(int threads);

/// What a thread's number adds to the coordinates along `axis`.
Node thread_coordinate(const Layout& layout, int axis, const Node& thread);

Node block_of(Nodes statements);
Node only_if(const Node& condition, Nodes statements);

}  // namespace pellucid::lower
