#include "device/builtin.h"

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/interp/backend.h"

namespace pellucid {

std::vector<BackendEntry> builtin_backends() {
  return {
      {.prefix = "CUDA", .open = cuda::open_backend, .present = cuda::gpu_is_present},
      {.prefix = "CPU", .open = cpu::open_backend, .present = [] { return true; }},
      {.prefix = "INTERP", .open = interp::open_backend},
  };
}

}  // namespace pellucid
