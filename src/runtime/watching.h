#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "pellucid/device/program.h"

/// How verify() and CheckNans see the launches of a call.
namespace pellucid {

struct WatchedCall {
  Device& device;
  const Compiled& compiled;
  const ir::Bindings& bindings;
  std::span<const BufferPtr> inputs;
  std::vector<DeviceProgram> programs;  ///< For each kernel.
  std::vector<BufferPtr> buffers;       ///< The call's own memory for each planned buffer.
};

/// Gets each launch of a call in order, with a function that makes it.
using Watcher = std::function<void(std::size_t launch, const std::function<void()>& run)>;

/// Whether this thread is inside verify() or a CheckNans.
bool is_watching();
Watcher watch(WatchedCall call);

}  // namespace pellucid
