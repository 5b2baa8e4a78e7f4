#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/device/buffer.h"
#include "pellucid/device/verdict.h"

namespace pellucid {

class Backend;
class Renderer;
class ReusingAllocator;
class Timeline;
struct Target;

/// A back end with what every back end shares: reuse of memory, the choice of a renderer, and a name. Devices come
/// from device(), and live as long as the process. Any thread may call one.
class Device {
 public:
  Device(std::string name, std::unique_ptr<Backend> backend);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  /// Canonical, such as "CPU", "CUDA:1" or "INTERP:sm_90a".
  [[nodiscard]] const std::string& name() const { return name_; }

  /// `size` elements, allocated on first use. `owner` is kept for as long as `spec.external` is used.
  BufferPtr create_buffer(std::int64_t size, DType dtype, const BufferSpec& spec = {},
                          std::shared_ptr<const void> owner = {});
  /// A buffer with the value of host memory that will not change, such as a mapped file. A device that works in the
  /// host's memory uses it in place, never writes to it, and keeps `owner`. Any other copies it.
  BufferPtr borrow_host(const void* data, std::int64_t size, DType dtype, std::shared_ptr<const void> owner);

  /// Waits for all queued work.
  void synchronize();
  /// Empties the device's caches, so that the next timing starts cold.
  void invalidate_caches();
  /// The driver's handle of the queue, such as a CUstream. Null if there is none.
  [[nodiscard]] void* native_stream() const;
  /// Whether addresses are the host's own.
  [[nodiscard]] bool uses_host_memory() const;

  [[nodiscard]] MemoryStats memory() const;
  /// Past the limit, allocation throws MemoryError. 0 lifts it.
  void set_memory_limit(std::size_t bytes);
  /// Gives back all memory that no buffer holds.
  void trim_memory();

  /// Throws ValueError unless the name is one of feature_names().
  [[nodiscard]] Verdict feature_verdict(std::string_view feature) const;
  [[nodiscard]] Verdict matrix_verdict(const MatrixConfig& config) const;

  /// The one that the back end's switch names, else the first that works. Throws DeviceError if there is none.
  [[nodiscard]] Renderer& renderer() const;
  /// What the compiler is told about the device.
  [[nodiscard]] Target target() const;

  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] ReusingAllocator& allocator() const { return *allocator_; }
  [[nodiscard]] Timeline& timeline() const { return *timeline_; }

 private:
  std::string name_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Timeline> timeline_;
  std::unique_ptr<ReusingAllocator> allocator_;
  mutable std::atomic<Renderer*> renderer_{nullptr};
};

/// The prefix in upper case, and no trailing ":0".
std::string canonical_device_name(std::string_view name);

/// Opens the device on first use. Throws DeviceError, listing what exists, if it is unknown or cannot be opened.
Device& device(std::string_view name);

/// PELLUCID_DEVICE, else the best device that works: a GPU before the CPU.
Device& default_device();

/// The name of every device that opens.
std::vector<std::string> devices();

/// A back end that could not be opened.
struct MissingDevice {
  std::string name;
  std::string reason;
};
std::vector<MissingDevice> missing_devices();

/// Makes a back end from what follows the colon in a device's name, which is empty for the first device.
using BackendOpener = std::function<std::unique_ptr<Backend>(std::string_view which)>;

/// The prefix ignores case. Throws ValueError if it is taken.
void register_backend(std::string_view prefix, BackendOpener opener);

}  // namespace pellucid
