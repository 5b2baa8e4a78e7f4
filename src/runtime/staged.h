#pragma once

#include "collectives/communicator.h"
#include "collectives/stages.h"
#include "pellucid/runtime/executable.h"

/// Running graphs that have collectives in them.
namespace pellucid {

/// One graph on each of some devices: the stages between its collectives, each an executable of its own.
class Stages {
 public:
  Stages(const ir::Node& outputs, const std::vector<Device*>& members, const ExecutableOptions& options,
         collectives::Across across);

  /// Takes the members' buffers for each slot, and gives them for each output. A collective is waited for when a stage
  /// reads its result.
  [[nodiscard]] std::vector<collectives::Pieces> run(std::vector<collectives::Pieces> inputs,
                                                     const ir::Bindings& bindings,
                                                     collectives::Communicator& communicator) const;

 private:
  collectives::Staging staging_;
  std::vector<std::vector<ExecutablePtr>> executables_;  ///< By stage and member. None if the stage computes nothing.
};

/// For a graph with collectives across processes.
ExecutablePtr make_staged(const ir::Node& outputs, Device& device, const ExecutableOptions& options);

/// For a group of devices. The graph is partitioned for the shardings that a call's inputs have. Inputs may also lie on
/// any other device, and are then copied.
ExecutablePtr make_partitioned(const ir::Node& outputs, Device& group, const ExecutableOptions& options);

/// Compiles all that a call of a group's executable with these inputs needs. Any other has done that already.
void compile_for(const Executable& executable, std::span<const BufferPtr> inputs, const ir::Bindings& bindings);

/// The collectives of a graph among the devices of one process, made of their copies and kernels.
std::unique_ptr<collectives::Communicator> make_copying(const ir::Node& outputs, const std::vector<Device*>& members);

}  // namespace pellucid
