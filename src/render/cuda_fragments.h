#pragma once

#include "render/printer.h"

namespace pellucid::render {

/// The name in PTX of an operand's or an accumulator's type.
std::string_view ptx_type(DType dtype);

/// The part of the CUDA dialect that every GPU from sm_80 on has for matrices: mma.sync, ldmatrix and cp.async.
class CudaFragmentPrinter : public Printer {
 public:
  using Printer::Printer;

 protected:
  /// Returns false for any other instruction.
  bool print_fragments(const Node& node);

 private:
  void print_move(const Node& node);
  void print_product(const Node& node);
  void print_load_matrices(const Node& node);
  /// The name of register `i` of a Fragment, or from a Register address on.
  [[nodiscard]] std::string word(const Node& fragment, int i) const;
  /// An operand of inline PTX for the address of a Local's element, less the constant that the instruction adds.
  [[nodiscard]] std::string shared_operand(const Node& address) const;

  int fragments_ = 0;
};

}  // namespace pellucid::render
