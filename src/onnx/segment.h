#pragma once

#include <span>

#include "onnx/scope.h"
#include "pellucid/base/threads.h"
#include "pellucid/tensor/jit.h"

namespace pellucid::onnx {

/// A run of a graph's nodes as a jitted function, from the values that it reads to those that later nodes need. An
/// extent or a known element is symbolic in it if its Value names it, or once it has changed between two calls.
class Segment {
 public:
  struct Options {
    bool informed = false;    ///< The host reads the first node's small integer inputs, which become known elements.
    bool each_shape = false;  ///< Nothing is symbolic.
  };

  Segment(const Scope& scope, std::span<const Node> nodes, std::string name);

  /// Defines its results in `scope`. If a node cannot be captured, sets `culprit` to it and throws its error.
  void run(Scope& scope, const Options& options, const Node*& culprit);

 private:
  struct Signature;

  [[nodiscard]] Values inputs_in(Scope& scope, bool informed) const;
  void name_what_changed(Values& inputs);
  JitCache& cache_for(const Signature& signature);
  JitCache::Values build(Scope& outer, const Signature& signature, const JitCache::Values& stand_ins,
                         const Node*& culprit) const;

  std::span<const Node> nodes_;
  std::string name_;
  std::vector<std::string> inputs_;
  std::vector<std::string> outputs_;

  ForkSafeMutex mutex_{ForkSafeMutex::Hold::Long};
  /// For each input, the first call's extents and then its known elements, with nothing for those that have changed.
  std::vector<std::vector<std::optional<std::int64_t>>> steady_;
  std::map<std::string, JitCache> caches_;  ///< By what is symbolic.
};

}  // namespace pellucid::onnx
