#pragma once

#include "pellucid/ir/graph.h"
#include "pellucid/target/target.h"
#include "render/spirv_module.h"

namespace pellucid::render::spirv {

using ir::Node;

/// Scalar arithmetic. An integer of up to 32 bits is held in a word, extended by its own sign, and a 16-bit float as
/// its bits in a word, so that neither needs an optional feature.
class Scalars {
 public:
  Scalars(Module& module, const Target& target) : module_(module), target_(target) {}

  /// A word that is 0 at run time, which the driver cannot know.
  void set_hidden_zero(Id word) { hidden_zero_ = word; }

  Id type(DType dtype);
  Id literal(const Node& constant);
  /// An arithmetic node, given the values of its sources.
  Id compute(const Node& node, const Words& sources);
  /// A Cast between types that need no expansion.
  Id convert(Id value, DType from, DType to);

  /// The one or two words that hold a value in memory. Bits that it does not use are 0.
  Words to_words(Id value, DType dtype);
  /// Ignores the bits that the type does not use.
  Id from_words(const Words& words, DType dtype);

  /// An instruction whose result is a word.
  Id on_words(spv::Op op, Words operands) { return module_.value(op, module_.integer_type(32), std::move(operands)); }
  Id test(spv::Op op, Words operands) { return module_.value(op, module_.bool_type(), std::move(operands)); }
  /// Words as one scalar or vector, and back.
  Id join(const Words& words);
  Words split(Id joined, int count);

 private:
  Id integer(DType dtype, std::int64_t value);
  Id select(DType dtype, Id condition, Id a, Id b);
  Id wrapped(Id value, DType dtype);
  /// Keeps the driver from fusing or reordering the instruction that gave `value`.
  Id exact(Id value);
  /// The same value, which the driver cannot take for a constant.
  Id hidden(Id value, DType dtype);

  const ir::Nodes& expansion(const Node& node);
  Id on_floats(const Node& node, const Words& sources);
  Id remainder(DType dtype, Id a, Id b);
  Id on_bools(const Node& node, Words sources);
  Id on_integers(const Node& node, DType dtype, const Words& sources);
  Id divide(const Node& node, DType dtype, Id a, Id b);
  Id shift(const Node& node, DType dtype, Id a, Id count);
  Id widen_float16(Id value);
  Id truncate(Id value, DType from, DType to);

  Module& module_;
  const Target& target_;
  Id hidden_zero_ = 0;
  ir::NodeMap<ir::Nodes> expansions_;
};

}  // namespace pellucid::render::spirv
