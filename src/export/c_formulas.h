#pragma once

#include <map>
#include <string>

#include "pellucid/ir/graph.h"

namespace pellucid::exporting {

/// Expressions over symbols as C statements, which fill the array `v` or return the reason why a call is refused.
class CFormulas {
 public:
  /// The symbol of that name has the value of a C expression, which is checked against its bounds.
  void add_symbol(const ir::Node& symbol, const std::string& value, const std::string& label);
  /// The symbol of that name stands for an expression over earlier ones.
  void add_alias(const std::string& name, const ir::Node& expression) { symbols_[name] = add(expression); }

  /// Gives the place of the expression's value in `v`.
  int add(const ir::Node& expression);
  void require(const ir::Node& condition, const std::string& message);

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] const std::string& statements() const { return statements_; }

 private:
  [[nodiscard]] std::string value_of(const ir::Node& node) const;
  [[nodiscard]] std::string integer_expression(const ir::Node& node) const;
  [[nodiscard]] std::string real_expression(const ir::Node& node) const;
  void define(const ir::Node& node);
  void refuse_if(const std::string& condition, const std::string& message);

  std::map<std::string, int> symbols_;
  ir::NodeMap<int> places_;
  ir::NodeSet required_;
  int count_ = 0;
  std::string statements_;
};

}  // namespace pellucid::exporting
