#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "pellucid/device/program.h"

namespace pellucid {

/// A fixed sequence of kernels and copies, whose arguments can be changed between replays. A device that has graphs
/// records the sequence when it is replayed a second time, and from then on is told only of the steps that changed.
/// It may overlap kernels whose footprints allow it. Any other device gets the same results from a loop.
///
/// One thread uses a graph at a time. The memory that a kernel is given must stay alive until its replay is queued.
class LaunchGraph {
 public:
  /// A stretch of memory that a kernel reads or writes, in any numbering under which shared bytes share a number.
  struct Use {
    std::size_t begin = 0;
    std::size_t end = 0;
    bool written = false;
  };
  using Footprint = std::vector<Use>;

  explicit LaunchGraph(Device& device) : device_(&device) {}

  /// Each returns the number of its step. A kernel has no buffers, scalars of 0 and no blocks until they are set.
  /// Its footprint must hold in every replay. By default that is all memory, so it overlaps no other.
  std::size_t add_kernel(const DeviceProgram& program, Footprint footprint = {{0, SIZE_MAX, true}});
  std::size_t add_copy(BufferPtr to, BufferPtr from);
  [[nodiscard]] std::size_t size() const { return steps_.size(); }

  /// Slot 0 of a copy is its destination, and slot 1 its source.
  void set_buffer(std::size_t step, std::size_t slot, const BufferPtr& buffer);
  void set_address(std::size_t step, std::size_t slot, void* address, std::size_t bytes) {
    Step& each = steps_.at(step);
    assign(each, each.call.buffers.at(slot), address);
    each.call.bytes[slot] = bytes;
  }
  /// `symbol` counts in the kernel's AdmittedKernel::symbols().
  void set_scalar(std::size_t step, std::size_t symbol, ir::Scalar value) {
    assign(steps_.at(step), steps_[step].call.scalars.at(symbol), value.bits);
  }
  /// A kernel of 0 blocks is skipped.
  void set_blocks(std::size_t step, std::int64_t blocks) { assign(steps_.at(step), steps_[step].call.blocks, blocks); }
  [[nodiscard]] std::int64_t blocks(std::size_t step) const { return steps_.at(step).call.blocks; }

  /// A replay may be interrupted before any step up to this one, since those before it leave nothing that matters.
  void allow_interrupts_until(std::size_t step) { last_interruptible_ = step; }

  /// Queues the steps from `begin` up to `end`, without waiting.
  void replay(std::size_t begin, std::size_t end);
  void replay() { replay(0, size()); }
  /// Runs one step alone, waits, and returns the device's time in seconds.
  double time(std::size_t step);

 private:
  struct Step {
    std::optional<DeviceProgram> program;
    Footprint footprint;
    KernelCall call;
    std::vector<BufferPtr> copied;
    std::uint64_t version = 0;  ///< Counts the changes to `call`.
  };

  /// Kernels with no copy between them. Skipping other kernels makes another Run, since an empty node costs time.
  struct Run {
    std::vector<std::size_t> steps;
    std::vector<std::uint64_t> versions;
    std::unique_ptr<NativeGraph> native;
  };

  template <class T>
  static void assign(Step& step, T& field, T value) {
    if (field == value) return;
    field = value;
    ++step.version;
  }

  void check_bound(std::size_t step) const;
  void launch_pending();
  NativeGraph* recording_of_pending();
  void record(Run& run) const;

  Device* device_;
  std::vector<Step> steps_;
  std::vector<Run> runs_;  ///< The most recently used is last.
  std::vector<std::size_t> pending_;
  std::size_t last_interruptible_ = 0;
};

}  // namespace pellucid
