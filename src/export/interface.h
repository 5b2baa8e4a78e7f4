#pragma once

#include <string>
#include <vector>

#include "export/c_formulas.h"
#include "pellucid/export/export.h"
#include "tensor/call_form.h"

namespace pellucid::exporting {

/// What the caller of an exported function sees: its tensors and its sizes.
struct Interface {
  enum class Role : std::uint8_t { Input, Output, Updated };
  struct Tensor {
    std::string name;
    std::string identifier;
    Role role = Role::Input;
    ir::Node value;   ///< Has its type and its shape.
    int output = -1;  ///< Of the graph, whose value it holds after the call.
  };
  struct Size {
    std::string identifier;
    ir::Node symbol;
  };

  /// Throws ValueError for a function that cannot be exported.
  Interface(const CallForm& form, const ExportOptions& options);

  /// Adds the sizes, and all that a call of the function must meet.
  void start(CFormulas& formulas, const CallForm& form) const;

  [[nodiscard]] std::string header(const std::string& name, const std::vector<std::string>& targets) const;
  /// Defines the table `described`.
  [[nodiscard]] std::string table(CFormulas& formulas) const;

  std::vector<Tensor> tensors;
  std::vector<Size> sizes;
  std::vector<int> slots;  ///< For each Param of the graph, its tensor, or -1 for a weight.
};

ir::Node bytes_of(const ir::Node& tensor);

}  // namespace pellucid::exporting
