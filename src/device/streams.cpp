#include "pellucid/device/streams.h"

#include "pellucid/device/backend.h"
#include "pellucid/device/device.h"

namespace pellucid {

void hand_over(Device& device, void* stream) {
  if (auto* shared = dynamic_cast<SharesStreams*>(&device.backend())) {
    shared->order(device.native_stream(), stream);
  } else {
    device.synchronize();
  }
}

void take_over(Device& device, void* stream) {
  if (auto* shared = dynamic_cast<SharesStreams*>(&device.backend())) shared->order(stream, device.native_stream());
}

}  // namespace pellucid
