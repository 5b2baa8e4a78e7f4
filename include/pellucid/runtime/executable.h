#pragma once

#include <memory>
#include <span>
#include <vector>

#include "pellucid/device/device.h"
#include "pellucid/ir/scalar.h"
#include "pellucid/target/numerics.h"

namespace pellucid {

struct Compiled;

struct ExecutableOptions {
  Numerics numerics;
  std::vector<int> donated;  ///< The slots of inputs that may be overwritten, since the caller gives them up.

  bool operator==(const ExecutableOptions&) const = default;
};

/// A graph that is ready to run on one device. Any number of threads may run it at once.
class Executable {
 public:
  virtual ~Executable() = default;

  /// Checks the call, queues its work and returns one buffer for each output. It does not wait, except that a call
  /// which replaces a whole input of floats first learns whether the indices so far were in range.
  ///
  /// `inputs` holds a buffer for each Param's slot, with at least the Param's elements. `bindings` holds a value for
  /// each Symbol. An output may be an input that it equals or that was donated, and equal outputs may share a buffer.
  /// A donated input that is read-only, or that shares memory with another input, is copied and left as it was.
  ///
  /// A refused call (ValueError, MemoryError) has written nothing. An index out of range throws IndexError here if
  /// that is known before a donated input is written, and otherwise when a result, or anything computed from one,
  /// is read.
  [[nodiscard]] virtual std::vector<BufferPtr> run(std::span<const BufferPtr> inputs,
                                                   const ir::Bindings& bindings = {}) const = 0;

  [[nodiscard]] virtual Device& device() const = 0;
  /// The kernels and launches. Null on a device that evaluates the tensor stage as it is, on a group, and for a graph
  /// with collectives across processes.
  [[nodiscard]] virtual const Compiled* compiled() const = 0;
};

using ExecutablePtr = std::shared_ptr<const Executable>;

/// Compiles a Tuple of tensor-stage outputs, over Params and Symbols, passes its kernels through the gate and loads
/// them. The most recent results are kept, so asking again for the same structure costs one lookup.
ExecutablePtr make_executable(const ir::Node& outputs, Device& device, const ExecutableOptions& options = {});

/// While one exists, make_executable() on its thread throws an Error for a graph that is not compiled already.
class ForbidCompilation {
 public:
  ForbidCompilation();
  ~ForbidCompilation();
  ForbidCompilation(const ForbidCompilation&) = delete;
  ForbidCompilation& operator=(const ForbidCompilation&) = delete;
};

}  // namespace pellucid
