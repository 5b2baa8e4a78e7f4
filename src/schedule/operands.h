#pragma once

#include <optional>

#include "schedule/prepare.h"
#include "schedule/relayout.h"
#include "schedule/survey.h"

namespace pellucid::schedule {

/// Has the operands of matrix units stored where a kernel can fetch them, and notes that in `notes`.
class Operands {
 public:
  /// If there are `relayouts`, it adds the orders in which tensors had better be stored, for another run to take.
  Operands(const Target& target, Prepared& notes, VaryingAxes& axes, ir::NodeMap<Relayout>* relayouts)
      : target_(target), notes_(notes), axes_(axes), relayouts_(relayouts) {}

  /// Replaces each of a sum's two narrow operands by the one to read. False if no kernel would take it for a product.
  bool for_product(const ir::Node& node, ir::Nodes& operands, bool by_engine);
  ir::Node for_attention(const ir::Node& operand, bool by_engine);
  /// Stores a tensor as an earlier run has asked, and returns a view of that.
  ir::Node relaid(const ir::Node& node, const Relayout& relayout);

 private:
  struct Reach;

  [[nodiscard]] ir::Node trace(ir::Node x, ir::Nodes coordinates, ir::Nodes& bases, bool joins = false) const;
  [[nodiscard]] std::optional<Reach> reach(const ir::Node& node, const ir::Nodes& operands, std::size_t side,
                                           bool joins = false) const;
  [[nodiscard]] bool lies_apart(ir::Node x) const;
  ir::Node copy_aligned(const ir::Node& x, const Ints& last, const std::string& user, int whole = -1);
  bool find_relayout(const ir::Node& node, ir::Nodes operands, std::size_t side, const ir::Node& base);
  bool read_in_parts(const ir::Node& node, const ir::Nodes& operands, std::size_t side);

  const Target& target_;
  Prepared& notes_;
  VaryingAxes& axes_;
  ir::NodeMap<Relayout>* relayouts_;
};

}  // namespace pellucid::schedule
