#pragma once

#include <memory>
#include <vector>

#include "pellucid/device/buffer.h"
#include "pellucid/ir/op.h"

namespace pellucid::collectives {

struct Collective {
  ir::Op kind = ir::Op::AllReduce;
  ir::Op combine = ir::Op::Add;
  int root = 0;

  [[nodiscard]] bool combines() const { return kind == ir::Op::AllReduce || kind == ir::Op::ReduceScatter; }
  /// The elements of a member's result, given those of its operand.
  [[nodiscard]] std::int64_t result_size(std::int64_t operand, int members) const {
    if (kind == ir::Op::AllGather) return operand * members;
    return kind == ir::Op::ReduceScatter ? operand / members : operand;
  }
};

/// A buffer for each member of a group that lies in this process.
using Pieces = std::vector<BufferPtr>;

/// A collective that has started. It holds its buffers, and dropping it waits until they are no longer used.
class Transfer {
 public:
  virtual ~Transfer() = default;
  /// The results, which work that is queued from now on may read. It is called once.
  virtual Pieces finish() = 0;
};

/// One that was done as soon as it started.
class Finished final : public Transfer {
 public:
  explicit Finished(Pieces results) : results_(std::move(results)) {}
  Pieces finish() override { return std::move(results_); }

 private:
  Pieces results_;
};

class Communicator {
 public:
  virtual ~Communicator() = default;
  /// Starts after the work that is queued, and may go on beside what is queued later. It never writes an operand.
  virtual std::unique_ptr<Transfer> start(const Collective& collective, const Pieces& operands) = 0;
};

}  // namespace pellucid::collectives
