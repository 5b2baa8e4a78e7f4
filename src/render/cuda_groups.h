#pragma once

#include "render/cuda_fragments.h"

namespace pellucid::render {

/// The part of the CUDA dialect for the matrix instructions of a group of subgroups: wgmma.
class CudaGroupPrinter : public CudaFragmentPrinter {
 public:
  using CudaFragmentPrinter::CudaFragmentPrinter;

 protected:
  /// Call it before the body.
  void declare_sums();
  /// Must see every instruction, and returns false for those that are not its own.
  bool print_groups(const Node& node);

  [[nodiscard]] bool reads_sum(const Node& node) const { return node.is(ir::Op::Load) && sums_.contains(node[0][0]); }

  /// PTX that the compiler keeps in order with all else of its kind.
  void effect(const std::string& text, const Strings& inputs = {});
  static std::string input(const std::string& value) { return fmt::format(R"("r"((u32)({})))", value); }

 private:
  void pin(const ir::Nodes& buffers);
  std::string descriptor(const Node& address, bool transposed, int panel);
  void print_issues();

  ir::Nodes issues_;  ///< Matrix instructions that are not yet printed.
  /// Accumulators that are registers of the PTX, and no variables of the C. NVRTC takes a third less time for them.
  ir::NodeSet sums_;
};

}  // namespace pellucid::render
