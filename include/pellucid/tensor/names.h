#pragma once

#include <cstddef>
#include <string_view>

namespace pellucid {

/// While one exists, the ops that a jitted function captures on its thread belong to that part of the model, which
/// `verify` and `check_nans` then name. Nested scopes join with dots. It changes no graph and no kernel.
class NameScope {
 public:
  explicit NameScope(std::string_view name);
  ~NameScope();
  NameScope(const NameScope&) = delete;
  NameScope& operator=(const NameScope&) = delete;

 private:
  std::size_t outer_length_;
};

}  // namespace pellucid
