#pragma once

#include "render/spirv_memory.h"

namespace pellucid::render::spirv {

/// The Fragment ops, as KHR_cooperative_matrix.
class Fragments {
 public:
  Fragments(Module& module, Scalars& scalars, Memory& memory) : module_(module), scalars_(scalars), memory_(memory) {}

  void declare(const Node& fragment);
  void fill(const Node& fragment, Id scalar);
  /// A FragmentLoad or a FragmentStore, given the values of its address and its pitch.
  void move(const Node& access, const Address& address, Id pitch);
  void multiply(const Node& product);

 private:
  Id element_type(DType dtype);
  Id type_of(const Node& fragment);
  Id read(const Node& fragment);

  Module& module_;
  Scalars& scalars_;
  Memory& memory_;
  ir::NodeMap<Id> variables_;
};

}  // namespace pellucid::render::spirv
