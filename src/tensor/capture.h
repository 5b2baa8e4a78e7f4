#pragma once

#include <unordered_map>

#include "ops/check.h"
#include "pellucid/tensor/jit.h"
#include "tensor/cell.h"
#include "tensor/names.h"

namespace pellucid {

/// An argument of a jitted function, or a tensor from outside that it used.
struct Variable {
  CellPtr cell;  ///< Null for an argument.
  std::uint32_t generation = 0;
  int argument = -1;

  /// What the function saw: a Param, a symbol, or for a number that no symbol can stand for, its constant. The node is
  /// null if the function only wrote.
  Contents stand_in;
};

struct FlagValue {
  std::shared_ptr<std::atomic<bool>> flag;
  bool value = false;
};

/// All that one run of a function on stand-ins showed.
struct Trace {
  struct Write {
    int variable = 0;
    Contents value;
  };

  std::vector<Variable> variables;  ///< The arguments come first.
  std::vector<FlagValue> flags_read;
  std::vector<FlagValue> flags_set;
  std::vector<ops::Assumption> assumptions;

  std::vector<Contents> results;
  ir::Nodes integer_results;
  std::shared_ptr<void> structure;
  std::vector<Write> writes;
  Origins origins;
  /// The function left a tensor that it made somewhere other than in its results, which a replay would not do again.
  bool leaked = false;
};

/// Runs a function on stand-ins. While it does, this thread's reads and writes of outside tensors go to the capture,
/// and leave the tensors as they are.
class Capture {
 public:
  static Trace run(std::span<const JitCache::Argument> arguments, const JitOptions& options,
                   const JitCache::Body& body);

  static Capture* current();

  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  [[nodiscard]] std::uint64_t id() const { return id_; }
  /// The device of the first tensor that the function was given or read. Null until there is one.
  [[nodiscard]] Device* device() const { return device_; }

  void adopt(const CellPtr& cell) { made_.push_back(cell); }
  void note(std::string_view op, const ir::Node& result) { note_origin(op, result, trace_.origins); }
  Contents read(Cell& cell);
  void write(Cell& cell, Contents next);
  bool read(const std::shared_ptr<std::atomic<bool>>& flag);
  void write(const std::shared_ptr<std::atomic<bool>>& flag, bool value);

 private:
  Capture();

  int variable_of(Cell& cell);
  Contents stand_in_for(const Contents& actual, const ir::Nodes& shape);
  ir::Node symbol_for(std::int64_t value, const std::string& name);
  ir::Node symbol_for(std::int64_t value, const Dim& dim, const JitOptions& options);
  void add_argument(const JitCache::Argument& argument, const JitOptions& options, JitCache::Values& stand_ins);
  void collect_writes(std::span<const JitCache::Argument> arguments, const JitCache::Values& stand_ins);
  void resolve_escaped();

  std::uint64_t id_;
  Device* device_ = nullptr;
  Trace trace_;
  std::unordered_map<const Cell*, int> variables_;
  std::unordered_map<int, Contents> written_;
  std::vector<std::weak_ptr<Cell>> made_;
  std::unordered_map<ir::Node, ir::Node> actuals_;  ///< What each Param and Symbol stands for in this call.
};

/// `device` if it is not null, else that of this thread's capture, else the default one.
Device& device_or_default(Device* device);
/// The same for a name, which may be empty.
Device& device_named(const std::string& name);

}  // namespace pellucid
