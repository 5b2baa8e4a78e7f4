#include "device/builtin.h"

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/interp/backend.h"
#include "backends/vulkan/backend.h"

namespace pellucid {

std::vector<BackendEntry> builtin_backends() {
  return {
      {.prefix = "CUDA", .open = cuda::open_backend, .present = cuda::gpu_is_present},
      {.prefix = "VULKAN",
       .open = vulkan::open_backend,
       .present = vulkan::gpu_is_present,
       .objection = [] { return vulkan::objection_to_default(); }},
      {.prefix = "CPU", .open = cpu::open_backend, .present = [] { return true; }},
      {.prefix = "INTERP", .open = interp::open_backend},
  };
}

}  // namespace pellucid
