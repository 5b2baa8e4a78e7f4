#pragma once

#include <map>
#include <optional>
#include <set>

#include "interp/sample.h"
#include "pellucid/ir/graph.h"
#include "pellucid/runtime/verify.h"
#include "runtime/watching.h"

namespace pellucid {

/// For each slot of each launch, the tensor that the launch finds there and may read: an operand, the old value of a
/// write, or a dead temporary that the result takes the place of. Null if there is none.
std::vector<ir::Nodes> values_before(const Compiled& compiled);

/// Checks the launches of one call. Each starts from what the device really gave the ones before it, so that errors
/// do not add up and a wrong kernel makes no other look wrong.
class Oracle {
 public:
  /// Make it before the first launch. With `only`, it can check that launch alone.
  Oracle(const WatchedCall& call, const VerifyOptions& options, std::optional<std::size_t> only = {});

  /// Call it after each launch, in order.
  void check(std::size_t launch, KernelCheck& result);
  /// In place of check(), for a launch that is not to be checked.
  void keep(std::size_t launch);
  /// Checks what another program of a launch's kernel has written to `buffers`. Call it before keep().
  [[nodiscard]] KernelCheck judge(std::size_t launch, const DeviceProgram& program,
                                  std::span<const BufferPtr> buffers) const;
  /// About how many multiply-adds checking a launch takes.
  [[nodiscard]] double cost_of(std::size_t launch) const;

 private:
  /// What a written slot must hold.
  struct Claim {
    int slot = 0;
    ir::Node tensor;     ///< Over Params that stand for `operands`.
    ir::Nodes operands;  ///< Inputs of the call, and results of earlier launches.
    bool final = true;   ///< No later launch completes it.
  };
  using Values = ir::NodeMap<BufferPtr>;

  [[nodiscard]] BufferPtr real_value(const ir::Node& tensor) const;
  [[nodiscard]] std::int64_t elements_of(const ir::Node& tensor) const;
  [[nodiscard]] double most_cost() const;
  [[nodiscard]] interp::Sample sample_for(const Claim& claim, const CompiledKernel& kernel) const;
  void compare(const Claim& claim, const Values& values, const BufferPtr& actual, const CompiledKernel& kernel,
               KernelCheck& result) const;
  void check_results(std::size_t launch, const DeviceProgram& program, std::span<const BufferPtr> buffers,
                     bool on_integers, KernelCheck& result) const;
  void check_on_integers(std::size_t launch, const DeviceProgram& program, KernelCheck& result) const;
  /// Runs a launch, and those that make its other inputs, on memory of their own. Adds what they write to `values`.
  [[nodiscard]] bool run_aside(std::size_t launch, const DeviceProgram& program, Values& values) const;

  const WatchedCall& call_;
  VerifyOptions options_;
  Numerics liberties_;
  std::vector<ir::Nodes> reads_;            ///< See values_before().
  std::vector<std::vector<Claim>> claims_;  ///< For each launch.
  ir::NodeMap<std::size_t> last_use_;
  Values kept_;                                    ///< Copies of the results that later claims need.
  std::map<std::int64_t, BufferPtr> overwritten_;  ///< By slot, copies of the inputs that the call writes to.
  std::set<int> tried_on_integers_;
};

}  // namespace pellucid
