#include "pellucid/device/streams.h"

#include <cstring>

#include "device/timeline.h"
#include "pellucid/device/backend.h"
#include "pellucid/device/device.h"

namespace pellucid {

bool reads_in_background(Device& device) { return dynamic_cast<SharesStreams*>(&device.backend()) != nullptr; }

std::function<void(void*)> start_reading(const BufferPtr& buffer) {
  Device& device = buffer->device();
  const BufferPtr copy = device.create_buffer(buffer->size(), buffer->dtype(), {.host = true});
  copy->copy_from(*buffer);
  return [copy, wait = device.timeline().wait_for_queued()](void* to) {
    wait();
    std::memcpy(to, copy->host_pointer(), copy->bytes());
  };
}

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
