#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "pellucid/device/program.h"

/// How verify(), CheckNans and tune() see the launches of a call.
namespace pellucid {

struct WatchedCall {
  Device& device;
  const Compiled& compiled;
  const ir::Bindings& bindings;
  std::span<const BufferPtr> inputs;
  Numerics numerics;
  std::vector<DeviceProgram> programs;  ///< For each kernel.
  std::vector<BufferPtr> buffers;       ///< The call's own memory for each planned buffer.
};

/// Gets each launch of a call in order, with a function that makes it.
using Watcher = std::function<void(std::size_t launch, const std::function<void()>& run)>;

/// While one exists, it alone watches its thread's calls, through what `start` gives for each. Either may be null.
class WatchWith {
 public:
  using Start = std::function<Watcher(WatchedCall)>;

  explicit WatchWith(Start start);
  ~WatchWith();
  WatchWith(const WatchWith&) = delete;
  WatchWith& operator=(const WatchWith&) = delete;

 private:
  Start start_;
  const Start* outer_;
};

/// Whether the innermost WatchWith has a `start`, or with none, whether this thread is inside verify() or a CheckNans.
bool is_watching();
Watcher watch(WatchedCall call);

}  // namespace pellucid
