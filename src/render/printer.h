#pragma once

#include <fmt/core.h>

#include <set>
#include <string>
#include <vector>

#include "base/join.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/program.h"

namespace pellucid::render {

using ir::Node;
using Strings = std::vector<std::string>;

/// Prints what the languages of the C family share: scopes, loops, scalar arithmetic and plain memory accesses.
/// A dialect adds its vectors, its hardware and its entry point.
class Printer {
 public:
  explicit Printer(const ir::Program& program);
  Printer(const Printer&) = delete;
  Printer& operator=(const Printer&) = delete;
  virtual ~Printer() = default;

 protected:
  /// Prints an instruction, or returns false to leave it to the shared code.
  virtual bool print_special(const Node& node) = 0;
  virtual std::string vector_type(ir::Type type) = 0;
  virtual std::string reinterpret(const std::string& value, DType from, DType to) = 0;
  /// The name of a function of the math library, given the name of its double form.
  [[nodiscard]] virtual std::string math_function(std::string_view name, DType dtype) const = 0;
  /// The expression for the 8 bytes that hold scalar argument `number`.
  virtual std::string scalar_argument(std::size_t number, const Node& symbol) = 0;

  /// Otherwise `long` has 64 bits, and there is no double.
  [[nodiscard]] virtual bool has_long_long() const { return true; }
  /// What the type of a pointer into that Param, Local or Register starts with.
  [[nodiscard]] virtual std::string_view address_space(const Node& /*buffer*/) const { return ""; }

  /// Prints the instructions, and returns them.
  std::string body();
  /// The types and helpers that the body has asked for.
  [[nodiscard]] std::string prelude() const;

  [[nodiscard]] const ir::Program& program() const { return program_; }
  [[nodiscard]] bool is_written(const Node& buffer) const { return written_.contains(buffer); }
  std::string type_name(ir::Type type);
  [[nodiscard]] const std::string& name(const Node& node) const { return names_.at(node).back(); }
  [[nodiscard]] Strings names(const ir::Nodes& nodes) const;

  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text_ += std::string(2 * scopes_.size(), ' ') + fmt::format(format, std::forward<Args>(args)...) + "\n";
  }
  /// Lets `text` stand for a node until its scope ends.
  void alias(const Node& node, std::string text);
  /// Declares a variable for a node, with no value if `value` is empty.
  void define(const Node& node, const std::string& value);
  /// Adds a definition to the prelude once. Kernels in one file share it.
  void require(const std::string& key, const std::string& definition);

  /// The expression for one lane of an arithmetic node.
  std::string scalar(const Node& node, const Strings& sources);
  /// Whether integer arithmetic may leave its type's range, so that it has to be done unsigned.
  static bool may_wrap(const Node& node);
  /// The operator that C has for an op, or nothing.
  static std::string_view infix(ir::Op op);
  /// The memory that a load or store of that type reaches through `address`.
  std::string lvalue(const Node& address, ir::Type type, std::string_view suffix = "");

 private:
  void print(const Node& node);
  void open_scope() { scopes_.emplace_back(); }
  void close_scope();
  std::string literal(const Node& constant);
  std::string integer_division(const Node& node, const std::string& a, const std::string& b);
  std::string shift(const Node& node, const std::string& a, const std::string& b);
  std::string conversion(const Node& node, const std::string& a);

  const ir::Program& program_;
  ir::NodeSet written_;
  std::string text_;
  std::string helpers_;
  std::set<std::string> required_;
  ir::NodeMap<Strings> names_;
  std::vector<ir::Nodes> scopes_;
  int variables_ = 0;
};

}  // namespace pellucid::render
