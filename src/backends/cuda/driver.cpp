#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include "base/fail.h"

namespace pellucid::cuda {
namespace {

template <class... Parameters>
void resolve(Function<Parameters...>& function, const char* name, const char* symbol, const SymbolLookup& lookup) {
  function = {name, reinterpret_cast<Status (*)(Parameters...)>(lookup(symbol))};
  if (function.pointer == nullptr)
    fail<DeviceError>("the NVIDIA driver lacks {}. Install one for CUDA 12 or later.", symbol);
}

}  // namespace

Driver::Driver(const SymbolLookup& lookup){
#define PELLUCID_RESOLVE(name, suffix, ...) resolve(name, #name, #name suffix, lookup);
    PELLUCID_CUDA_FUNCTIONS(PELLUCID_RESOLVE)
#undef PELLUCID_RESOLVE
}

Driver Driver::open() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail<DeviceError>("there is no NVIDIA driver ({})", dlerror());
  return Driver([&](const char* name) { return dlsym(library, name); });
}

void Driver::raise(Status status, std::string_view what) const {
  const char* name = nullptr;
  const char* words = nullptr;
  if (cuGetErrorName.pointer(status, &name) != kSuccess || name == nullptr) name = "an unknown error";
  if (cuGetErrorString.pointer(status, &words) != kSuccess || words == nullptr)
    words = "the driver has no words for it";
  const std::string message = fmt::format("{} failed with {} ({}): {}", what, name, status, words);
  if (status == kOutOfMemory) throw MemoryError(message);
  throw DeviceError(message);
}

}  // namespace pellucid::cuda
