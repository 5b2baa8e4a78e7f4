#pragma once

#include <functional>
#include <memory>

/// Sharing a device's memory with a library that has streams of its own, such as CUstreams, or with a host that does
/// not wait for the whole queue.
namespace pellucid {

class Buffer;
class Device;

/// Whether later work can run on a device while the host waits for the result of start_reading().
bool reads_in_background(Device& device);

/// Queues a copy of a buffer as it is now. The function writes it to the host's memory, and waits for nothing that was
/// queued later. It reports no bad index: that is left to whoever next waits for the buffer.
std::function<void(void*)> start_reading(const std::shared_ptr<Buffer>& buffer);

/// What `stream` is given from now on runs after all that the device has queued.
void hand_over(Device& device, void* stream);

/// The reverse. Null stands for every stream that the process has on the device, and then the host waits.
void take_over(Device& device, void* stream);

/// A Backend that other libraries can queue work on also derives from this.
class SharesStreams {
 public:
  /// Makes what `then` is given from now on wait for what `first` holds, or if that is null, for every stream.
  virtual void order(void* first, void* then) = 0;
  /// A function that waits for what the device has queued so far.
  virtual std::function<void()> mark() = 0;

 protected:
  ~SharesStreams() = default;
};

}  // namespace pellucid
