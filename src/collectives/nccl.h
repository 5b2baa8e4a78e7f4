#pragma once

#include <array>
#include <string>

#include "collectives/communicator.h"

namespace pellucid::collectives {

/// One GPU's end of an NCCL communicator. Its collectives run on a stream of their own, beside the device's kernels.
/// Its functions throw DeviceError.
class Nccl final : public Communicator {
 public:
  struct Id {
    std::array<char, 128> bytes;
  };

  /// Why the library does not open, or an empty text if it does.
  static std::string problem();
  /// One process makes it, and gives it to all.
  static Id new_id();

  /// Returns when all processes have come here. The communicator lasts as long as the process.
  Nccl(Device& device, const Id& id, int rank, int size);

  std::unique_ptr<Transfer> start(const Collective& collective, const Pieces& operands) override;

 private:
  Device* device_;
  int size_;
  void* context_ = nullptr;
  void* stream_ = nullptr;
  void* communicator_ = nullptr;
};

}  // namespace pellucid::collectives
