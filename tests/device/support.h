#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "base/posix.h"
#include "pellucid/base/error.h"
#include "pellucid/device/program.h"
#include "pellucid/ir/build.h"

namespace pellucid::testing {

/// Sets an environment variable for a scope, and then unsets it.
class ScopedSwitch {
 public:
  ScopedSwitch(const char* name, const std::string& value) : name_(name) { setenv(name, value.c_str(), 1); }
  ~ScopedSwitch() { unsetenv(name_); }
  ScopedSwitch(const ScopedSwitch&) = delete;
  ScopedSwitch& operator=(const ScopedSwitch&) = delete;

 private:
  const char* name_;
};

/// An empty kernel cache for a scope.
class ColdCache {
 public:
  ~ColdCache() {
    for (const std::string& name : posix::list_folder(kernels())) std::remove((kernels() + "/" + name).c_str());
    std::remove(kernels().c_str());
  }
  [[nodiscard]] std::string kernels() const { return folder_.path() + "/kernels"; }

 private:
  posix::TemporaryFolder folder_;
  ScopedSwitch switch_{"PELLUCID_CACHE_DIR", folder_.path()};
};

/// The message of the error of that class that `work` throws.
template <class Kind, class Work>
std::string message_of(const Work& work) {
  try {
    work();
  } catch (const Kind& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

inline ::testing::AssertionResult has(const std::string& text, std::string_view part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << '"' << part << "\" is not in: " << text;
}

template <class T>
BufferPtr upload(Device& device, DType dtype, const std::vector<T>& values) {
  BufferPtr buffer = device.create_buffer(static_cast<std::int64_t>(values.size()), dtype);
  buffer->copy_in(values.data(), buffer->bytes());
  return buffer;
}

inline BufferPtr floats(Device& device, const std::vector<float>& values) {
  return upload(device, DType::Float32, values);
}

template <class T = float>
std::vector<T> download(const BufferPtr& buffer) {
  std::vector<T> values(buffer->bytes() / sizeof(T));
  buffer->copy_out(values.data(), buffer->bytes());
  return values;
}

inline ir::Bindings bind(const std::string& name, std::int64_t value) { return {{name, ir::Scalar::of(value)}}; }

}  // namespace pellucid::testing
