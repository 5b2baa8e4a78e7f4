#pragma once

#include "ir/custom.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"
#include "pellucid/target/target.h"
#include "pellucid/tensor/kernel.h"

namespace pellucid::custom {

using ir::Node;
using ir::Nodes;
using ir::Op;

Op op_of(Combine how);

/// The statements of the kernel that a thread is tracing, and the loops and branches that are open.
///
/// The IR evaluates an expression anew wherever it is used. So whatever may change, such as an element of shared
/// memory, is copied to a register of its own when the user reads it, and a Value is an expression over those copies.
class Trace {
 public:
  /// `tensors` are the inputs and then the outputs.
  Trace(std::string name, Target target, const Launch& launch, const Tensors& tensors);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  /// Throws ValueError outside a kernel's body.
  static Trace& current();
  /// The Custom node over the nodes of the tensors, and the slots that it writes.
  std::pair<Node, std::vector<int>> finish(const Nodes& tensors);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const Launch& launch() const { return launch_; }
  [[nodiscard]] Array tensor(int number, bool output) const;
  [[nodiscard]] Node block_number() const;
  [[nodiscard]] Node thread_number() const;
  /// Ties the kernel to the device's width of subgroup.
  int subgroup();

  // ---- Values
  /// A value that holds while the innermost of its operands does.
  static Value derived(Node node, const Values& operands);
  /// A value that holds until the innermost open scope ends.
  [[nodiscard]] Value scoped(Node node) const { return {std::move(node), scopes_.back().serial}; }
  /// Its node, where a number becomes an index or a float32. Throws ValueError if its scope has ended.
  Node node(const Value& value);
  /// Its node in that type, which a number or an index may take, and a float32 if the type is a 16-bit float.
  Node as(std::string_view op, const Value& value, DType dtype);
  /// Its node as an index, which any integer may become.
  Node as_index(std::string_view op, const Value& value);
  /// The type that the operands meet in.
  [[nodiscard]] DType common_type(std::string_view op, const Values& operands) const;
  /// The type in which a value is kept where the user names none.
  static DType kept_type(const Value& value);
  /// Computes a value now.
  Value let(const Node& value);

  // ---- Memory
  int new_id() { return next_id_++; }
  Node new_register(DType dtype) { return ir::address({Op::Register, dtype, {}, ir::StorageInfo{new_id(), 1}}, 0); }
  Array allocate(Op storage, const Shape& shape, DType dtype);
  struct Place {
    Node address;
    Node valid;
  };
  /// The first element of a box that has the extents `box` along the last axes, and whether all of it is inside.
  Place locate(std::string_view op, const Array& array, const Values& at, bool writes, const Ints& box = {});
  /// Emits `access` where `valid` holds, and elsewhere `instead` and a report to the error word.
  void emit_checked(const Node& valid, const Node& access, Nodes instead = {});

  // ---- Statements
  void emit(Node statement) { scopes_.back().statements.push_back(std::move(statement)); }
  /// `head` is a Range, a condition, or an If that gets its second branch. `facts` holds inside.
  void open(const Node& head, const Node& facts);
  void close();
  [[nodiscard]] int depth() const { return static_cast<int>(scopes_.size()); }
  /// Takes back the If that has just been closed.
  Node reopen_branch();
  [[nodiscard]] std::uint64_t scope() const { return scopes_.back().serial; }
  void check_open(std::uint64_t scope) const;

 private:
  struct Scope {
    std::uint64_t serial = 0;
    Node head;
    ir::NodeSet facts;
    Nodes statements;
    std::size_t branch_end = 0;  ///< How many statements there were when a branch of the user's last ended.
  };

  /// What is left of a condition once its bounds and the open scopes have been consulted.
  [[nodiscard]] Node unknown_part(const Node& condition) const;

  Trace* outer_;
  std::string name_;
  Target target_;
  const Launch& launch_;
  std::vector<Array> tensors_;
  std::vector<Scope> scopes_;
  std::vector<std::pair<Node, Node>> scalars_;
  int threads_ = 1;
  bool uses_subgroups_ = false;
  std::int64_t shared_bytes_ = 0;
  int next_id_ = 1000;  ///< Above those that lowering hands out.
};

}  // namespace pellucid::custom
