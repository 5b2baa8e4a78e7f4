#pragma once

#include <string>

#include "pellucid/nn/functions.h"

namespace pellucid::python {

inline nn::Reduction reduction_named(const std::string& loss, const std::string& name) {
  if (name == "mean") return nn::Reduction::Mean;
  if (name == "sum") return nn::Reduction::Sum;
  if (name == "none") return nn::Reduction::None;
  throw ValueError(loss + ": reduction is 'mean', 'sum' or 'none', not '" + name + "'");
}

}  // namespace pellucid::python
