#include "tensor/dims.h"

#include <algorithm>

#include "base/fail.h"

namespace pellucid {

bool is_identifier(std::string_view name) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const auto is_part = [&](char c) { return is_letter(c) || c == '_' || (c >= '0' && c <= '9'); };
  return !name.empty() && is_letter(name.front()) && std::ranges::all_of(name, is_part);
}

void check_dims(std::string_view op, const JitOptions& options) {
  std::vector<const Dim*> dims;
  for (const JitOptions::Axis& axis : options.dynamic) {
    if (axis.dim.min < 0) fail<ValueError>("{}: the extent {} cannot be as low as {}", op, axis.dim.name, axis.dim.min);
    dims.push_back(&axis.dim);
  }
  for (const JitOptions::Integer& integer : options.integers) dims.push_back(&integer.dim);
  for (const Dim* dim : dims) {
    if (!is_identifier(dim->name)) {
      fail<ValueError>("{}: the name of a Dim is a letter and then letters, digits or '_', not '{}'", op, dim->name);
    }
    if (dim->min > dim->max || dim->multiple_of < 1) {
      fail<ValueError>("{}: {} cannot be a multiple of {} in [{}, {}]", op, dim->name, dim->multiple_of, dim->min,
                       dim->max);
    }
    for (const Dim* other : dims) {
      const bool same = dim->min == other->min && dim->max == other->max && dim->multiple_of == other->multiple_of;
      if (dim->name == other->name && !same)
        fail<ValueError>("{}: two Dims named {} have different bounds", op, dim->name);
    }
  }
}

}  // namespace pellucid
