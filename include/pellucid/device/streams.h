#pragma once

/// Sharing a device's memory with a library that has streams of its own, such as CUstreams.
namespace pellucid {

class Device;

/// What `stream` is given from now on runs after all that the device has queued.
void hand_over(Device& device, void* stream);

/// The reverse. Null stands for every stream that the process has on the device, and then the host waits.
void take_over(Device& device, void* stream);

/// A Backend that other libraries can queue work on also derives from this.
class SharesStreams {
 public:
  /// Makes what `then` is given from now on wait for what `first` holds, or if that is null, for every stream.
  virtual void order(void* first, void* then) = 0;

 protected:
  ~SharesStreams() = default;
};

}  // namespace pellucid
