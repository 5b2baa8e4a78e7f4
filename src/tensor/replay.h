#pragma once

#include "device/formulas.h"
#include "pellucid/base/threads.h"
#include "pellucid/tensor/graph.h"
#include "tensor/capture.h"
#include "tensor/precomputed.h"

namespace pellucid {

/// One capture of a jitted function, ready to run again for any call of the same signature.
class Replay {
 public:
  using Arguments = std::span<const JitCache::Argument>;

  Replay(Trace trace, const JitOptions& options, std::string key, const Numerics& callers_policy);

  /// Whether the function must be captured anew: it kept a tensor that it made, or a handle has let go of one that it
  /// captured.
  [[nodiscard]] bool is_stale() const;
  [[nodiscard]] bool has_key(std::string_view key, const Numerics& callers_policy) const;
  [[nodiscard]] bool fits(const CellLock& lock, Arguments arguments) const;

  enum class Outcome : std::uint8_t {
    Done,
    Changed,  ///< Another thread has given a tensor another type or shape since fits().
    Aliased,  ///< One tensor that the function writes is reached under two names, which the capture took for two.
  };
  Outcome run(Arguments arguments, JitCache::Values& results) const;
  Outcome bind(Arguments arguments, BoundGraph& graph) const;
  void compile(Arguments arguments) const;

 private:
  using Registers = Formulas::Values;

  /// A value that each call produces.
  struct Output {
    DType dtype = DType::Void;
    int buffer = -1;                           ///< Among the executable's outputs, or -1 for a number.
    int number = -1;                           ///< Its register.
    ir::Node shape;                            ///< A Tuple.
    std::vector<std::pair<int, int>> dynamic;  ///< Axes, with the registers of their extents.
  };

  /// Where a symbol gets its value: an integer or a number, or with an axis, an extent.
  struct Source {
    int variable = 0;
    int axis = -1;
    int target = 0;
    bool first = true;  ///< Otherwise an earlier source has set the register, and this one must agree.
    ir::Node symbol;
  };

  /// A buffer that the executable takes: a variable's, or one that the function made itself.
  struct Input {
    int variable = -1;
    BufferPtr constant;
    bool donated = false;
  };

  struct Call;

  void choose_device(const std::vector<const Contents*>& values);
  void find_sources();
  void build_graph(const std::vector<const Contents*>& values);
  void find_constants();
  ir::Node hoist_scalars(const ir::Node& graph);

  const Executable& executable() const;
  [[nodiscard]] Cell& cell_of(int variable, Arguments arguments) const;
  Outcome prepare(Arguments arguments, Call& call) const;
  Outcome gather(const CellLock& lock, Arguments arguments, Call& call) const;
  void check(Call& call) const;
  [[nodiscard]] Contents contents_for(const Output& output, const Call& call,
                                      const std::vector<BufferPtr>& buffers) const;
  [[nodiscard]] CallForm form_of(Arguments arguments, const Call& call) const;

  Trace trace_;
  std::string name_;
  std::string key_;
  Numerics callers_policy_;
  std::size_t argument_count_ = 0;

  Formulas scalars_;
  std::vector<Source> sources_;
  std::vector<int> assumptions_;
  std::vector<int> integer_results_;
  std::vector<std::pair<std::string, int>> bindings_;
  std::map<std::string, ir::Node> hoisted_;

  Device* device_ = nullptr;
  ir::Node graph_;
  std::shared_ptr<Origins> origins_ = std::make_shared<Origins>();
  ExecutableOptions options_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;  ///< The results, and then the writes.
  std::vector<int> written_;     ///< The variable of each write.

  std::unique_ptr<Precomputed> precomputed_;  ///< Null if no input is constant.

  mutable ForkSafeMutex compiling_{ForkSafeMutex::Hold::Long};
  mutable ExecutablePtr executable_;
  mutable std::atomic<bool> compiled_{false};
};

}  // namespace pellucid
