#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pellucid/base/threads.h"
#include "pellucid/runtime/executable.h"
#include "pellucid/runtime/origins.h"

namespace pellucid {

/// Runs a captured graph with the work on its constant inputs done once, and done again when one of them changes.
/// Graphs that derive the same value from the same memory share one copy of it. Any number of threads may use it.
class Precomputed {
 public:
  /// What is left to do in each call.
  struct Program {
    ir::Node graph;
    ExecutablePtr executable;
    std::shared_ptr<Origins> origins;
  };
  using ProgramPtr = std::shared_ptr<const Program>;

  struct Source {
    std::string name;  ///< For decisions.
    ir::Node graph;
    Device* device = nullptr;
    ExecutableOptions options;
    std::shared_ptr<Origins> origins;
    int inputs = 0;
    std::vector<int> constant_slots;
  };

  explicit Precomputed(Source source);
  ~Precomputed();

  /// Compiles all that a call needs.
  ProgramPtr compile();

  /// Appends the precomputed values to a call's inputs, and returns the program that takes them all. `exposed` lists
  /// the slots whose memory another library may write at any time. They stop counting as constant, and so does one
  /// that keeps changing.
  ProgramPtr complete(std::vector<BufferPtr>& inputs, const std::vector<int>& exposed);

 private:
  struct State;

  void plan();
  void give_up(const std::vector<int>& slots, const char* because);

  Source source_;
  ForkSafeMutex mutex_{ForkSafeMutex::Hold::Long};
  std::unique_ptr<State> state_;
};

}  // namespace pellucid
