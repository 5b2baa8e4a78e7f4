#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/atomic_file.h"
#include "pellucid/device/buffer.h"

namespace pellucid::exporting {

/// The weights of all targets, each distinct one once. runtime/pellucid_runtime.h reads the file.
class WeightsFile {
 public:
  /// Gives the initializer of its pel_weight.
  std::string add(const BufferPtr& buffer, std::size_t bytes);

  /// The initializer of the pel_file_header, which depends on every byte of the weights.
  [[nodiscard]] std::string header() const;
  [[nodiscard]] std::uint64_t bytes() const { return end_; }

  void write(AtomicFile& file) const;

 private:
  static constexpr std::size_t kAlignment = 256;

  struct Weight {
    BufferPtr buffer;
    std::size_t bytes = 0;
  };
  static std::string padded(const Weight& weight);

  std::vector<Weight> weights_;
  std::map<std::string, std::string> by_digest_;
  std::string digests_;
  std::uint64_t end_ = kAlignment;
};

}  // namespace pellucid::exporting
