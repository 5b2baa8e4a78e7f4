#pragma once

#include "pellucid/ir/program.h"
#include "render/spirv_scalars.h"

namespace pellucid::render::spirv {

/// A place in a Param, a Local or a Register. Its offset in elements is kept as a value and a constant, so that
/// neighbouring accesses share the first and the driver folds the second into the instruction.
struct Address {
  Node buffer;
  Id variable = 0;  ///< 0 where the offset is constant.
  std::int64_t constant = 0;
  bool wide = false;  ///< The variable has 64 bits.
};

/// A program's arguments and storage. Params and Locals hold raw words, whatever their element type.
class Memory {
 public:
  Memory(Module& module, Scalars& scalars, const ir::Program& program, const Target& target);

  /// For a Param or a Register, before its first use.
  void declare(const Node& buffer);
  /// The two words of the block count or of a scalar: see ArgumentBlock.
  Words argument(std::size_t slot);

  /// A scalar as its one value, and a vector as its words. A gate of 0 is always open.
  Words load(const Address& address, ir::Type type, Id gate = 0, const Words& otherwise = {});
  void store(const Address& address, ir::Type type, const Words& value);
  /// Returns the old value. `expected` is for a compare-exchange.
  Id atomic(const Address& address, ir::Op op, Id value, Id expected);
  void barrier(ir::Scope scope);
  /// Keeps accesses to Local memory on their side of it, and waits for no thread.
  void fence_locals();

  /// An element of an array whose elements have `unit` bytes, and the operands that an access to it needs.
  struct Pointer {
    Id id = 0;
    int unit = 0;
    Words operands;
  };
  /// The element that holds the byte `skip` bytes after the address, in a view for accesses of `bytes`.
  /// `whole` makes it one integer, where it would be a vector of words.
  Pointer pointer(const Address& address, int bytes, bool writes, int skip = 0, bool whole = false);

 private:
  [[nodiscard]] int unit_for(const Node& buffer, int bytes) const;
  Id unit_type(int unit);
  Id local_view(Id element, int unit);
  Id far_address(const Address& address, int unit, int skip);
  Id scaled_offset(const Address& address, int unit, std::int64_t skip);
  Id bit_in_word(const Address& address);
  Id register_word(const Address& address, int word);
  Id scope_of(const Node& buffer);
  Id load_bytes(const Address& address, int bytes);
  void store_bytes(const Address& address, int bytes, const Words& words);
  Id add_float_atomically(Id place, Id scope, Id value);

  Module& module_;
  Scalars& scalars_;
  const ir::Program& program_;
  const Target& target_;
  Id arguments_ = 0;
  ir::NodeMap<Id> buffers_;
  std::map<Id, Id> local_views_;  ///< By element type.
  ir::NodeSet exchanged_;         ///< The Params through which threads may pass values to each other.
};

}  // namespace pellucid::render::spirv
