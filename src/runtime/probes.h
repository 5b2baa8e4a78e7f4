#pragma once

#include <span>
#include <vector>

#include "interp/sample.h"
#include "pellucid/device/buffer.h"

/// Fills and inspects buffers of any size where they lie, so that little passes between a device and the host.
/// No watcher sees the kernels that this takes.
namespace pellucid {

BufferPtr copy_of(const Buffer& buffer);

/// Repeats whole elements from the start of the buffer to its end.
void fill_with(const BufferPtr& buffer, std::span<const std::byte> pattern);

bool holds_nan(const BufferPtr& buffer);

/// Whether no element is further from its like, beside the size of its neighbours, than another order of summing could
/// put it.
bool are_close(const BufferPtr& got, const BufferPtr& wanted);

/// Some elements of a buffer, side by side where the host can read them. It must not outlive the buffer.
class HostPart {
 public:
  HostPart(const BufferPtr& buffer, const interp::Part& part);

  [[nodiscard]] std::span<std::byte> bytes() { return copy_.empty() ? borrowed_ : copy_; }

 private:
  std::span<std::byte> borrowed_;
  std::vector<std::byte> copy_;
};

}  // namespace pellucid
