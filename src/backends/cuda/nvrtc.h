#pragma once

#include <string>
#include <string_view>

#include "pellucid/device/backend.h"

namespace pellucid::cuda {

/// NVIDIA's run-time compiler. It needs neither a driver nor a GPU, and any number of threads may call it.
class Nvrtc {
 public:
  /// The newest release up to `newest_major`, since a driver cannot load what a later one compiles. Throws
  /// DeviceError, with the remedy, if there is none.
  static Nvrtc open(int newest_major = 13);

  /// The release and the options, for an architecture such as "sm_90a".
  [[nodiscard]] std::string identity(std::string_view architecture) const;
  [[nodiscard]] bool supports(int compute_capability) const;
  /// A cubin, and the assembler's report, or for an architecture such as "compute_80", PTX. Throws DeviceError with the
  /// log.
  [[nodiscard]] Binary compile(const std::string& source, std::string_view architecture) const;

 private:
  explicit Nvrtc(void* library) : library_(library) {}

  template <class... Parameters>
  int call(const char* name, Parameters... arguments) const;
  template <class... Parameters>
  void checked(const char* name, Parameters... arguments) const;

  void* library_;
};

/// What a report says of one entry point.
KernelStats stats_in_report(std::string_view report, std::string_view entry);

}  // namespace pellucid::cuda
