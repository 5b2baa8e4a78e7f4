#pragma once

#include <fmt/core.h>

#include <utility>

#include "pellucid/base/error.h"

namespace pellucid {

/// Throws an error of the given class with a formatted message.
template <class Kind, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace pellucid
